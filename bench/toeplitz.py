"""The guided head's Toeplitz solves, forward and backward."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import fastcl
from bench.harness import OURS, Call, Case
from fastcl.ops.toeplitz import reference

SIZE = 16


def _setup(solve: Callable[[Tensor, Tensor], Tensor], count: int, device: torch.device) -> Call:
    column = (0.9 ** torch.arange(SIZE, device=device) + 0j).repeat(count, 1).requires_grad_()
    b = torch.randn(count, 2, SIZE, dtype=torch.complex64, device=device)
    return lambda: torch.autograd.grad(solve(column, b), column, b)


def cases(device: torch.device) -> Iterator[Case]:
    solvers = {OURS: fastcl.toeplitz_solve, "torch.linalg.solve": reference}
    for count in (16, 5184):
        builds = {
            k: functools.partial(_setup, solve, count, device) for k, solve in solvers.items()
        }
        yield Case(f"Toeplitz, {count:,} systems", builds, count, "systems")
