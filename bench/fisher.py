"""The exact Fisher diagonal of ``torch.nn`` models, and EWC's memory over many tasks."""

import functools
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor, nn

import fastcl
from bench.harness import OURS, Call, Case, peak_bytes
from bench.nmse import plain
from bench.peers import FEATURES, parameter_count, plain_backbone

WINDOW = 16
Batch = tuple[Tensor, Tensor]


def _ours(model: nn.Module, batch: Batch) -> Call:
    return lambda: fastcl.fisher_diagonal(model, [batch])


def _ordinary(model: nn.Module, batch: Batch) -> Call:
    return lambda: torch.autograd.grad(plain(model(batch[0]), batch[1]), list(model.parameters()))


def _loop(model: nn.Module, batch: Batch) -> Call:
    def call() -> None:
        totals = [torch.zeros_like(p) for p in model.parameters()]
        for inputs, target in zip(batch[0].split(1), batch[1].split(1), strict=True):
            grads = _ordinary(model, (inputs, target))()
            torch._foreach_addcmul_(totals, grads, grads)

    return call


def _vmap(model: nn.Module, batch: Batch) -> Call:
    def loss(weights: dict[str, Tensor], inputs: Tensor, target: Tensor) -> Tensor:
        return plain(torch.func.functional_call(model, weights, inputs[None]), target[None])

    weights = {name: p.detach() for name, p in model.named_parameters()}
    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    return lambda: [grad.square_().mean(0) for grad in per_sample(weights, *batch).values()]


def _opacus(model: nn.Module, batch: Batch) -> Call:
    from opacus import GradSampleModule
    from opacus.validators import ModuleValidator

    wrapped = GradSampleModule(ModuleValidator.fix(model))

    def call() -> list[Tensor]:
        plain(wrapped(batch[0]), batch[1]).backward()
        fisher = [p.grad_sample.square_().mean(0) for p in wrapped.parameters()]
        wrapped.zero_grad(set_to_none=True)
        return fisher

    return call


def _setup(
    build: Callable[[nn.Module, Batch], Call],
    sizes: tuple[str, int, int, int],
    device: torch.device,
) -> Call:
    inputs = torch.randn(sizes[3], WINDOW, FEATURES, device=device)
    return build(plain_backbone(*sizes[:3]).to(device), (inputs, inputs[:, 0] + 1))


def cases(device: torch.device) -> Iterator[Case]:
    contested = [("lstm", 32, 3, 256), ("lstm", 256, 2, 128)]
    usual = [
        *contested,
        ("gru", 32, 3, 256),
        ("transformer", 28, 1, 256),
        ("transformer", 128, 1, 128),
    ]
    usual += [("lstm", 1110, 2, 32)]
    others = [("gru", 1280, 2, 32), ("transformer", 736, 1, 32), ("lstm", 128, 2, 128)]
    others += [("lstm", 32, 3, 32), ("transformer", 28, 1, 32), ("lstm", 32, 3, 2560)]
    for sizes in usual + others:
        name, width, depth, batch = sizes
        builds = {OURS: _ours, "one backward": _ordinary}
        if sizes in contested:
            builds["per-sample loop"] = _loop
            if importlib.util.find_spec("opacus"):
                builds["Opacus"] = _opacus
        if sizes == contested[0] and device.type == "cpu":  # It fails on a GRU, and on cuDNN.
            builds["vmap (a loop inside)"] = _vmap
        count = parameter_count(name, width, depth)
        yield Case(
            f"Fisher, {name} {depth} x {width} ({count:,}), batch {batch}",
            {k: functools.partial(_setup, build, sizes, device) for k, build in builds.items()},
            batch,
            "samples",
            flops=0 if name == "transformer" else 6 * count * batch * WINDOW,
            in_default_run=sizes in usual,
            size=(count, "parameters"),
        )


def many_tasks(device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    """The paper's 400 tasks at 15 M parameters, each with one step and two samples."""
    model = plain_backbone("lstm", 1110, 2).to(device)
    optimizer = fastcl.EWC(torch.optim.Adam(model.parameters()))
    count, started = sum(p.numel() for p in model.parameters()), time.perf_counter()
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    for task in range(1, 401):
        inputs = torch.randn(2, 2, FEATURES, device=device)
        optimizer.step()
        consolidate = functools.partial(optimizer.consolidate, model, [(inputs, inputs[:, 0])])
        if task not in (1, 2, 10, 100, 200, 400):
            consolidate()
            continue
        peak = peak_bytes(consolidate, device)
        entries = (entry["fastcl"] for entry in optimizer.state_dict()["state"].values())
        state = sum(v.nbytes for entry in entries for v in entry.values() if isinstance(v, Tensor))
        yield {
            "tasks": task,
            "state, bytes a parameter": state / count,
            "hand-over peak MB": peak / 1e6,
            "process MB": psutil.Process().memory_info().rss / 1e6,
            "a bank of Fishers, MB": 4 * count * task / 1e6,
            "seconds": time.perf_counter() - started,
        }
