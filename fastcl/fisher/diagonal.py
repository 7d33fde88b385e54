"""The public function: checks, the loop over batches, and the choice of path."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastcl.fisher import fast, general, parallel
from fastcl.fisher.graph import Graph
from fastcl.fisher.setting import measuring
from fastcl.ops.layout import distribute_like, on_huge_pages
from fastcl.ops.nmse import nmse
from fastcl.ops.table import state_dtype

Batches = Iterable[Any]
LossFunction = Callable[[Any, Any], Tensor]


def fisher_diagonal(
    model: nn.Module, batches: Batches, loss_fn: LossFunction | None = None
) -> dict[str, Tensor]:
    """The exact empirical Fisher, ``F = (1/N)·Σₙ (∂lossₙ/∂θ)²``, of each trainable parameter.

    The model runs in eval mode; its mode, buffers and ``.grad`` are left as they were. Weights of
    the usual layers cost about one backward pass a batch, and any others a gradient per sample.
    Under DDP or FSDP2 every rank must call this, and gets the Fisher of all ranks' samples.

    Args:
        batches: Yields ``(inputs, target)``. A tuple or list of inputs is unpacked.
        loss_fn: From ``(prediction, target)`` to one loss per sample. The default is per-sample
            NMSE, with which ``N`` leaves out all-zero targets.

    Returns:
        By parameter name, in float32 or the parameter's precision if that is wider. For a complex
        parameter, the real and imaginary parts are the Fishers of its two components.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if loss_fn is not None and not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, got {loss_fn!r}")
    parallel.reshard(model)
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with measuring(model), parallel.on_this_rank(model) as (plain, groups):
        totals: dict[Tensor, Tensor] = {
            p: on_huge_pages(p.new_empty(p.shape, dtype=state_dtype(p))).zero_()
            for p in (map(model.get_parameter, named) if groups else named.values())
        }
        evaluate = functools.partial(_losses, plain, loss_fn)
        count = torch.zeros((), dtype=torch.int64, device=next(iter(totals), torch.ones(())).device)
        for batch in batches:
            samples = _add_batch(plain, evaluate, batch, totals)
            count += samples if loss_fn else _count_targets(batch[1]).to(count.device)
    parallel.sum_over_ranks([count, *totals.values()], groups)
    if (divisor := int(count)) == 0:
        raise ValueError("batches must yield at least one sample (with a target that is not zero)")
    return {
        name: distribute_like(total.div_(divisor), parameter)
        for (name, parameter), total in zip(named.items(), totals.values(), strict=True)
    }


def _losses(model: nn.Module, loss_fn: LossFunction | None, batch: Any) -> Tensor:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        found = f"{len(batch)} items" if isinstance(batch, tuple | list) else type(batch).__name__
        raise TypeError(f"batches must yield (inputs, target) pairs, got {found}")
    inputs, target = batch
    several = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
    prediction = model(*inputs) if several else model(inputs)
    losses = nmse(prediction, target, "none") if loss_fn is None else loss_fn(prediction, target)
    if isinstance(losses, Tensor) and losses.ndim > 1 and losses.numel() == len(losses):
        losses = losses.flatten()
    if not isinstance(losses, Tensor) or losses.ndim != 1 or not losses.is_floating_point():
        found = (
            f"{list(losses.shape)} {losses.dtype}" if isinstance(losses, Tensor) else repr(losses)
        )
        raise ValueError(
            f"loss_fn must return one real loss per sample, of shape [batch], got {found}; "
            "pass reduction='none', and sum or average each sample's own terms"
        )
    return losses


def _count_targets(target: Tensor) -> Tensor:
    return target.unsqueeze(-1).flatten(1).ne(0).any(1).sum()


def _add_batch(
    model: nn.Module, evaluate: general.Evaluate, batch: Any, totals: dict[Tensor, Tensor]
) -> int:
    losses = evaluate(batch)
    if len(losses) == 0 or not totals:
        return len(losses)
    if losses.grad_fn is None:
        raise ValueError("the loss must depend on the model's parameters, but it has no gradient")
    graph = Graph(losses)
    hidden_uses = any(type(node).__name__ == "CheckpointFunctionBackward" for node in graph.order)
    rest = list(totals) if hidden_uses else fast.add_batch(graph, losses, totals)
    losses = losses.detach()
    del graph
    if rest:
        general.add_batch(model, evaluate, batch, losses, {p: totals[p] for p in rest}, hidden_uses)
    return len(losses)
