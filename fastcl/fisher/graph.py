"""Reading an autograd graph."""

import functools
from collections import defaultdict
from typing import Any

from torch import Tensor

Node = Any
Edge = tuple[Node, int]  # A tensor: the node that made it, and which of its outputs it is.


class Graph:
    """All nodes behind a tensor, each before the nodes that made its inputs."""

    def __init__(self, result: Tensor) -> None:
        self.root: Edge = (result.grad_fn, result.output_nr)
        self.inputs: dict[Node, tuple[Edge, ...]] = {}
        self.consumers: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
        pending: list[Node] = [result.grad_fn]
        while pending:
            node = pending.pop()
            self.inputs[node] = node.next_functions
            for position, (source, _) in enumerate(self.inputs[node]):
                if source is not None:
                    if source not in self.consumers:
                        pending.append(source)
                    self.consumers[source].append((node, position))
        waiting = {node: len(consumers) for node, consumers in self.consumers.items()}
        self.order: list[Node] = [result.grad_fn]
        for node in self.order:
            for source, _ in self.inputs[node]:
                if source is not None:
                    waiting[source] -= 1
                    if waiting[source] == 0:
                        self.order.append(source)


def kind(node: Node) -> str:
    """``"Addmm"`` for an ``AddmmBackward0``. Other overloads keep their number: ``"Sum1"``.

    It is empty for an ``autograd.Function``, which may have any name and do anything.
    """
    return _kind_of(node.__class__)


@functools.cache
def _kind_of(node_type: type) -> str:
    if hasattr(node_type, "_forward_cls"):
        return ""
    return node_type.__name__.replace("Backward0", "").replace("Backward", "")


def shape_of(edge: Edge) -> tuple[int, ...]:
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def gives_complex(node: Node) -> bool:
    return node._input_metadata[0].dtype.is_complex


def signed(saved: int) -> int:
    """Autograd shows a negative argument as unsigned."""
    return saved - 2**64 if saved >= 2**63 else saved


def axes_of(saved: int | tuple[int, ...] | None, count: int) -> list[int]:
    """A saved ``dim`` argument as non-negative axes. None, or an empty one, means all."""
    axes = (saved,) if isinstance(saved, int) else saved or range(count)
    return [signed(axis) % max(count, 1) for axis in axes]
