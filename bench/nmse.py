"""NMSE, forward and backward."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import fastcl
from bench.harness import OURS, Call, Case


def plain(prediction: Tensor, target: Tensor) -> Tensor:
    return ((prediction - target).square().sum(1) / target.square().sum(1)).mean()


def compiled() -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(plain, dynamic=False)


def _setup(
    loss: Callable[[], Callable[..., Tensor]], shape: tuple[int, int], device: torch.device
) -> Call:
    prediction = torch.randn(shape, device=device, requires_grad=True)
    target, function = torch.randn(shape, device=device), loss()

    def call() -> None:
        prediction.grad = None
        function(prediction, target).backward()

    return call


def cases(device: torch.device) -> Iterator[Case]:
    losses = {OURS: lambda: fastcl.nmse, "eager": lambda: plain, "torch.compile": compiled}
    usual = [(256, 32), (2048, 576), (2048, 9600)]
    for shape in [
        *usual,
        (32768, 32),
        (1000, 1001),
        (12000, 100),
        (300_000, 7),
        (3, 1_000_003),
        (20480, 9600),
    ]:
        size = shape[0] * shape[1]
        yield Case(
            f"NMSE {shape[0]} x {shape[1]}",
            {name: functools.partial(_setup, loss, shape, device) for name, loss in losses.items()},
            size,
            "elements",
            traffic=size * (12 if device.type == "cpu" else 20),
            in_default_run=shape in usual,
        )
