"""Many small Toeplitz systems at once: the normal equations of Wiener filters."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastcl.ops.backend import address, backend_for, cpp, triton
from fastcl.ops.layout import dense

LARGEST_IN_A_KERNEL = 256


def toeplitz_solve(column: Tensor, b: Tensor) -> Tensor:
    """Solves ``T·x = b`` for Hermitian positive definite Toeplitz matrices, computing in float64.

    Args:
        column: complex ``[..., size]``, each matrix's first column.
        b: ``[..., sides, size]``, with the same leading axes, dtype and device.
    """
    for name, tensor in (("column", column), ("b", b)):
        if not isinstance(tensor, Tensor) or not tensor.is_complex() or tensor.is_sparse:
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a dense complex tensor, got {found}")
    if b.ndim < 2 or (*b.shape[:-2], b.shape[-1]) != column.shape:
        raise ValueError(
            "column must be [..., size] and b [..., sides, size], got "
            f"{list(column.shape)} and {list(b.shape)}"
        )
    if (column.dtype, column.device) != (b.dtype, b.device):
        raise ValueError(
            f"column and b must share a dtype and a device, got {column.dtype} on {column.device} "
            f"and {b.dtype} on {b.device}"
        )
    small = (
        b.dtype == torch.complex64 and b.numel() > 0 and max(b.shape[-2:]) <= LARGEST_IN_A_KERNEL
    )
    if not small or backend_for(column, b) == "torch":
        return reference(column, b)
    return ToeplitzSolve.apply(column, b)


def reference(column: Tensor, b: Tensor) -> Tensor:
    steps = torch.arange(column.shape[-1], device=column.device)
    lags = steps[:, None] - steps
    entries = column.to(torch.complex128)[..., lags.abs()]
    matrix = torch.complex(entries.real, entries.imag * lags.sign())
    return torch.linalg.solve_ex(matrix, b.mT.to(matrix.dtype))[0].mT.to(b.dtype)


def _solve(
    column: Tensor, b: Tensor, earlier: Tensor | None = None
) -> tuple[Tensor | None, Tensor]:
    """If ``b`` is the gradient of an ``earlier`` solution, the column's gradient comes first."""
    column, b, x = dense(column), dense(b), b.new_empty(b.shape)
    size = column.shape[-1]
    if backend_for(b) == "cpp":
        earlier = None if earlier is None else dense(earlier)
        gradient = None if earlier is None else torch.empty_like(column)
        tensors = map(address, (column, b, x, earlier, gradient))
        cpp().toeplitz_solve(
            *tensors, column.numel() // size, *b.shape[-2:], torch.get_num_threads()
        )
        return gradient, x
    triton("toeplitz").solve(column, b, x)
    if earlier is None:
        return None, x
    # Each lag collects two diagonals of −x·earlierᴴ, which is a correlation.
    spectra = (torch.fft.fft(t.to(torch.complex128), 2 * size) for t in (x, earlier))
    gradient = torch.fft.ifft(-2 * (next(spectra) * next(spectra).conj()).real.sum(-2))[..., :size]
    gradient[..., 0] /= 2
    return gradient.to(b.dtype), x


class ToeplitzSolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, column: Tensor, b: Tensor) -> Tensor:
        x = _solve(column, b)[1]
        ctx.save_for_backward(column, x)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor]:
        column, x = ctx.saved_tensors
        return _solve(column, upstream, x)
