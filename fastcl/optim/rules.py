"""The optimizers that have a fused step: how to read their settings and their own state."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from fastcl.ops import step as ops
from fastcl.ops.layout import zeros_like
from fastcl.ops.table import Column, Table

Group = dict[str, Any]


class Rule(Protocol):
    def state_names(self, group: Group) -> dict[Column, str]:
        """Which entries of the optimizer's state go in which column."""

    def start(self, group: Group, parameter: Tensor) -> dict[str, Tensor] | None:
        """State for a parameter's first step, or None if the optimizer must take that step."""

    def step(self, table: Table, objective: ops.Objective, group: Group) -> None: ...


class AdamRule:
    def state_names(self, group: Group) -> dict[Column, str]:
        names = {Column.STEP: "step", Column.FIRST: "exp_avg", Column.SECOND: "exp_avg_sq"}
        return names | {Column.THIRD: "max_exp_avg_sq"} if group["amsgrad"] else names

    def start(self, group: Group, parameter: Tensor) -> dict[str, Tensor]:
        device = parameter.device if group["capturable"] or group["fused"] else "cpu"
        step = torch.zeros((), dtype=torch.float32, device=device)
        return {
            name: step if name == "step" else zeros_like(parameter)
            for name in self.state_names(group).values()
        }

    def step(self, table: Table, objective: ops.Objective, group: Group) -> None:
        ops.adam_step(
            table,
            objective,
            _learning_rate(group, table),
            (float(group["betas"][0]), float(group["betas"][1])),
            group["eps"],
            float(group["weight_decay"]),
            bool(group["decoupled_weight_decay"]),
        )


class SgdRule:
    def state_names(self, group: Group) -> dict[Column, str]:
        return {Column.FIRST: "momentum_buffer"} if group["momentum"] else {}

    def start(self, group: Group, parameter: Tensor) -> dict[str, Tensor] | None:
        # SGD's first step copies the gradient undamped, which a zero buffer does not reproduce.
        return None if group["dampening"] else {"momentum_buffer": zeros_like(parameter)}

    def step(self, table: Table, objective: ops.Objective, group: Group) -> None:
        ops.sgd_step(
            table,
            objective,
            _learning_rate(group, table),
            group["momentum"],
            group["dampening"],
            float(group["weight_decay"]),
            bool(group["nesterov"]),
        )


# Exactly these classes: a subclass may have changed the update.
_RULES: dict[type[Optimizer], Rule] = {Adam: AdamRule(), AdamW: AdamRule(), SGD: SgdRule()}


def rule_for(optimizer: Optimizer) -> Rule | None:
    rule = _RULES.get(type(optimizer))
    for group in optimizer.param_groups if rule else ():
        for setting in (*group.get("betas", ()), group.get("weight_decay")):
            if isinstance(setting, Tensor) and not setting.is_cpu:
                return None  # Reading it would wait for the device.
    return rule


def _learning_rate(group: Group, table: Table) -> float | Tensor:
    lr = group["lr"]
    if isinstance(lr, Tensor) and not lr.is_cpu and table.device.type != "cpu":
        return lr.to(table.device)
    return float(lr)
