"""Sums of outer products: a weight's gradient, and its squared per-sample gradients."""

import torch
from torch import Tensor

from fastcl.ops.backend import address, backend_for, cpp, triton
from fastcl.ops.layout import dense

REFERENCE_VALUES = 2**22


def outer_sum(left: Tensor, right: Tensor, sum_left: bool) -> tuple[Tensor, Tensor | None]:
    """``leftᵀ·right`` over all leading axes and, if asked, the sum of ``left`` over them."""
    rows, columns = left.shape[-1], right.shape[-1]
    if backend_for(left, right) != "cpp" or left.dtype != torch.float32:
        left = left.flatten(0, -2)  # On a GPU this is cuBLAS's own job.
        return left.T @ right.flatten(0, -2), left.sum(0) if sum_left else None
    result, total = left.new_empty((rows, columns)), left.new_empty(rows) if sum_left else None
    _run_cpp(dense(left), dense(right), left.numel() // rows, 1, False, result, total)
    return result, total


def add_squared_outer(result: Tensor, left: Tensor, right: Tensor) -> None:
    """``result += Σₙ (leftₙᵀ·rightₙ)²``, for operands of shape ``[sample, step, width]``.

    All three have one dtype and device, and no ``[sample, row, column]`` tensor is formed.
    """
    if left.numel() == 0 or right.numel() == 0:
        return
    if not result.is_contiguous() and result.T.is_contiguous():
        result, left, right = result.T, right, left
    kernels = backend_for(left, right)
    if kernels == "torch" or result.dtype != torch.float32:
        reference(result, left, right)
        return
    target = result if result.is_contiguous() else result.new_zeros(result.shape)
    if kernels == "cpp":
        _run_cpp(dense(left), dense(right), len(left), left.shape[1], True, target, None)
    else:
        triton("outer").add_squared(target, left.resolve_neg(), right.resolve_neg())
    if target is not result:
        result += target


def reference(result: Tensor, left: Tensor, right: Tensor) -> None:
    count = max(REFERENCE_VALUES // result.numel(), 1)
    for lefts, rights in zip(left.split(count), right.split(count), strict=True):
        result += (lefts.mT @ rights).square_().sum(0)


def _run_cpp(
    left: Tensor,
    right: Tensor,
    samples: int,
    steps: int,
    square: bool,
    result: Tensor,
    left_sum: Tensor | None,
) -> None:
    kernels, threads, sizes = cpp(), torch.get_num_threads(), (samples, steps, *result.shape)
    workspace = result.new_empty(kernels.outer_workspace(*sizes, threads))
    kernels.outer_sum(
        left.data_ptr(),
        right.data_ptr(),
        *sizes,
        square,
        result.data_ptr(),
        address(left_sum),
        workspace.data_ptr(),
        threads,
    )
