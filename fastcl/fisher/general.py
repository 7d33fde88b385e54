"""The general path: each sample's own gradient, many at once under ``vmap`` or else one by one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from fastcl.ops.layout import components

Evaluate = Callable[[Any], Tensor]  # From a batch to its samples' losses.

GRADIENT_VALUES_AT_ONCE = 2**21
# What a model raises on a wrong guess at its batch's layout, or on an operation that vmap lacks.
# The whole batch has already run, so it is no fault of the model's.
_REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError, TypeError)


class _Cut:
    """A guess at the axis along which each of a batch's tensors holds the samples."""

    def __init__(self, batch: Any, samples: int, preferred: tuple[int, int]) -> None:
        self.leaves, self.structure = tree_flatten(list(batch))
        self.axes: dict[int, int] = {}
        inputs = len(tree_flatten(batch[0])[0])
        for i, leaf in enumerate(self.leaves):
            shape, first = leaf.shape if isinstance(leaf, Tensor) else (), preferred[i >= inputs]
            if found := [axis for axis, size in enumerate(shape) if size == samples]:
                self.axes[i] = first if first in found else found[0]

    def stacked(self, first: int, count: int) -> dict[int, Tensor]:
        """``count`` batches of one sample each."""
        return {
            i: self.leaves[i].narrow(axis, first, count).movedim(axis, 0).unsqueeze(axis + 1)
            for i, axis in self.axes.items()
        }

    def batch_of(self, tensors: dict[int, Tensor]) -> Any:
        return tree_unflatten(
            [tensors.get(*pair) for pair in enumerate(self.leaves)], self.structure
        )


def add_batch(
    model: nn.Module,
    evaluate: Evaluate,
    batch: Any,
    losses: Tensor,
    totals: dict[Tensor, Tensor],
    hidden_uses: bool,
) -> None:
    """``hidden_uses`` says that the graph does not show every use of a parameter."""
    parameters, samples = list(totals), len(losses)
    cuts = [_Cut(batch, samples, axes) for axes in ((0, 0), (1, 0), (1, 1))]
    at_once = GRADIENT_VALUES_AT_ONCE // max(sum(map(Tensor.numel, parameters)), 1)
    done, whole = 0, None
    for cut in () if hidden_uses else cuts:
        while (count := min(at_once, samples - done)) > 1:
            expected = losses[done : done + count]
            grads = _vectorised(model, evaluate, cut, done, expected, parameters)
            if grads is None:
                break
            _add_squares(totals, grads, stacked=True)
            done += count
    for sample in range(done, samples):
        loss = None
        while cuts and (loss := _alone(evaluate, cuts[0], sample, losses[sample, None])) is None:
            cuts.pop(0)
        if loss is None:  # The batch cannot be cut, so each pass goes through all of it.
            whole = evaluate(batch) if whole is None else whole
            loss = whole[sample]
        if hidden_uses:
            grads = _accumulated_gradients(loss, parameters)
        else:
            grads = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
        _add_squares(totals, grads, stacked=False)


def _add_squares(totals: dict[Tensor, Tensor], grads: tuple[Any, ...], stacked: bool) -> None:
    for total, grad in zip(totals.values(), grads, strict=True):
        if grad is not None:
            grad, total = components(grad.to_dense().to(total.dtype)), components(total)
            total.add_(grad.square().sum(0)) if stacked else total.addcmul_(grad, grad)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Whether samples on their own have the losses that they have in the batch."""
    slack = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    return (
        found.requires_grad
        and found.shape == expected.shape
        and found.allclose(expected, slack, 1e-7, equal_nan=True)
    )


def _alone(evaluate: Evaluate, cut: _Cut, sample: int, expected: Tensor) -> Tensor | None:
    try:
        loss = evaluate(cut.batch_of({i: t[0] for i, t in cut.stacked(sample, 1).items()}))
    except _REFUSALS:
        return None
    return loss[0] if _agree(loss, expected) else None


def _vectorised(
    model: nn.Module,
    evaluate: Evaluate,
    cut: _Cut,
    first: int,
    expected: Tensor,
    parameters: list[Tensor],
) -> tuple[Tensor | None, ...] | None:
    """Gives each sample its own view of the weights, whose gradient is then that sample's."""

    def loss(weights: list[Tensor], tensors: dict[int, Tensor]) -> Tensor:
        with _replaced(model, dict(zip(parameters, weights, strict=True))):
            return evaluate(cut.batch_of(tensors))

    count = len(expected)
    views = [p.detach().expand(count, *p.shape).requires_grad_() for p in parameters]
    # A checkpoint would run the model again after its own weights are back.
    no_checkpoints = torch.autograd.graph.disable_saved_tensors_hooks("not under vmap")
    try:
        with warnings.catch_warnings(action="ignore"), no_checkpoints:
            losses = torch.vmap(loss)(views, cut.stacked(first, count))
            if not _agree(losses, expected[:, None]):
                return None
            grads = torch.autograd.grad(losses.sum(), views + parameters, allow_unused=True)
    except _REFUSALS:
        return None
    # Code that holds a weight by its own reference has bypassed the views.
    return None if any(grad is not None for grad in grads[len(views) :]) else grads[: len(views)]


@contextmanager
def _replaced(model: nn.Module, weights: dict[Tensor, Tensor]) -> Iterator[None]:
    """Afterwards, no module holds a tensor that is only valid inside ``vmap``."""
    modules = list(model.modules())
    stores: list[Any] = [s for m in modules for s in (vars(m), m._parameters, m._buffers)]
    kept = [dict(store.items()) for store in stores]
    try:
        for module in modules:
            for name, parameter in module._parameters.items():
                if parameter in weights:
                    module._parameters[name] = weights[parameter]  # type: ignore[assignment]
        yield
    finally:
        for store, contents in zip(stores, kept, strict=True):
            for name in set(store.keys()) - set(contents):
                del store[name]
            for name, value in contents.items():
                store[name] = value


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
