"""Scores a predictor on held-out windows."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastcl import nmse
from fastcl.channel.forecaster import VALUES_PER_PASS
from fastcl.channel.windows import Windows

Predict = Callable[[Tensor], Tensor]


def score(predict: Predict, windows: Windows, snr: float, batch: int | None = None) -> float:
    """Mean per-sample NMSE in dB, against the clean future.

    ``predict`` is any of fastcl's predictors, or a function from a batch's history to its future.
    """
    errors = [nmse(*pair, "none") for pair in _predictions(predict, windows, snr, batch)]
    return decibels(torch.cat(errors).mean())


def metrics(
    predict: Predict, windows: Windows, snr: float, batch: int | None = None
) -> dict[str, float]:
    """NMSE and its 95th percentile in dB, SGCS, and spectral efficiency in bit/s/Hz.

    The last two are for one stream sent along each predicted matrix's strongest direction.
    """
    found = [
        (nmse(*pair, "none"), *_precoding(*pair, snr))
        for pair in _predictions(predict, windows, snr, batch)
    ]
    errors, similarities, rates = map(torch.cat, zip(*found, strict=True))
    return {
        "nmse_db": decibels(errors.mean()),
        "p95_db": decibels(errors.sort().values[math.ceil(0.95 * len(errors)) - 1]),
        "sgcs": float(similarities.mean()),
        "spectral_efficiency": float(rates.mean()),
    }


def decibels(ratio: Tensor | float) -> float:
    return 10 * math.log10(max(float(ratio), 1e-30))


@torch.no_grad()
def _predictions(
    predict: Predict, windows: Windows, snr: float, batch: int | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Predicted and true futures, of the samples that have an NMSE."""
    step = max(VALUES_PER_PASS // (windows.window * math.prod(windows.snapshot)), 1)
    step, counted = min(step, batch or step), 0
    for first in range(0, len(windows), step):
        history, future = windows.cut(first, min(step, len(windows) - first), snr)
        if not (live := future.flatten(1).any(1)).all():
            history, future = history[live], future[live]
        counted += len(future)
        if len(future):
            yield predict(history), future
    if counted == 0:
        raise ValueError("every window to be scored has an all-zero history or future")


def _precoding(predicted: Tensor, true: Tensor, snr: float) -> tuple[Tensor, Tensor]:
    guess, truth = (torch.view_as_complex(t.contiguous()).flatten(0, 2) for t in (predicted, true))
    live = truth.flatten(1).any(1)
    beam = _strongest_direction(guess.nan_to_num())[live]
    similarity = (beam.mH @ _strongest_direction(truth[live])).abs().square().flatten()
    # The SNR is that of one antenna pair, at the sample's mean power.
    power = 2 * true.square().mean((1, 2, 3, 4, 5)).repeat_interleave(len(truth) // len(true))
    gain = (beam.mH @ truth[live]).abs().square().sum((1, 2)) / power[live]
    return similarity, torch.log2(1 + 10 ** (snr / 10) * gain)


def _strongest_direction(matrices: Tensor) -> Tensor:
    """Unit ``[count, tx, 1]``."""
    direction = matrices @ torch.linalg.eigh(matrices.mH @ matrices)[1][..., -1:]
    return direction / torch.linalg.vector_norm(direction, dim=1, keepdim=True).clamp_min(1e-30)
