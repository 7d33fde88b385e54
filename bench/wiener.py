"""The guided head's learned filters, forward and backward."""

import functools
from collections.abc import Iterator

import torch

import fastcl
from bench.harness import OURS, Call, Case
from fastcl.ops import backend

WINDOW, CONTEXT = 16, 32


def _setup(kernels: str | None, fused: bool, grid: tuple[int, ...], device: torch.device) -> Call:
    layer = fastcl.nn.LearnedWiener(WINDOW, 1, CONTEXT).to(device).train(fused)
    series = torch.randn(*grid, WINDOW, dtype=torch.complex64, device=device)
    shapes = (*grid, layer.bins), (grid[0], 1, 1, 1), (grid[0], CONTEXT)
    guesses = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes]

    def call() -> None:
        with backend.force(kernels):
            future = layer(series, *guesses)
            torch.autograd.grad(future, [*guesses, *layer.parameters()], series[..., :1])

    return call


def cases(device: torch.device) -> Iterator[Case]:
    ways = {OURS: (None, True), "only the solves fused": (None, False), "eager": ("torch", False)}
    for grid in ((18, 18, 16), (37, 1, 6), (4, 100, 64)):
        yield Case(
            "Wiener filters, {} samples of {} x {} modes".format(*grid),
            {name: functools.partial(_setup, *way, grid, device) for name, way in ways.items()},
            torch.Size(grid).numel(),
            "modes",
            in_default_run=grid[0] == 18,
        )
