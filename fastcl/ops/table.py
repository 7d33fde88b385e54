"""Many tensors as one table of addresses, so that one kernel call can serve them all."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from fastcl.ops.backend import DTYPE_CODES, Backend, backend_for, triton
from fastcl.ops.layout import components, is_flat, lies_like


class Column(IntEnum):
    """Mirrored by ``Row`` in csrc/step.cpp and by kernels/step.py."""

    SIZE = 0
    OFFSET = 1
    PARAMETER = 2
    GRAD = 3
    IMPORTANCE = 4
    ANCHOR = 5
    PATH = 6
    FIRST = 7
    SECOND = 8
    THIRD = 9
    STEP = 10


def state_dtype(parameter: Tensor) -> torch.dtype:
    """Importances, anchors and paths are float32, or the parameter's precision if that is wider."""
    return torch.promote_types(parameter.dtype, torch.float32)


def kernels_for(parameter: Tensor, grad: Tensor) -> Backend:
    """The backend that can step this parameter."""
    kernels = backend_for(parameter, grad)
    dtype = parameter.dtype.to_real()
    if (
        dtype not in DTYPE_CODES
        or (kernels == "triton" and dtype == torch.float64)
        or not is_flat(parameter)
        or grad.layout != torch.strided
        or grad.dtype != parameter.dtype
    ):
        return "torch"
    return kernels


class Table:
    """Parameters of one dtype on one device, each with the tensors that its step touches.

    It keeps their memory alive, so an address in it can go stale but never dangles.
    """

    def __init__(self, columns: dict[Column, Sequence[Tensor]], kernels: Backend) -> None:
        self.kernels = kernels
        self.columns = {name: [t.detach() for t in tensors] for name, tensors in columns.items()}
        self.parameters = self.columns[Column.PARAMETER]
        self.device = self.parameters[0].device
        self.dtype = self.parameters[0].dtype.to_real()
        self.grads: list[Tensor] = []
        self._misfits: list[int] = []
        if kernels != "torch":
            self._check()
            self._fill()

    def expect(self, grads: Sequence[Tensor]) -> None:
        """Notes which gradients need a copy first. Later ones must be laid out as these are."""
        pairs = list(enumerate(zip(grads, self.parameters, strict=True)))
        for _, (grad, parameter) in pairs:
            if grad.shape != parameter.shape or grad.device != parameter.device:
                raise ValueError(
                    f"a parameter of shape {list(parameter.shape)} on {parameter.device} has a "
                    f"gradient of shape {list(grad.shape)} on {grad.device}"
                )
        if self.kernels != "torch":
            self._misfits = [i for i, pair in pairs if not lies_like(*pair)]

    def bind(self, grads: list[Tensor]) -> None:
        """Takes this step's gradients."""
        for i in self._misfits:
            grads[i] = torch.empty_like(self.parameters[i]).copy_(grads[i].detach())
        self.grads = grads
        if self.kernels != "torch":
            self._grad_addresses[:] = list(map(Tensor.data_ptr, grads))

    def move_parameters(self, parameters: Sequence[Tensor]) -> None:
        """Reads the parameters from these tensors from now on."""
        for i, (new, old) in enumerate(zip(parameters, self.parameters, strict=True)):
            usable = fits(Column.PARAMETER, new, old)
            self.parameters[i] = new.detach() if usable else torch.empty_like(old).copy_(new)
        if self.kernels != "torch":
            self.rows[:, Column.PARAMETER] = list(map(Tensor.data_ptr, self.parameters))

    def release(self) -> None:
        """Lets ``zero_grad`` free the gradients."""
        self.grads = []

    def _check(self) -> None:
        for name, tensors in self.columns.items():
            for tensor, parameter in zip(tensors, self.parameters, strict=True):
                if not fits(name, tensor, parameter):
                    raise ValueError(
                        f"the {name.name.lower()} state of a parameter of shape "
                        f"{list(parameter.shape)} ({parameter.dtype}, {parameter.device}) has "
                        f"shape {list(tensor.shape)} ({tensor.dtype}, {tensor.device})"
                    )

    def _fill(self) -> None:
        self.rows = np.zeros((len(self.parameters), len(Column)), np.int64)
        self.address = self.rows.ctypes.data
        self._grad_addresses = self.rows[:, Column.GRAD]
        for name, tensors in self.columns.items():
            self.rows[:, name] = list(map(Tensor.data_ptr, tensors))
        sizes = np.array([components(parameter).numel() for parameter in self.parameters])
        self.largest = int(sizes.max())
        block = triton("step").BLOCK if self.kernels == "triton" else 1
        padded = -(-sizes // block) * block
        self.rows[:, Column.SIZE] = sizes
        self.rows[:, Column.OFFSET] = np.cumsum(padded) - padded
        if self.kernels == "triton":
            self.launcher = triton("step").Launcher(
                self.rows, int(padded.sum()) // block, self.dtype, self.device
            )


def fits(column: Column, tensor: Tensor, parameter: Tensor) -> bool:
    """Whether a kernel can use ``tensor`` in this column of the parameter's row."""
    if column == Column.STEP:
        return (
            tensor.numel() == 1
            and tensor.dtype == torch.float32
            and (tensor.is_cpu or tensor.device == parameter.device)
        )
    wide = column in (Column.IMPORTANCE, Column.ANCHOR, Column.PATH)
    dtype = state_dtype(parameter) if wide else parameter.dtype
    return tensor.dtype == dtype and lies_like(tensor, parameter)
