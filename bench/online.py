"""``OnlinePredictor`` across hand-overs that nobody announces, and over a long stream."""

import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from torch import Tensor

import fastcl
from fastcl import channel
from fastcl.channel.scoring import decibels

ROUTE, STAY, PERIOD, SNR = ("compact", "dense", "standard", "compact"), 300, 50, 20
VARIANTS: dict[str, dict[str, Any]] = {
    "online": {},
    "no fallback": {"fallback": False},
    "naive online": {"fallback": False, "buffer": 0},
    "frozen": {"fallback": False, "lr": 0},
}


@functools.cache
def _trained(device: torch.device) -> channel.Predictor:
    """The direct head, which has much to learn in a new cell, after the first cell alone."""
    with tempfile.TemporaryDirectory() as directory:
        cell = channel.simulate(ROUTE[0], quiet=True)
        channel.run(cell, out=directory, head="direct", device=device, report=False, quiet=True)
        return channel.Predictor.load(directory, str(device))


def _noisy(h: Tensor) -> Tensor:
    level = h.abs().square().mean((1, 2, 3, 4), keepdim=True).sqrt()
    return h + torch.randn_like(h) * level * 10 ** (-SNR / 20)


def hand_overs(device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    """NMSE in dB over each period, against the clean channel, for 16 new users at 20 dB SNR."""
    if not full:  # It needs Sionna.
        return
    torch.manual_seed(0)
    predictors = {k: channel.OnlinePredictor(_trained(device), **v) for k, v in VARIANTS.items()}
    for visit, name in enumerate(ROUTE):
        h = channel.simulate(name, users=16, snapshots=STAY + 1, seed=visit + 1, quiet=True).h
        seen = _noisy(h)
        for first in range(0, STAY, PERIOD):
            row: dict[str, Any] = {"cell": name, "snapshot": visit * STAY + first + PERIOD}
            for label, online in predictors.items():
                times = range(first, first + PERIOD)
                errors = [fastcl.nmse(online.step(seen[:, t])[:, 0], h[:, t + 1]) for t in times]
                # The old cell's gain swamps the first window in a new one, whoever predicts.
                row[label] = decibels(torch.stack(errors[online.window * (first == 0) :]).mean())
            yield row


def memory(device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    """A million snapshots: 4,000 steps of 250 users with one block."""
    if not full:
        return
    online = channel.OnlinePredictor(_trained(device))
    seen = _noisy(channel.simulate("standard", users=250, snapshots=100, blocks=1, quiet=True).h)
    for step in range(4000):
        online.step(seen[:, step % 100], handover=step % 100 == 0)
        if step + 1 in (100, 1000, 2000, 4000):
            yield {
                "snapshots": 250 * (step + 1),
                "process MB": psutil.Process().memory_info().rss / 1e6,
            }
