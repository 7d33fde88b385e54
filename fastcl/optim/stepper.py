"""One step of the inner optimizer under the penalty: fused, or around the optimizer's own step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from fastcl.ops import step as ops
from fastcl.ops.layout import is_sharded, sum_over_shards
from fastcl.optim.memory import Memory
from fastcl.optim.plan import Bucket, Plan, refresh

Closure = Callable[[], Any]


class Stepper:
    """All of a wrapper's mutable state, so that proxies of the wrapper share it."""

    def __init__(self, inner: Optimizer, memory: Memory, pull_per_strength: float) -> None:
        self.memory = memory
        self.pull_per_strength = pull_per_strength
        self.settings: dict[str, Any] = {}
        self.attach(inner)

    def attach(self, inner: Optimizer) -> None:
        self.inner = inner
        self.plan = Plan()
        self._known: list[Tensor] = []
        self.parameters()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"plan": Plan()}  # Its addresses mean nothing in a copy.

    def parameters(self) -> list[Tensor]:
        """The inner optimizer's. If a framework has swapped one, its synapses follow."""
        current = [p for group in self.inner.param_groups for p in group["params"]]
        if len(current) == len(self._known) and list(map(id, current)) != list(
            map(id, self._known)
        ):
            synapses, present = self.memory.synapses, set(current)
            for old, new in zip(self._known, current, strict=True):
                swapped = old not in present and old.shape == new.shape
                if swapped and old in synapses and new not in synapses:
                    synapses[new] = synapses.pop(old)
        self._known = current
        return current

    @property
    def pull(self) -> float:
        return self.pull_per_strength * self.settings.get("strength", 0.0)

    def penalty(self) -> Tensor:
        parameters = list(dict.fromkeys(self.parameters()))
        device = parameters[0].device if parameters else torch.device("cpu")
        return self.pull / 2 * self.memory.quadratic(parameters, device)

    def step(self, closure: Closure | None = None) -> Any:
        # Stock optimizers call a closure once, before anything else, and ignore what it returns.
        kind = type(self.inner)
        if closure is not None and (kind is LBFGS or not kind.__module__.startswith("torch.optim")):
            return self._step_with_closure(closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        plan = self.plan = self._planned(self.plan)
        try:
            objectives = self._bind(plan)
            if plan.rule is None:
                self._step_around(plan, objectives)
            else:
                groups = self.inner.param_groups
                for bucket, objective in zip(plan.buckets, objectives, strict=True):
                    plan.rule.step(bucket.table, objective, groups[bucket.group])
        finally:
            _release(plan)
        return loss

    def _planned(self, plan: Plan, may_fuse: bool = True) -> Plan:
        self.parameters()
        plan = refresh(plan, self.inner, self.memory, may_fuse)
        if plan.unanchored:
            # torch.distributed.checkpoint takes a step at lr = 0, maybe before weights are loaded.
            real = not all(_is_zero(group.get("lr")) for group in self.inner.param_groups)
            for parameter in plan.unanchored:
                synapses = self.memory.synapses[parameter]
                if not synapses.anchored:
                    synapses.tensors["anchor"].copy_(parameter.detach())
                    synapses.anchored = real
            plan.unanchored = [] if real else plan.unanchored
        return plan

    def _bind(self, plan: Plan) -> list[ops.Objective]:
        """Gives each table its gradients; returns what to make of them."""
        pull = self.pull
        objectives = []
        for bucket in plan.buckets:
            bucket.table.bind(bucket.grads())
            sign = -1.0 if self.inner.param_groups[bucket.group].get("maximize") else 1.0
            objectives.append(ops.Objective(pull, sign, self.memory.flag(bucket.table.device)))
        limit = self.settings["max_grad_norm"]
        if limit is None or not objectives:
            return objectives
        total = _squared_norm(plan.buckets, objectives)
        return [
            ops.Objective(*objective[:3], total.to(objective.consolidated.device), limit)
            for objective in objectives
        ]

    def _step_around(self, plan: Plan, objectives: list[ops.Objective]) -> None:
        loan = _Loan()
        try:
            loan.lend(plan, objectives, record=self.memory.tracks_path)
            self._inner_step()
        finally:
            loan.take_back()
        self._integrate(plan, objectives)

    def _step_with_closure(self, closure: Closure) -> Any:
        """The optimizer may evaluate many points. The path takes ``g`` from the first."""
        loan, later = _Loan(), Plan()
        losses: list[Any] = []
        objectives: list[ops.Objective] = []

        def penalised() -> Any:
            nonlocal later
            loan.take_back()
            if len(losses) == 1:  # The closure is about to overwrite the first gradients.
                for bucket in self.plan.buckets:
                    bucket.table.bind([grad.detach().clone() for grad in bucket.table.grads])
            with torch.enable_grad():
                losses.append(closure())
            if len(losses) == 1:
                self.plan = self._planned(self.plan, may_fuse=False)
                objectives.extend(self._bind(self.plan))
                loan.lend(self.plan, objectives, record=self.memory.tracks_path)
            else:
                later = self._planned(later, may_fuse=False)
                loan.lend(later, self._bind(later), record=False)
            if losses[-1] is None or not self.memory.consolidated:
                return losses[-1]
            return losses[-1] + (-1 if self.inner.defaults.get("maximize") else 1) * self.penalty()

        try:
            self._inner_step(penalised)
            if losses:
                self._integrate(self.plan, objectives)
        finally:
            loan.take_back()
            _release(self.plan)
        return losses[0] if losses else None

    def _inner_step(self, *closure: Closure) -> None:
        """The optimizer's own step, without the hooks that the wrapper fires."""
        step: Any = type(self.inner).step
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(self.inner, *closure)

    def _integrate(self, plan: Plan, objectives: list[ops.Objective]) -> None:
        if not self.memory.tracks_path:
            return
        for bucket, objective in zip(plan.buckets, objectives, strict=True):
            if bucket.follow_parameters():
                plan.fingerprint = None
            ops.after_step(bucket.table, objective)


class _Loan:
    """Puts penalised gradients in ``.grad`` for a while. The optimizer may overwrite them."""

    def __init__(self) -> None:
        self._owed: list[tuple[Tensor, Tensor | None]] = []

    def lend(self, plan: Plan, objectives: list[ops.Objective], record: bool) -> None:
        for bucket, objective in zip(plan.buckets, objectives, strict=True):
            grads = ops.before_step(bucket.table, objective, record)
            if is_sharded(bucket.parameters[0]):
                grads = list(map(_as_shard_of, grads, bucket.parameters))
            self._owed += [(parameter, parameter.grad) for parameter in bucket.parameters]
            for parameter, grad in zip(bucket.parameters, grads, strict=True):
                parameter.grad = grad

    def take_back(self) -> None:
        for parameter, grad in self._owed:
            parameter.grad = grad
        self._owed = []


def _as_shard_of(values: Tensor, parameter: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        values,
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )


def _squared_norm(buckets: list[Bucket], objectives: list[ops.Objective]) -> Tensor:
    total, *rest = (
        sum_over_shards(ops.squared_norm(bucket.table, objective), bucket.parameters[0])
        for bucket, objective in zip(buckets, objectives, strict=True)
    )
    for part in rest:
        total = total + part.to(total.device)
    return total


def _release(plan: Plan) -> None:
    for bucket in plan.buckets:
        bucket.table.release()


def _is_zero(lr: Any) -> bool:
    return (not isinstance(lr, Tensor) or lr.is_cpu) and bool(lr == 0)
