"""The general path: a backward pass for each sample."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastcl.ops.layout import components

Evaluate = Callable[[Any], Tensor]  # From a batch to its samples' losses.


def add_batch(
    evaluate: Evaluate, batch: Any, losses: Tensor, totals: dict[Tensor, Tensor], hidden_uses: bool
) -> None:
    """``hidden_uses`` says that the graph does not show every use of a parameter."""
    parameters = list(totals)
    for loss in _single_losses(evaluate, batch, losses):
        if hidden_uses:
            grads = _accumulated_gradients(loss, parameters)
        else:
            grads = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
        for total, grad in zip(totals.values(), grads, strict=True):
            if grad is not None:
                grad = components(grad.to_dense().to(total.dtype))
                components(total).addcmul_(grad, grad)


def _single_losses(evaluate: Evaluate, batch: Any, losses: Tensor) -> Iterator[Tensor]:
    """Each sample's loss, from that sample alone where that gives the batch's value."""
    layouts = [(0, 0), (1, 0), (1, 1)]  # The axis to try first, in the inputs and in the target.
    whole = None
    for sample in range(len(losses)):
        loss = None
        while layouts and (loss := _alone(evaluate, batch, losses, sample, layouts[0])) is None:
            layouts.pop(0)
        if loss is None:  # The batch cannot be cut, so each pass goes through all of it.
            whole = evaluate(batch) if whole is None else whole
            loss = whole[sample]
        yield loss


def _alone(
    evaluate: Evaluate, batch: Any, losses: Tensor, sample: int, axes: tuple[int, int]
) -> Tensor | None:
    def cut(tensor: Tensor, preferred: int) -> Tensor:
        found = [axis for axis, size in enumerate(tensor.shape) if size == len(losses)]
        if not found:
            return tensor
        return tensor.narrow(preferred if preferred in found else found[0], sample, 1)

    parts = [
        tree_map_only(Tensor, lambda tensor, axis=axis: cut(tensor, axis), part)  # type: ignore[misc]
        for part, axis in zip(batch, axes, strict=True)
    ]
    try:
        loss = evaluate(parts)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return None  # It was a guess at the layout. The whole batch has already run.
    slack = max(1e-4, 4 * torch.finfo(losses.dtype).eps)
    agrees = len(loss) == 1 and loss.isclose(losses[sample], slack, 1e-7, equal_nan=True).item()
    return loss[0] if agrees and loss.requires_grad else None


def _accumulated_gradients(loss: Tensor, parameters: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Reentrant checkpointing gives its gradients only through ``.grad``."""
    kept = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        loss.backward(retain_graph=True)
        return tuple(parameter.grad for parameter in parameters)
    finally:
        for parameter, grad in zip(parameters, kept, strict=True):
            parameter.grad = grad
