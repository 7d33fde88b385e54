"""The fast path: one backward pass that squares each weight's per-sample gradients as it goes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fastcl.fisher.accounting import account_for
from fastcl.fisher.graph import Edge, Graph, Node, kind, shape_of
from fastcl.fisher.ownership import locate, probe_weights, probed_run, prove_runs
from fastcl.fisher.terms import Term, add_squares
from fastcl.fisher.uses import Use

Place = tuple[int, int]  # The axis along which samples change, and the indices in a run.


class _Account:
    """A parameter's uses. Nothing is added to its Fisher until each of them has given its term."""

    def __init__(self, groups: list[list[Use]], samples: int) -> None:
        self.samples, self.exact = samples, True
        self.waiting = sum(map(len, groups))
        self.terms: list[tuple[Tensor, list[Term]]] = [(uses[0].total, []) for uses in groups]

    def receive(self, group: int, use: Use, seen: tuple[Tensor, ...], place: Place | None) -> None:
        if seen[0] is not None and seen[0].numel() and self.exact:
            term = None if place is None else use.form(seen, *place, self.samples)
            self.exact = term is not None
            self.terms[group][1].extend([term] if term else [])
        self.waiting -= 1
        if self.waiting == 0:
            for total, terms in self.terms:
                if terms and self.exact:
                    add_squares(total, terms, self.samples)
            self.terms = []


def add_batch(graph: Graph, losses: Tensor, totals: dict[Tensor, Tensor]) -> list[Tensor]:
    """Adds to ``totals`` where it can prove that to be exact, and returns the other parameters."""
    samples = len(losses)
    runs = prove_runs(graph, samples)
    accounts: dict[Tensor, _Account | None] = {}
    listeners: dict[Node, list[Callable[..., None]]] = defaultdict(list)
    for leaf in graph.order:
        parameter = leaf.variable if type(leaf).__name__ == "AccumulateGrad" else None
        if parameter is None or parameter not in totals:
            continue
        groups = account_for(graph, runs, leaf, totals[parameter])
        account = accounts[parameter] = None if groups is None else _Account(groups, samples)
        for index, uses in enumerate(groups or ()):
            for use in uses:
                assert account is not None
                listeners[use.node].append(functools.partial(account.receive, index, use))
    places = {node: _place(node, runs, samples) for node in listeners}
    probed: dict[Node, Tensor] = {}
    if unproved := [node for node in places if places[node] is None]:
        weights = probe_weights(losses)
        _backward(
            losses, weights, unproved, lambda node, seen: probed.update({node: seen[0]}), True
        )

    def observe(node: Node, seen: tuple[Tensor, ...]) -> None:
        place = places[node]
        if place is None and seen[0] is not None:
            run = probed_run(seen[0], probed.pop(node), weights)
            place = None if run is None else locate(tuple(seen[0].shape), run, samples)
        with torch.autocast(losses.device.type, enabled=False):
            for listener in listeners.pop(node):
                listener(seen, place)

    if listeners:
        _backward(losses, torch.ones_like(losses), list(listeners), observe, False)
    return [
        p for p, account in accounts.items() if not account or account.waiting or not account.exact
    ]


def _place(node: Node, runs: dict[Edge, int | None], samples: int) -> Place | None:
    """What all of the node's outputs that reach the loss agree on."""
    outputs = [(node, index) for index in range(len(node._input_metadata)) if (node, index) in runs]
    if samples == 1:
        return (0, 1) if shape_of(outputs[0]) else None
    places = {(run := runs[edge]) and locate(shape_of(edge), run, samples) for edge in outputs}
    return places.pop() or None if len(places) == 1 else None


def _backward(
    losses: Tensor,
    weights: Tensor,
    nodes: Iterable[Node],
    observe: Callable[[Node, tuple[Tensor, ...]], None],
    retain: bool,
) -> None:
    """Runs as far as ``nodes``. No weight's gradient is formed, and no ``.grad`` is touched."""
    hooks, edges = [], []
    for node in nodes:
        edges.append(GradientEdge(node, 0))
        if kind(node):
            hooks.append(node.register_prehook(functools.partial(observe, node)))
        else:
            node.observer = functools.partial(observe, node)
    try:
        torch.autograd.backward(losses, weights, retain_graph=retain, inputs=edges)
    finally:
        for hook in hooks:
            hook.remove()
        for edge in edges:
            if not kind(edge.node):
                edge.node.observer = None  # type: ignore[attr-defined]
