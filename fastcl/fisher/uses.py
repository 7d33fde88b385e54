"""The operations whose per-sample weight gradients follow from their output's gradient."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fastcl.fisher.graph import Node, gives_complex, kind, shape_of, signed
from fastcl.fisher.terms import Outer, Term, by_sample
from fastcl.ops.recurrence import Recurrence

# (The operation's gradients and inputs, the sample axis, indices in a run, samples) -> its term.
Former = Callable[[tuple[Tensor, ...], int, int, int], Term | None]


@dataclass
class Use:
    """One operation's use of a weight.

    Attributes:
        total: The part of the Fisher that it adds to, with axes as its term has them.
        form: Returns None if samples lie along an axis that the operation mixes.
    """

    node: Node
    total: Tensor
    form: Former


def recognise(node: Node, position: int, total: Tensor) -> Use | None:
    """``total`` has the shape of the weight that is input ``position`` of ``node``."""
    if not kind(node):
        return _recurrence(node, position, total) if node._forward_cls is Recurrence else None
    recogniser = (_ARITHMETIC if total.is_complex() else _RECOGNISERS).get(kind(node))
    if recogniser is None or gives_complex(node) != total.is_complex():
        return None
    return recogniser(node, position, total)


def _outer_term(left: Tensor, right: Tensor, indices: int, samples: int) -> Term:
    """For operands ``[rows, ...]`` whose rows belong to samples."""
    left, right = (by_sample(t, 0, indices, samples) for t in (left, right))
    copied = (
        0 if left.is_contiguous() and right.is_contiguous() else left[0].numel() + right[0].numel()
    )
    return Term(lambda part: Outer(*(t[part].flatten(1, -2) for t in (left, right))), copied)


def _summed_term(
    gradient: Tensor,
    factor: Callable[[], Tensor | float] | None,
    weight_shape: tuple[int, ...],
    axis: int,
    indices: int,
    samples: int,
) -> Term | None:
    """For a weight that is broadcast over ``gradient``, after multiplying it by ``factor``."""
    weight_shape = (1,) * (gradient.ndim - len(weight_shape)) + weight_shape
    if weight_shape[axis] != 1 and samples > 1:
        return None
    values = by_sample(gradient if factor is None else gradient * factor(), axis, indices, samples)
    run = (1, 1) if weight_shape[axis] == 1 else values.shape[axis + 1 : axis + 3]
    shape = (*weight_shape[:axis], *run, *weight_shape[axis + 1 :])
    summed = values.sum_to_size(samples, *shape)
    return Term(summed.__getitem__, 0)


def _broadcast(
    node: Node, total: Tensor, factor: Callable[[], Tensor | float] | None = None, after: int = 0
) -> Use:
    """``after`` axes of the output follow those that the weight lines up with."""
    shape = (*total.shape, *[1] * after)
    return Use(node, total, lambda seen, *place: _summed_term(seen[0], factor, shape, *place))


def _add(node: Node, position: int, total: Tensor) -> Use:
    scale = getattr(node, "_saved_alpha", 1) * (-1 if kind(node) == "Sub" else 1) if position else 1
    return _broadcast(node, total, None if scale == 1 else scale.conjugate)


def _multiply(node: Node, position: int, total: Tensor) -> Use:
    other = node._saved_self if position else node._saved_other
    return _broadcast(node, total, other.conj)


def _product(node: Node, position: int, total: Tensor) -> Use | None:
    names = ("self", "mat2") if kind(node) == "Mm" else ("mat1", "mat2")
    if kind(node) == "Addmm":
        if node._saved_alpha != 1 or node._saved_beta != 1:
            return None
        if position == 0:
            return _broadcast(node, total)
        position -= 1
    other = getattr(node, f"_saved_{names[1 - position]}")
    if other.layout != torch.strided:
        return None

    def form(seen: tuple[Tensor, ...], axis: int, indices: int, samples: int) -> Term | None:
        if axis == position and samples > 1:
            return None
        gradient, inputs = (seen[0], other.conj()) if position else (seen[0].T, other.mH)
        return _outer_term(gradient, inputs, indices if samples > 1 else 1, samples)

    return Use(node, total.T if position else total, form)


def _embedding(node: Node, position: int, total: Tensor) -> Use | None:
    if node._saved_scale_grad_by_freq:
        return None
    rows, padding = node._saved_indices.long(), signed(node._saved_padding_idx)

    def form(seen: tuple[Tensor, ...], axis: int, indices: int, samples: int) -> Term | None:
        if axis >= rows.ndim:
            return None
        values = seen[0] if padding < 0 else seen[0].masked_fill(rows[..., None] == padding, 0)
        left, right = (by_sample(t, axis, indices, samples) for t in (rows, values))
        return Term(lambda part: Outer(left[part].flatten(1), right[part].flatten(1, -2)), 0)

    return Use(node, total, form)


def _normalisation(node: Node, position: int, total: Tensor) -> Use | None:
    name = kind(node)
    after = 0 if name == "NativeLayerNorm" else len(shape_of((node, 0))) - 2
    if position == 0 or getattr(node, "_saved_training", False):
        return None
    if position == 2:
        return _broadcast(node, total, after=after)
    inputs, eps = (
        node._saved_input,
        getattr(node, "_saved_eps", None) or getattr(node, "_saved_epsilon", 0.0),
    )
    if name == "NativeLayerNorm":
        mean, scale = node._saved_result1, node._saved_result2
        return _broadcast(node, total, lambda: (inputs - mean).mul_(scale))
    if name == "NativeGroupNorm":
        normalised = functools.partial(functional.group_norm, inputs, node._saved_group, eps=eps)
    else:
        statistics = node._saved_running_mean, node._saved_running_var
        normalised = functools.partial(functional.batch_norm, inputs, *statistics, eps=eps)
    return _broadcast(node, total, normalised, after)


def _convolution(node: Node, position: int, total: Tensor) -> Use | None:
    if position != 1:
        return _broadcast(node, total, after=len(node._saved_stride)) if position else None
    inputs, groups, transposed = node._saved_input, node._saved_groups, node._saved_transposed
    geometry = (total.shape[2:], node._saved_stride, node._saved_padding, node._saved_dilation)

    def form(seen: tuple[Tensor, ...], axis: int, indices: int, samples: int) -> Term | None:
        if axis != 0:
            return None
        # A transposed convolution's weight gradient is an ordinary one's with the roles swapped.
        pair = (inputs, seen[0]) if transposed else (seen[0], inputs)
        points, image = (by_sample(t, 0, indices, samples) for t in pair)

        def part(some: slice) -> Outer | Tensor:
            count = len(points[some])
            left = points[some].movedim(3, -1).reshape(count, -1, points.shape[3])
            patches = _patches(image[some].flatten(0, 2), points.shape[4:], *geometry)
            right = patches.reshape(count, left.shape[1], -1)
            if groups == 1:
                return Outer(left, right)
            left, right = (t.unflatten(2, (groups, -1)).transpose(1, 2) for t in (left, right))
            return left.mT.to(total.dtype) @ right.to(total.dtype)

        patch_values = points[0].numel() // points.shape[3] * groups * total[0].numel()
        return Term(part, patch_values + (total.numel() if groups > 1 else 0))

    return Use(node, total, form)


def _patches(
    image: Tensor,
    positions: tuple[int, ...],
    kernel: tuple[int, ...],
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
) -> Tensor:
    """A view ``[batch, *positions, channel, *kernel]`` of what the kernel sees at each position."""
    rank = len(kernel)
    stride, padding, dilation = (
        v * rank if len(v) == 1 else v for v in (stride, padding, dilation)
    )
    if any(padding):
        image = functional.pad(image, [side for side in reversed(padding) for _ in range(2)])
    batch, channel, *steps = image.stride()
    across, within = (
        [math.prod(pair) for pair in zip(steps, v, strict=True)] for v in (stride, dilation)
    )
    shape = (len(image), *positions, image.shape[1], *kernel)
    return image.as_strided(shape, (batch, *across, channel, *within))


def _recurrence(node: Node, position: int, total: Tensor) -> Use | None:
    which = position - node.sequence_inputs  # weight_ih, weight_hh, bias_ih, bias_hh
    if which < 0:
        return None

    def form(seen: tuple[Tensor, ...], axis: int, indices: int, samples: int) -> Term | None:
        delta, inputs = seen[2 * (which % 2) :][:2]
        if axis != 0:
            return None
        if which < 2:
            return _outer_term(delta, inputs, indices, samples)
        return _summed_term(delta, None, tuple(total.shape), axis, indices, samples)

    return Use(node, total, form)


_ARITHMETIC: dict[str, Callable[[Node, int, Tensor], Use | None]] = {
    "Add": _add,
    "Sub": _add,
    "Expand": _add,
    "Mul": _multiply,
    "Mm": _product,
    "Addmm": _product,
}
_RECOGNISERS = _ARITHMETIC | {
    "Embedding": _embedding,
    "Convolution": _convolution,
    "NativeLayerNorm": _normalisation,
    "NativeGroupNorm": _normalisation,
    "NativeBatchNorm": _normalisation,
    "CudnnBatchNorm": _normalisation,
}
