"""Follows a parameter through views of it to every operation that uses it."""

import itertools
import math

import torch
from torch import Tensor

from fastcl.fisher.graph import Edge, Graph, Node, axes_of, gives_complex, kind, shape_of, signed
from fastcl.fisher.ownership import RESHAPES, permutation
from fastcl.fisher.uses import Use, recognise


def account_for(
    graph: Graph, runs: dict[Edge, int | None], leaf: Node, total: Tensor
) -> list[list[Use]] | None:
    """A parameter's uses, grouped by the part of it that they share; None unless all are known."""
    groups: dict[tuple[object, ...], list[Use]] = {}
    pending: list[tuple[Node, tuple[Tensor, ...]]] = [(leaf, (total,))]
    while pending:
        source, views = pending.pop()
        for node, position in graph.consumers[source]:
            view = views[graph.inputs[node][position][1]]
            further = _views(node, view, shared=runs.get((node, 0)) is None)
            if further is not None:
                pending.append((node, further))
            elif use := recognise(node, position, view):
                key = (use.total.storage_offset(), use.total.shape, use.total.stride())
                groups.setdefault(key, []).append(use)
            else:
                return None
    parts = [uses[0].total for uses in groups.values()]
    return list(groups.values()) if len(parts) < 2 or _disjoint(parts, total) else None


def _views(node: Node, view: Tensor, shared: bool) -> tuple[Tensor, ...] | None:
    """If ``node`` only rearranges its input, the same rearrangement of ``view``."""
    name = kind(node)
    if name in RESHAPES:
        reshaped = view.reshape(shape_of((node, 0)))
        is_view = reshaped.untyped_storage().data_ptr() == view.untyped_storage().data_ptr()
        return (reshaped,) if is_view and gives_complex(node) == view.is_complex() else None
    if name in ("T", "Transpose", "Permute"):
        return (view.permute(permutation(node, view.ndim)),)
    if name == "Embedding" and shared:
        return _looked_up_in_order(node, view)
    if name not in ("Slice", "Select", "Split", "SplitWithSizes", "Unbind"):
        return None
    (axis,) = axes_of(node._saved_dim, view.ndim)
    if name == "Select":
        return (view.select(axis, signed(node._saved_index)),)
    if name == "Unbind":
        return view.unbind(axis)
    if name == "Slice":
        start, stop = (end and signed(end) for end in (node._saved_start, node._saved_end))
        return (view[(*[slice(None)] * axis, slice(start, stop, node._saved_step))],)
    return view.split(node._saved_split_size if name == "Split" else node._saved_split_sizes, axis)


def _looked_up_in_order(node: Node, view: Tensor) -> tuple[Tensor, ...] | None:
    """Position embeddings, which all samples share, are a slice of their table."""
    rows = node._saved_indices
    first = int(rows.flatten()[0]) if rows.numel() else 0
    in_order = rows.flatten().tolist() == list(range(first, first + rows.numel()))
    if not in_order or signed(node._saved_padding_idx) >= 0:
        return None
    return (view[first : first + rows.numel()].view(*rows.shape, view.shape[1]),)


def _disjoint(parts: list[Tensor], total: Tensor) -> bool:
    """Uses that overlap only in part cannot be summed before squaring."""
    spans = sorted(
        (
            part.storage_offset(),
            sum(math.prod(p) for p in zip((n - 1 for n in part.shape), part.stride(), strict=True)),
        )
        for part in parts
    )
    if all(a[0] + a[1] < b[0] for a, b in itertools.pairwise(spans)):
        return True
    counts = torch.zeros(total.shape, dtype=torch.int32)
    for part in parts:
        counts.as_strided(part.shape, part.stride(), part.storage_offset()).add_(1)
    return bool(counts.max() <= 1)
