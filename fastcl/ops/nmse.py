"""Normalised mean squared error."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from fastcl.ops.backend import DTYPE_CODES, address, backend_for, cpp, triton
from fastcl.ops.layout import components, dense, kernel_can_differentiate

Reduction = Literal["mean", "sum", "none"]
CHEAP_TO_COPY = 4096


def nmse(prediction: Tensor, target: Tensor, reduction: Reduction = "mean") -> Tensor:
    """Normalised mean squared error, ``‖prediction − target‖² / ‖target‖²`` per sample.

    It does not depend on the scale of its inputs. A sample whose target is all zero has no NMSE:
    it gives 0 with no gradient, and ``"mean"`` does not count it.

    Args:
        prediction: ``[batch, ...]``, real or complex.
        target: Same shape and device; complex if ``prediction`` is.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for one value per sample.

    Returns:
        float32, or float64 for double-precision inputs.
    """
    _check(prediction, target, reduction)
    if prediction.dtype != target.dtype:
        dtype = torch.promote_types(prediction.dtype, target.dtype)
        prediction, target = prediction.to(dtype), target.to(dtype)
    parts = 0
    if target.numel() > CHEAP_TO_COPY and not (
        prediction.is_contiguous() and target.is_contiguous()
    ):
        prediction, target, parts = _in_memory_order(prediction, target)
    if prediction.is_complex():
        prediction, target = components(prediction), components(target)
    kernels = backend_for(prediction, target)
    if kernels == "torch" or (kernels == "triton" and prediction.dtype == torch.float64):
        return reference(prediction, target, reduction)
    if kernels == "triton":
        return TritonNmse.apply(dense(prediction), dense(target), reduction)
    prediction, target = _laid_out(prediction, parts), _laid_out(target, parts)
    if torch.is_grad_enabled() and (prediction.requires_grad or target.requires_grad):
        return _apply_cpp(prediction, target, reduction, parts)
    return _forward_cpp(prediction, target, reduction, parts, None)[0]


def reference(prediction: Tensor, target: Tensor, reduction: Reduction) -> Tensor:
    """The definition, for real tensors."""
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    shape = (target.shape[0], math.prod(target.shape[1:]))
    prediction, target = prediction.reshape(shape).to(dtype), target.reshape(shape).to(dtype)
    peak = torch.nn.functional.pad(target.detach().abs(), (0, 1)).amax(1, keepdim=True)
    counted = peak != 0
    # Dividing by a power of two is exact, and keeps the squares in range.
    unit = torch.exp2(torch.where(counted, peak, 1).log2().floor() - 1)
    unit = unit.clamp_min(torch.finfo(dtype).tiny)
    prediction, target = prediction / unit, target / unit
    error = torch.where(counted, prediction - target, 0).square().sum(1)
    losses = error / torch.where(counted[:, 0], target.square().sum(1), 1)
    if reduction == "none":
        return losses
    return losses.sum() / (counted.sum().clamp_min(1) if reduction == "mean" else 1)


def _check(prediction: Tensor, target: Tensor, reduction: str) -> None:
    for name, tensor in (("prediction", prediction), ("target", target)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype not in DTYPE_CODES and not tensor.is_complex():
            raise TypeError(f"{name} must be floating-point or complex, got {tensor.dtype}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if prediction.shape != target.shape or prediction.ndim == 0:
        raise ValueError(
            "prediction and target must have one shape, [batch, ...], got "
            f"{list(prediction.shape)} and {list(target.shape)}"
        )
    if prediction.is_complex() != target.is_complex():
        raise TypeError(
            "prediction and target must be both real or both complex, got "
            f"{prediction.dtype} and {target.dtype}"
        )
    if prediction.device != target.device:
        raise ValueError(
            "prediction and target must be on one device, got "
            f"{prediction.device} and {target.device}"
        )
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def _in_memory_order(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor, int]:
    """The order of a sample's values does not matter, so they are read as they lie.

    Where samples lie side by side, the third result is how many real values each has in a row.
    """
    if backend_for(prediction, target) == "torch":
        return prediction, target, 0
    order = [0, *sorted(range(1, target.ndim), key=prediction.stride, reverse=True)]
    if order != sorted(order):
        prediction, target = prediction.permute(order), target.permute(order)
    interleaved = prediction.stride(0) == target.stride(0) == 1 and target.shape[0] >= 8
    return prediction, target, 1 + target.is_complex() if interleaved else 0


def _laid_out(tensor: Tensor, parts: int) -> Tensor:
    """As the C++ kernels read it."""
    if parts == 0:
        return dense(tensor)
    moved = tensor.movedim(0, -parts)
    return tensor if (copy := dense(moved)) is moved else copy.movedim(-parts, 0)


def _layout(prediction: Tensor, target: Tensor, parts: int, stats: Tensor) -> tuple[int, ...]:
    """The arguments that both C++ kernels start with."""
    samples = target.shape[0]
    losses = stats.data_ptr()
    return (
        DTYPE_CODES[target.dtype],
        prediction.data_ptr(),
        target.data_ptr(),
        samples,
        target.numel() // max(samples, 1),
        parts,
        losses,
        losses + stats.nbytes // 2,
    )


def _forward_cpp(
    prediction: Tensor, target: Tensor, reduction: Reduction, parts: int, grad: Tensor | None
) -> tuple[Tensor, Tensor, int]:
    """Returns the result, each sample's loss and ``1 / ‖target‖``, and how many samples count."""
    dtype = torch.float64 if target.dtype == torch.float64 else torch.float32
    stats = target.new_empty((2, target.shape[0]), dtype=dtype)
    total = None if reduction == "none" else stats.new_empty(())
    counted = cpp().nmse_forward(
        *_layout(prediction, target, parts, stats),
        address(total),
        reduction == "mean",
        address(grad),
        torch.get_num_threads(),
    )
    return stats[0].clone() if total is None else total, stats, counted


def _reference_gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    _, pull_back, *_ = torch.func.vjp(
        lambda prediction, target: reference(prediction, target, ctx.reduction), *ctx.saved_tensors
    )
    return pull_back(upstream)


def _empty_gradients(ctx: Any, target: Tensor) -> list[Tensor | None]:
    return [torch.empty_like(target) if needed else None for needed in ctx.needs_input_grad[:2]]


class CppNmse(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, prediction: Tensor, target: Tensor, reduction: Reduction, parts: int
    ) -> Tensor:
        # A loss is usually the root of its graph. Betting on that saves reading both inputs again.
        bet = reduction != "none" and not ctx.needs_input_grad[1] and not parts
        grad = torch.empty_like(prediction) if bet else None
        result, stats, counted = _forward_cpp(prediction, target, reduction, parts, grad)
        ctx.save_for_backward(prediction, target)
        ctx.reduction, ctx.parts = reduction, parts
        ctx.found = [stats, counted, grad]
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not kernel_can_differentiate(upstream):
            return *_reference_gradients(ctx, upstream), None, None
        prediction, target = ctx.saved_tensors
        stats, counted, grad = ctx.found
        ctx.found[2] = None  # Autograd takes over a gradient that nothing else refers to.
        if grad is not None and counted == target.shape[0] and upstream.item() == 1:
            return grad, None, None, None
        prediction, target = _laid_out(prediction, ctx.parts), _laid_out(target, ctx.parts)
        grads = _empty_gradients(ctx, target) if grad is None else [grad, None]
        upstream = upstream.resolve_neg()
        cpp().nmse_backward(
            *_layout(prediction, target, ctx.parts, stats),
            upstream.data_ptr(),
            upstream.stride(0) if upstream.ndim else 0,
            1 / max(counted, 1) if ctx.reduction == "mean" else 1.0,
            *map(address, grads),
            torch.get_num_threads(),
        )
        return *grads, None, None


# Function.apply spends a few microseconds on functorch, which backend_for has ruled out.
_apply_cpp = super(torch.autograd.Function, CppNmse).apply


class TritonNmse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prediction: Tensor, target: Tensor, reduction: Reduction) -> Tensor:
        result, ctx.stats = triton("nmse").forward(prediction, target, reduction)
        ctx.save_for_backward(prediction, target)
        ctx.reduction = reduction
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not kernel_can_differentiate(upstream):
            return *_reference_gradients(ctx, upstream), None
        prediction, target = map(dense, ctx.saved_tensors)
        grads = _empty_gradients(ctx, target)
        triton("nmse").backward(
            prediction, target, ctx.stats, upstream.resolve_neg(), ctx.reduction == "mean", *grads
        )
        return *grads, None
