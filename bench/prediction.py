"""The latency of ``Predictor.predict`` on one core."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bench.harness import with_threads
from bench.peers import plain_backbone
from fastcl.channel import Predictor
from fastcl.channel.backbones import BACKBONES
from fastcl.channel.heads import Architecture
from fastcl.ops import backend

SLOT_MS = 0.5  # A 5G slot at 30 kHz subcarrier spacing.


@torch.no_grad()
def _plain(model: nn.Module, history: Tensor) -> Tensor:
    values = torch.view_as_real(history).flatten(2)
    scale = (2 * values.square().mean((1, 2), keepdim=True)).sqrt()
    future = model(values / scale) * scale[:, 0]
    return torch.view_as_complex(future.view(-1, 1, *history.shape[2:], 2))


def _without_kernels(predictor: Predictor, history: Tensor) -> Tensor:
    with backend.force("torch"):
        return predictor.predict(history)


def latencies(device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    models = [
        ("direct", "lstm", 64, 2),
        ("direct", "gru", 64, 2),
        ("direct", "transformer", 64, 1),
        ("guided", "lstm", 64, 2),
    ]
    for head, model, width, depth in models:
        architecture = Architecture(model, head, width, depth, 16, 1, 1, 8, 2)
        predictor = Predictor(architecture, architecture.build(BACKBONES[model]).to(device).eval())
        peer: Any = functools.partial(_without_kernels, predictor)
        if head == "direct":
            peer = functools.partial(_plain, plain_backbone(model, width, depth).to(device).eval())
        for users in (1, 256):
            history = torch.randn(users, 16, 1, 8, 2, dtype=torch.complex64, device=device)
            times: list[float] = []
            deadline = time.perf_counter() + 2
            with with_threads(1):
                while len(times) < 6000 and (len(times) < 60 or time.perf_counter() < deadline):
                    for call in (predictor.predict, peer):
                        started = time.perf_counter()
                        call(history).cpu()
                        times.append(1e3 * (time.perf_counter() - started))
            pairs = torch.tensor(times[20:]).view(-1, 2)
            (median, plain_median), (tail, plain_tail) = pairs.quantile(
                torch.tensor([0.5, 0.99]), 0
            ).tolist()
            yield {
                "model": f"{head} {model} {depth} x {width}",
                "users": users,
                "median ms": median,
                "99% ms": tail,
                "eager median": plain_median,
                "eager 99%": plain_tail,
                "99% / eager's": tail / plain_tail,
                "99% / 5G slot": tail / SLOT_MS,
            }
