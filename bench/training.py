"""The whole step of ``fastcl run``: draw, noise, forward, NMSE, backward, clip, update, buffer."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bench.harness import OURS, Call, Case
from bench.peers import FEATURES, parameter_count, plain_backbone
from bench.step import FUSED_ADAM, ForeachSI
from fastcl import channel
from fastcl.channel.job import Job

SLOTS = 5000


@functools.cache
def cell(users: int = 64) -> channel.Trace:
    return channel.load(
        torch.randn(users, 168, 18, 8, 2, dtype=torch.cfloat), "user,time,block,tx,rx"
    )


def started_job(options: channel.Options, device: torch.device) -> Job:
    """In its second cell, so that penalties and buffers are at work."""
    job = Job([cell()], options, device)
    job.learner.start_cell(job.training_windows(0))
    job.learner.step(0)
    if options.method == "si":
        job.learner.end_cell()
    job.learner.start_cell(job.training_windows(0))
    return job


def _ours(options: channel.Options, device: torch.device) -> Call:
    learner = started_job(options, device).learner
    for _ in range(4 if device.type == "cuda" else 0):
        learner.step(0)
    if options.method == "lars":  # As if far into the run, with the buffer full.
        buffer = learner.method.buffer  # type: ignore[attr-defined]
        for _ in range(20):
            buffer.add(
                *learner.cells[0].draw(SLOTS // 2), loss=torch.rand(SLOTS // 2, device=device)
            )
    return functools.partial(learner.step, 0)


class PlainStep:
    """The same job in plain PyTorch, with one batched and inexact draw of LARS's victims."""

    def __init__(self, options: channel.Options, device: torch.device, compiled: bool) -> None:
        self.options, self.device = options, device
        self.series = torch.view_as_real(cell().h).reshape(-1, FEATURES).to(device)
        self.steps = 18 * torch.arange(options.window + 1, device=device)
        self.model = plain_backbone(options.model, options.width, options.depth).to(device)
        self.adam = FUSED_ADAM(self.model.parameters(), options.lr)
        self.si = ForeachSI(self.adam, clip=1.0)
        self.stored = torch.randn(SLOTS, options.window + 1, FEATURES, device=device)
        self.losses, self.seen = torch.rand(SLOTS, device=device), 10 * SLOTS
        self.parts: list[Any] = [self.windows, self.model, self.errors]
        if compiled:
            torch.compiler.reset()
            # Dynamo does not trace recurrent layers.
            self.parts = [
                part
                if part is self.model and options.model != "transformer"
                else torch.compile(part, dynamic=False)
                for part in self.parts
            ]

    def windows(self, starts: Tensor, snr: Tensor, noise: Tensor) -> Tensor:
        cut = self.series.index_select(0, (starts + self.steps).flatten()).view(
            len(starts), -1, FEATURES
        )
        history = cut[:, :-1]
        history.addcmul_(
            noise, (history.square().mean((1, 2), keepdim=True) * 10 ** (-3 * snr)).sqrt()
        )
        return cut.mul_((2 * history.square().mean((1, 2), keepdim=True)).rsqrt())

    def errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (prediction - target).square().sum(1) / target.square().sum(1)

    def __call__(self) -> None:
        count, device, (windows, model, errors) = self.options.batch, self.device, self.parts
        starts = torch.randint(len(self.series) - 18 * len(self.steps), (count, 1), device=device)
        noise = torch.randn(count, self.options.window, FEATURES, device=device)
        current = batch = windows(starts, torch.rand(count, 1, 1, device=device), noise)
        self.adam.zero_grad()
        if self.options.method == "si":
            errors(model(batch[:, :-1]), batch[:, -1]).mean().backward()
            self.si.step()
            return
        slots = torch.randint(SLOTS, (count // 2,), device=device)
        batch = torch.cat([current, self.stored.index_select(0, slots)])
        losses = errors(model(batch[:, :-1]), batch[:, -1])
        (0.5 * losses[:count].mean() + 0.5 * losses[count:].mean()).backward()
        torch.nn.utils.clip_grad_norm_(self.si.parameters, 1.0, foreach=True)
        self.adam.step()
        losses = losses.detach()
        self.losses[slots] = losses[count:]
        self.seen += count
        admitted = (torch.rand(count) * self.seen < SLOTS).nonzero()[:, 0].to(device)
        if len(admitted):
            victims = torch.multinomial(1 / (self.losses + 1e-8), len(admitted))
            self.stored[victims], self.losses[victims] = current[admitted], losses[admitted]


def cases(device: torch.device) -> Iterator[Case]:
    def case(
        model: str, width: int, depth: int, batch: int, method: str, default: bool, window: int = 16
    ) -> Case:
        sizes = {"width": width, "depth": depth, "batch": batch, "window": window}
        options = channel.Options(model, "direct", method, lr=1e-4, **sizes)  # type: ignore[arg-type]
        contenders: dict[str, Any] = {
            OURS: functools.partial(_ours, options, device),
            "eager": functools.partial(PlainStep, options, device, False),
        }
        if not default or (model, batch, method) == ("lstm", 256, "si"):
            contenders["torch.compile"] = functools.partial(PlainStep, options, device, True)
        name = f"Step, {model} {depth} x {width}, batch {batch}, window {window}, {method}"
        size = parameter_count(model, width, depth) * batch, "parameters × batch"
        return Case(name, contenders, batch, "samples", in_default_run=default, size=size)

    tuned = [
        ("lstm", 32, 3),
        ("gru", 32, 3),
        ("lstm", 64, 2),
        ("gru", 64, 2),
        ("transformer", 128, 1),
    ]
    for sizes in tuned:
        for batch in (32, 256, 2048):
            for method in ("si", "lars"):
                yield case(*sizes, batch, method, default=batch == 256 and method == "si")
    for sizes in [("lstm", 1110, 2), ("gru", 1280, 2), ("transformer", 736, 1)]:
        for batch, method in [(32, "si"), (32, "lars"), (256, "si")]:
            yield case(*sizes, batch, method, default=False)
    for model in ("lstm", "gru", "transformer"):
        yield case(model, 48, 2, 37, "si", default=False, window=5)
        yield case(model, 100, 1, 37, "lars", default=False, window=5)


def profile(device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    """The share of a step's time, in percent, that each part takes when they run one by one."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    jobs = [
        ("lstm", "direct", "si"),
        ("lstm", "direct", "lars"),
        ("transformer", "direct", "si"),
        ("lstm", "guided", "reservoir"),
    ]
    for model, head, method in jobs:
        sizes: dict[str, Any] = {"preset": "paper", "batch": 256} if head == "direct" else {}
        learner = started_job(channel.Options(model, head, method, **sizes), device).learner
        marks: list[float] = []

        def mark(*_: Any) -> None:
            wait()
            marks.append(time.perf_counter())  # noqa: B023

        learner.model.register_forward_pre_hook(mark)
        learner.model.register_forward_hook(mark)
        for _ in range(21):
            mark()
            learner.optimizer.zero_grad()
            batch = learner.cells[-1].draw(learner.options.batch)
            mark()
            loss = learner.method.loss(learner.model, *batch)
            mark()
            loss.backward()
            mark()
            learner.optimizer.step()
            mark()
        parts = torch.tensor(marks, dtype=torch.float64).view(21, -1).diff().median(0).values
        names = ("windows", "replay draw", "forward", "NMSE, buffer", "backward", "clip, update")
        shares = {
            f"{name} %": float(100 * part / parts.sum())
            for name, part in zip(names, parts, strict=True)
        }
        yield {"job": f"{head} {model}, {method}", "ms": 1e3 * float(parts.sum()), **shares}
