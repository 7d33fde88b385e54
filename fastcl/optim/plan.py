"""Sorts the parameters that have gradients into kernel calls, and keeps that from step to step."""

import itertools
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastcl.ops.backend import forced
from fastcl.ops.layout import all_local, distribute_like, is_sharded, local, zeros_like
from fastcl.ops.table import Column, Table, fits, kernels_for
from fastcl.optim.memory import Memory, sorted_by_kind
from fastcl.optim.rules import Group, Rule, rule_for

Moments = dict[Column, list[Tensor]]

_grad = attrgetter("grad")
_kind = attrgetter("dtype", "shape", "layout")


@dataclass
class Bucket:
    """Parameters of one group that one call serves."""

    group: int
    parameters: list[Tensor]
    table: Table

    def grads(self) -> list[Tensor]:
        grads = list(map(_grad, self.parameters))
        if is_sharded(self.parameters[0]):
            grads = list(map(distribute_like, grads, self.parameters))
        return all_local(grads)

    def follow_parameters(self) -> bool:
        """Some optimizers write ``p.data = new`` and leave the memory that the table knows."""
        values = all_local(self.parameters)
        known = self.table.parameters
        moved = list(map(Tensor.data_ptr, values)) != list(map(Tensor.data_ptr, known))
        if moved:
            self.table.move_parameters(values)
        return moved


@dataclass
class Plan:
    rule: Rule | None = None  # None on the general path.
    buckets: list[Bucket] = field(default_factory=list)
    unanchored: list[Tensor] = field(default_factory=list)
    fingerprint: list[Any] | None = None


def refresh(plan: Plan, inner: Optimizer, memory: Memory, may_fuse: bool = True) -> Plan:
    """``plan``, unless a tensor has been moved, replaced or laid out anew since it was made."""
    groups = inner.param_groups
    active = [[p for p in group["params"] if p.grad is not None] for group in groups]
    rule = rule_for(inner) if may_fuse else None
    moments = _moments(rule, inner, active) if rule else None
    fingerprint = _fingerprint(active, moments)
    if fingerprint == plan.fingerprint:
        return plan
    if rule and _kernels_cover(active):
        _prepare_state(rule, inner, active)
        moments = _moments(rule, inner, active)
        fingerprint = _fingerprint(active, moments)
        if moments is None or not all(map(_all_fit, active, moments)):
            rule = None
    else:
        rule = None
    buckets = [
        bucket
        for index, parameters in enumerate(active)
        for bucket in _buckets(
            index, parameters, moments[index] if rule and moments else None, memory
        )
    ]
    tracked = (p for parameters in active for p in parameters if memory.tracks_path)
    return Plan(rule, buckets, [p for p in tracked if not memory.synapses[p].anchored], fingerprint)


def _moments(rule: Rule, inner: Optimizer, active: list[list[Tensor]]) -> list[Moments] | None:
    """The optimizer's own state for each group, or None if some is missing."""
    found = []
    for group, parameters in zip(inner.param_groups, active, strict=True):
        names = rule.state_names(group)
        states = list(map(inner.state.get, parameters)) if names else []
        try:
            found.append({c: all_local([s[name] for s in states]) for c, name in names.items()})  # type: ignore[index]
        except (KeyError, TypeError):
            return None
    return found


def _fingerprint(active: list[list[Tensor]], moments: list[Moments] | None) -> list[Any]:
    """All that a plan depends on. This runs at every step, hence one ``map`` per property."""
    marks: list[Any] = [forced(), moments is None]
    for parameters in active:
        marks.append(list(map(id, parameters)))
        values, grads = all_local(parameters), all_local(list(map(_grad, parameters)))
        marks += [list(map(Tensor.data_ptr, values)), list(map(Tensor.get_device, grads))]
        for tensors in (values, grads):
            marks += [list(map(read, tensors)) for read in (_kind, Tensor.stride)]
        marks += [list(map(read, grads)) for read in (Tensor.is_conj, Tensor.is_neg)]
    for columns in moments or ():
        marks.append({c: list(map(Tensor.data_ptr, tensors)) for c, tensors in columns.items()})
    return marks


def _kernels_cover(active: list[list[Tensor]]) -> bool:
    pairs = [(local(p), local(_grad(p))) for parameters in active for p in parameters]
    if any(kernels_for(*pair) == "torch" for pair in pairs):
        return False
    # Threads would race on memory that two rows share.
    spans = sorted((p.get_device(), p.data_ptr(), p.nbytes) for p, _ in pairs if p.numel())
    return all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(spans))


@torch.no_grad()
def _prepare_state(rule: Rule, inner: Optimizer, active: list[list[Tensor]]) -> None:
    """Creates what the optimizer would, and lays out loaded moments as their parameters are."""
    for group, parameters in zip(inner.param_groups, active, strict=True):
        for column, name in rule.state_names(group).items():
            for parameter in parameters:
                _prepare_entry(rule, group, inner.state[parameter], parameter, column, name)


def _prepare_entry(
    rule: Rule, group: Group, state: dict[str, Any], parameter: Tensor, column: Column, name: str
) -> None:
    if not state:
        state.update(rule.start(group, parameter) or {})
    moment = state.get(name)
    if (
        column != Column.STEP
        and isinstance(moment, Tensor)
        and (_kind(moment), moment.device) == (_kind(parameter), parameter.device)
        and not fits(column, local(moment), local(parameter))
    ):
        state[name] = torch.empty_like(parameter).copy_(moment)


def _all_fit(parameters: list[Tensor], moments: Moments) -> bool:
    return all(
        fits(column, tensor, local(parameter))
        for column, tensors in moments.items()
        for tensor, parameter in zip(tensors, parameters, strict=True)
    )


def _buckets(
    group: int, parameters: list[Tensor], moments: Moments | None, memory: Memory
) -> list[Bucket]:
    buckets = []
    for (kernels, *_), members in sorted_by_kind(parameters, list(map(_grad, parameters))).items():
        if moments is not None:
            columns = {c: [tensors[i] for i in members.values()] for c, tensors in moments.items()}
        else:
            # Scratch space is kept, since faulting it in afresh costs more than the step.
            needed = {Column.FIRST: kernels != "torch", Column.SECOND: memory.tracks_path}
            values = all_local(list(members))
            columns = {c: list(map(zeros_like, values)) for c in needed if needed[c]}
        bucket = Bucket(group, list(members), memory.table(list(members), kernels, columns))
        bucket.table.expect(bucket.grads())
        buckets.append(bucket)
    return buckets
