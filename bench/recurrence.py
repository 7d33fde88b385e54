"""LSTM and GRU layers, forward and backward."""

import functools
from collections.abc import Iterator

import torch

import fastcl
from bench.harness import OURS, Call, Case

STEPS, INPUTS = 16, 32


def _setup(
    kind: type[torch.nn.Module], width: int, depth: int, batch: int, device: torch.device
) -> Call:
    layers = kind(INPUTS, width, depth, batch_first=True).to(device)
    inputs = torch.randn(batch, STEPS, INPUTS, device=device)
    upstream = torch.randn(batch, STEPS, width, device=device)
    return lambda: torch.autograd.grad(layers(inputs)[0], list(layers.parameters()), upstream)


def flops(name: str, width: int, depth: int, batch: int) -> int:
    weights = (4 if name == "LSTM" else 3) * width * (INPUTS + width * (2 * depth - 1))
    return 6 * weights * batch * STEPS


def cases(device: torch.device) -> Iterator[Case]:
    usual = [(32, 3, 256), (64, 2, 256), (256, 2, 256)]
    others = [(32, 3, 1), (32, 3, 32), (32, 3, 2048), (100, 2, 37), (128, 2, 256), (256, 2, 4)]
    others += [(512, 2, 16), (1110, 2, 4), (1110, 2, 32), (1110, 2, 256)]
    for name in ("LSTM", "GRU"):
        for sizes in usual + others:
            width, depth, batch = sizes
            kinds = {OURS: getattr(fastcl.nn, name), "torch.nn": getattr(torch.nn, name)}
            yield Case(
                f"{name} layers {depth} x {width}, batch {batch}",
                {k: functools.partial(_setup, kind, *sizes, device) for k, kind in kinds.items()},
                batch,
                "samples",
                flops=flops(name, *sizes),
                in_default_run=sizes in usual,
                size=(flops(name, *sizes), "flops"),
            )
