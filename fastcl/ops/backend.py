"""Which implementation serves a device."""

import functools
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

Backend = Literal["cpp", "triton", "torch"]

INTERFACE_VERSION = 3
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})

_forced: str | None = None


def backend(device: torch.device | str = "cpu") -> Backend:
    """The kernels that fastcl runs on ``device``: ``"cpp"``, ``"triton"`` or ``"torch"``."""
    try:
        kind = torch.device(device).type
    except RuntimeError as error:
        raise ValueError(f"device must be like 'cpu' or 'cuda:0', got {device!r}") from error
    return _choose(kind, _forced)


def backend_for(tensor: Tensor, *others: Tensor) -> Backend:
    """The same for a call on these tensors. Tracers and transforms can only see into torch."""
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
        or type(tensor) not in PLAIN_TYPES
        or not PLAIN_TYPES.issuperset(map(type, others))
    ):
        return "torch"
    return _choose("cpu" if tensor.is_cpu else tensor.device.type, _forced)


def cpp() -> ModuleType:
    """The C++ kernels for the widest instruction set that this processor has."""
    return _extension(_forced)


def triton(name: str) -> ModuleType:
    """The Triton kernels of one operation, imported at first use."""
    return importlib.import_module(f"fastcl.kernels.{name}")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def forced() -> str | None:
    return _forced


@contextmanager
def force(name: str | None) -> Iterator[None]:
    """For tests and benchmarks: run ``"torch"``, ``"triton"`` or the named instruction set."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


@functools.cache
def _extension(instruction_set: str | None) -> ModuleType:
    module = importlib.import_module("fastcl._C")
    if module.interface_version != INTERFACE_VERSION:
        raise ImportError("it was built from another version of the source")
    name = instruction_set or module.instruction_sets()[-1]
    return module if name == "portable" else importlib.import_module(f"fastcl._C_{name}")


@functools.cache
def _choose(device_type: str, forced: str | None) -> Backend:
    if forced == "torch" or device_type not in ("cpu", "cuda"):
        return "torch"
    try:
        if device_type == "cuda" or forced == "triton":
            importlib.import_module("triton")
            return "triton"
        _extension(forced)
        return "cpp"
    except ImportError as error:
        remedy = (
            "Run `pip install triton`"
            if device_type == "cuda"
            else "Install GCC or Clang, then run `pip install .` in fastcl's source folder"
        )
        warnings.warn(
            f"fastcl has no kernels for {device_type} ({error}), so it runs slower, on plain "
            f"torch. {remedy}.",
            RuntimeWarning,
            stacklevel=2,
        )
        return "torch"
