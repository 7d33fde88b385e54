"""Scores a predictor on held-out windows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastcl import nmse
from fastcl.channel.windows import Windows

VALUES_PER_BATCH = 2**19


def last_snapshot(history: Tensor, horizon: int) -> Tensor:
    return history[:, -1:].expand(-1, horizon, *history.shape[2:])


@torch.no_grad()
def score(predict: Callable[[Tensor], Tensor], windows: Windows, snr: float) -> float:
    """Mean per-sample NMSE in dB, against the clean future."""
    step = max(VALUES_PER_BATCH // (windows.window * math.prod(windows.snapshot)), 1)
    total, counted = 0.0, 0
    for first in range(0, len(windows), step):
        history, future = windows.cut(first, min(step, len(windows) - first), snr)
        total += float(nmse(predict(history), future, "sum"))
        counted += int(future.flatten(1).any(1).sum())
    return 10 * math.log10(total / counted)
