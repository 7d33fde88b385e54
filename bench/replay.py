"""LARS eviction, with every item of the batch admitted."""

import functools
import math
from collections.abc import Iterator

import torch

import fastcl
from bench.harness import OURS, Call, Case

ADMITTED, ROW = 256, 32


def _ours(capacity: int, device: torch.device) -> Call:
    buffer = fastcl.ReplayBuffer(capacity, seed=0)
    buffer.add(torch.randn(capacity, ROW, device=device), loss=torch.rand(capacity, device=device))
    # Just after filling, capacity / t is near 1, and a few more items make 256 admissions.
    offered = round(capacity * math.expm1(ADMITTED / capacity))
    rows, losses = torch.randn(offered, ROW, device=device), torch.rand(offered, device=device)
    seen = buffer._ledger.counters[1]  # type: ignore[union-attr]

    def call() -> None:
        buffer.add(rows, loss=losses)
        seen.fill_(capacity)

    return call


def _plain(capacity: int, device: torch.device, at_once: int) -> Call:
    stored, weights = torch.randn(capacity, ROW, device=device), torch.rand(capacity, device=device)
    rows, losses = torch.randn(ADMITTED, ROW, device=device), torch.rand(ADMITTED, device=device)
    parts = list(zip(rows.split(at_once), losses.split(at_once), strict=True))

    def call() -> None:
        for new_rows, new_losses in parts:
            victims = torch.multinomial(weights, at_once)
            stored[victims], weights[victims] = new_rows, 1 / (new_losses + 1e-8)

    return call


def cases(device: torch.device) -> Iterator[Case]:
    for capacity in (5000, 1_000_000):
        contenders = {
            OURS: functools.partial(_ours, capacity, device),
            "batched, inexact": functools.partial(_plain, capacity, device, ADMITTED),
            "per-item loop": functools.partial(_plain, capacity, device, 1),
        }
        yield Case(
            f"LARS, {capacity:,} slots", contenders, ADMITTED, "items", size=(capacity, "slots")
        )
