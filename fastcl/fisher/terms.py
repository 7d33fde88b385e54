"""One use's share of each sample's gradient, and the sum of their squares over samples."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastcl.ops.layout import components
from fastcl.ops.outer import add_squared_outer

# Terms that have to be copied are formed for a few samples at a time.
VALUES_AT_ONCE = 2**20


class Outer(NamedTuple):
    """``leftᵀ·right`` for each sample, from ``[sample, step, width]`` operands.

    An int64 ``left`` of shape ``[sample, step]`` stands for one-hot rows.
    """

    left: Tensor
    right: Tensor


class Term(NamedTuple):
    """``part(samples)`` gives those samples' gradients, as a tensor or in factors."""

    part: Callable[[slice], Outer | Tensor]
    copied: int  # Values that it allocates per sample.


def by_sample(tensor: Tensor, axis: int, indices: int, samples: int) -> Tensor:
    """A view with samples first. ``axis`` becomes two: the runs, and the indices in a run."""
    return tensor.unflatten(axis, (-1, samples, indices)).movedim(axis + 1, 0)


def add_squares(total: Tensor, terms: list[Term], samples: int) -> None:
    """``total += Σₙ (Σ terms of sample n)²``."""
    copied = sum(term.copied for term in terms)
    step = samples if copied == 0 else max(max(VALUES_AT_ONCE, total.numel()) // copied, 1)
    for first in range(0, samples, step):
        parts = [term.part(slice(first, first + step)) for term in terms]
        factored = [_in(total.dtype, part) for part in parts if isinstance(part, Outer)]
        whole = [part.to(total.dtype) for part in parts if isinstance(part, Tensor)]
        if whole:
            whole += [(_dense(part, len(total)).mT @ part.right) for part in factored]
            gradients = [part.reshape(-1, *total.shape) for part in whole]
            components(total).add_(components(sum(gradients[1:], gradients[0])).square().sum(0))
        elif all(part.left.dtype == torch.int64 for part in factored):
            _add_squared_rows(total, *_joined(factored))
        else:
            dense = [Outer(_dense(part, len(total)), part.right) for part in factored]
            _add_squared_products(components(total), *_real(_joined(dense)))


def _add_squared_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    matrix = total if total.ndim == 2 else total.new_zeros(len(total), right.shape[2])
    add_squared_outer(matrix, left, right)
    if matrix is not total:
        total += matrix.view(total.shape)


def _real(outer: Outer) -> Outer:
    """``(a + ib)ᵀ·z = aᵀ·z + bᵀ·(iz)``: twice the steps, with ``z`` as pairs of real values."""
    left, right = outer
    if not left.is_complex():
        return outer
    pairs = components(torch.cat([right, 1j * right], 1)).flatten(2)
    return Outer(torch.cat([left.real, left.imag], 1), pairs)


def _in(dtype: torch.dtype, outer: Outer) -> Outer:
    return Outer(*(t if t.dtype == torch.int64 else t.to(dtype) for t in outer))


def _dense(outer: Outer, rows: int) -> Tensor:
    if outer.left.dtype != torch.int64:
        return outer.left
    return outer.right.new_zeros(*outer.left.shape, rows).scatter_(2, outer.left[..., None], 1)


def _joined(parts: list[Outer]) -> Outer:
    """Several uses of a weight are more steps of one use."""
    return (
        parts[0]
        if len(parts) == 1
        else Outer(*(torch.cat(ts, 1) for ts in zip(*parts, strict=True)))
    )


def _add_squared_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """A sample that looks a row up twice has the two gradients summed before squaring."""
    samples = torch.arange(len(rows), device=rows.device)[:, None]
    keys, order = (rows + samples * len(total)).flatten().sort()
    group = torch.nn.functional.pad(keys.diff() != 0, (1, 0)).cumsum(0)
    group = torch.empty_like(group).scatter_(0, order, group)
    values = values.reshape(len(group), math.prod(values.shape[2:]))
    sums = torch.zeros_like(values).index_add_(0, group, values)
    total.index_add_(0, torch.zeros_like(group).scatter_(0, group, rows.flatten()), sums.square_())
