"""An optimizer step under a quadratic penalty, with SI's path integral.

``before_step`` and ``after_step`` go around any optimizer's own step. Their plain-torch versions,
around ``torch.optim``, are also the reference for the fused ``adam_step`` and ``sgd_step``.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastcl.ops.backend import DTYPE_CODES, address, cpp
from fastcl.ops.layout import components
from fastcl.ops.table import Column, Table

TORCH_GRAIN = 32768


class Objective(NamedTuple):
    """Turns a data gradient ``g`` into ``clip(sign·g + pull·importance·(θ − anchor))``."""

    pull: float
    sign: float
    consolidated: Tensor  # int32 on the table's device; while it is 0 the penalty is not read.
    squared_norm: Tensor | None = None  # float64 on that device, over all tables.
    max_norm: float = 0.0


_NO_OBJECTIVE = Objective(0, 1, torch.zeros((), dtype=torch.int32, device="cpu"))


def squared_norm(table: Table, objective: Objective) -> Tensor:
    """Of the table's penalised gradients, before clipping."""
    if table.kernels == "cpp":
        return torch.scalar_tensor(
            cpp().squared_norm(_fields(table, objective)), dtype=torch.float64
        )
    if table.kernels == "triton":
        return table.launcher.squared_norm(objective)
    norms = [_penalised(row, objective).square().sum() for row in _rows(table)]
    return torch.stack(norms).sum()


def adam_step(
    table: Table,
    objective: Objective,
    lr: float | Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
) -> None:
    """Adam on the moments in FIRST and SECOND, and AMSGrad's maximum in THIRD."""
    if table.kernels == "cpp":
        cpp().adam_step(_fields(table, objective), lr, *betas, eps, weight_decay, decoupled)
    else:
        table.launcher.adam_step(
            objective, table.columns[Column.STEP], lr, *betas, eps, weight_decay, decoupled
        )
    torch.autograd.graph.increment_version(table.parameters)


def sgd_step(
    table: Table,
    objective: Objective,
    lr: float | Tensor,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
) -> None:
    """SGD, with the momentum buffer, if any, in FIRST."""
    settings = (lr, momentum, dampening, weight_decay, nesterov)
    if table.kernels == "cpp":
        cpp().sgd_step(_fields(table, objective), *settings)
    else:
        table.launcher.sgd_step(objective, *settings)
    torch.autograd.graph.increment_version(table.parameters)


def before_step(table: Table, objective: Objective, record: bool) -> list[Tensor]:
    """Returns the gradients to hand to the optimizer. ``record`` saves θ in SECOND."""
    if table.kernels == "cpp":
        cpp().before_step(_fields(table, objective, around=True), record)
    elif table.kernels == "triton":
        table.launcher.before_step(objective, record)
    else:
        if record:
            torch._foreach_copy_(table.columns[Column.SECOND], table.parameters)
        rows = zip(_rows(table), table.grads, strict=True)
        return [_handed_over(row, grad, objective) for row, grad in rows]
    return table.columns[Column.FIRST]


def after_step(table: Table, objective: Objective) -> None:
    """``path −= sign·g·(θ − θ as recorded)``, where that is finite."""
    if table.kernels == "cpp":
        cpp().after_step(_fields(table, objective, around=True))
    elif table.kernels == "triton":
        table.launcher.after_step(objective)
    else:
        for row, path in zip(_rows(table), table.columns[Column.PATH], strict=True):
            move = row.values[Column.PARAMETER] - row.values[Column.SECOND]
            work = objective.sign * row.values[Column.GRAD] * move
            components(path)[row.where] -= work.nan_to_num_(0.0, 0.0, 0.0)


def quadratic(table: Table) -> Tensor | float:
    """``Σ importance·(θ − anchor)²``."""
    if table.kernels == "cpp":
        return cpp().quadratic(_fields(table, _NO_OBJECTIVE))
    if table.kernels == "triton":
        return table.launcher.over_memory("quadratic")
    return sum(
        (weights - anchor).square_().mul_(importance).sum()
        for weights, importance, anchor in _columns(table, Column.IMPORTANCE, Column.ANCHOR)
    )


def consolidate(table: Table, damping: float, commit: bool) -> Tensor | float:
    """SI's hand-over, or its rehearsal: NaN if a weight or importance is not finite, and else 0."""
    if table.kernels == "cpp":
        return cpp().consolidate(_fields(table, _NO_OBJECTIVE), damping, commit)
    if table.kernels == "triton":
        return table.launcher.over_memory("commit" if commit else "check", damping)
    poison: Tensor | float = 0.0
    names = Column.IMPORTANCE, Column.ANCHOR, Column.PATH
    for weights, importance, anchor, path in _columns(table, *names):
        spread = (weights - anchor).square_().add_(damping)
        updated = torch.where(path <= 0, 0, path / spread).add_(importance)
        poison += (weights * 0 + updated * 0).sum()
        if commit:
            importance.copy_(updated)
            anchor.copy_(weights)
            path.zero_()
    return poison


def _columns(table: Table, *names: Column) -> Iterator[tuple[Tensor, ...]]:
    """Real views of each parameter, and of its tensors in these columns."""
    columns = (table.parameters, *(table.columns[name] for name in names))
    return zip(*(map(components, column) for column in columns), strict=True)


def _fields(table: Table, objective: Objective, around: bool = False) -> tuple[int | float, ...]:
    # Torch steps small tensors on one thread, whose cache a second one would keep emptying.
    alone = around and table.largest <= TORCH_GRAIN
    return (
        DTYPE_CODES[table.dtype],
        table.address,
        len(table.parameters),
        objective.pull,
        objective.sign,
        objective.consolidated.data_ptr(),
        address(objective.squared_norm),
        objective.max_norm,
        1 if alone else torch.get_num_threads(),
    )


class _Row(NamedTuple):
    """A parameter's real values, in the state's precision, where its gradient has entries."""

    where: tuple[Tensor, ...]
    values: dict[Column, Tensor]


def _rows(table: Table) -> Iterator[_Row]:
    dtype = torch.promote_types(table.dtype, torch.float32)
    for i, grad in enumerate(table.grads):
        index: tuple[Tensor, ...] = ()
        grad = grad.detach()
        if grad.is_sparse:
            grad = grad.coalesce()
            index, grad = tuple(grad.indices()), grad.values()
        tensors = {name: column[i][index] for name, column in table.columns.items()}
        tensors[Column.GRAD] = grad
        yield _Row(index, {name: components(t).to(dtype) for name, t in tensors.items()})


def _penalised(row: _Row, objective: Objective) -> Tensor:
    gradient = objective.sign * row.values[Column.GRAD]
    if objective.pull:
        distance = row.values[Column.PARAMETER] - row.values[Column.ANCHOR]
        gradient += objective.pull * row.values[Column.IMPORTANCE] * distance
    if objective.squared_norm is not None:
        gradient *= (objective.max_norm / (objective.squared_norm.sqrt() + 1e-6)).clamp(max=1)
    return gradient


def _handed_over(row: _Row, grad: Tensor, objective: Objective) -> Tensor:
    unclipped = objective.squared_norm is None
    if grad.is_sparse and unclipped and not (objective.pull and objective.consolidated):
        return grad.clone()  # Coalescing would change the order in which the optimizer adds.
    values = objective.sign * _penalised(row, objective)
    values = torch.view_as_complex(values.contiguous()) if grad.is_complex() else values
    if not grad.is_sparse:
        return values.to(grad.dtype)
    return torch.sparse_coo_tensor(
        torch.stack(row.where), values.to(grad.dtype), grad.shape, check_invariants=False
    ).coalesce()
