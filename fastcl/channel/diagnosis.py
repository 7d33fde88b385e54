"""Whether a trace can be predicted at all, and if not, why."""

import torch
from torch import Tensor

from fastcl.channel.axes import AXES
from fastcl.channel.baselines import LeastSquares
from fastcl.channel.scoring import decibels
from fastcl.channel.trace import Trace

USERS, SNAPSHOTS, BLOCKS, ANTENNAS = 16, 128, 64, 16
# Least squares on clean channels does far better than this, and 0 dB is predicting zero.
PREDICTABLE_DB = -3.0
WINDOW = 16


def excerpt(trace: Trace) -> Tensor:
    """A bounded part of the trace, with masked snapshots zeroed and each block at unit power.

    Equal powers keep a few huge subcarriers, as sounders report them, from hiding the rest.
    """
    users = trace.valid.sum(1).argsort(descending=True, stable=True)[:USERS].tolist()
    first = min(
        int(trace.valid[users].any(0).int().argmax()), max(trace.valid.shape[1] - SNAPSHOTS, 0)
    )
    times = slice(first, first + SNAPSHOTS)
    # A capture may hold more subcarriers than were sent, so take the strongest stretch.
    levels = trace.h[users[0], times, :, 0, 0].cpu().abs().nan_to_num(0, 0).mean(0)
    start = int(levels.unfold(0, min(BLOCKS, len(levels)), 1).median(1).values.argmax())
    blocks = slice(start, start + BLOCKS)
    h = torch.stack([trace.h[user, times, blocks, :ANTENNAS, :ANTENNAS].cpu() for user in users])
    h = torch.where(trace.valid[users, times][..., None, None, None], h, 0).to(torch.complex128)
    power = h.abs().square().mean((1, 3, 4), keepdim=True)
    return (h / power.sqrt().clamp_min(1e-300)).to(torch.complex64)


def correlation(h: Tensor, lag: int = 1, per_step: bool = False) -> float:
    """The size of the correlation over time at a lag, averaged over users.

    ``per_step`` forgives each step its own phase and delay, as a receiver's clock gives them.
    """
    later, earlier = h[:, lag:], h[:, : h.shape[1] - lag]
    products = (later * earlier.conj()).sum((3, 4))
    norms = later.flatten(2).norm(dim=2) * earlier.flatten(2).norm(dim=2)
    if per_step:
        found = torch.fft.fft(products, 8 * h.shape[2]).abs().amax(2)
    else:
        found = products.sum((1, 2)).abs()
    return float(found.sum() / norms.sum().clamp_min(1e-30))


def clean_error(h: Tensor) -> float | None:
    """The median NMSE in dB of least squares along axis 1; None if that is too short to tell."""
    window = min(WINDOW, h.shape[1] - 1)
    if window < 4:
        return None
    cuts = h.unfold(1, window + 1, max(h.shape[1] // 8, 1)).movedim(-1, 2).flatten(0, 1)
    cuts = cuts[cuts.flatten(2).any(2).all(1)]
    if len(cuts) == 0:
        return None
    predicted = LeastSquares(
        window // 4 if cuts[0, 0].numel() < 8 else window // 2, window
    ).predict(cuts[:, :-1])
    errors = (predicted - cuts[:, -1:]).flatten(1).norm(dim=1) / cuts[:, -1].flatten(1).norm(dim=1)
    return decibels(errors.median() ** 2)


def notices(trace: Trace) -> list[str]:
    h = excerpt(trace)
    error = clean_error(h)
    if error is None or error < PREDICTABLE_DB:
        return []
    verdict = (
        f"Notice: {trace.name} can't be predicted: with no added noise, least squares reaches "
        f"{error:+.1f} dB, where predicting zero gives 0 dB."
    )
    if h[0, 0].numel() >= 16 and correlation(h, per_step=True) > max(0.6, 2 * correlation(h)):
        return [
            f"{verdict} Snapshots resemble each other, but their phase jumps at random, as it does "
            "when transmitter and receiver share no clock."
        ]
    others = {AXES[axis]: clean_error(h.transpose(1, axis)) for axis in (0, 2, 3, 4)}
    if smooth := [
        name for name, found in others.items() if found is not None and found < 2 * PREDICTABLE_DB
    ]:
        return [
            f"{verdict} The axis named time does not behave like time, while the one named "
            f"{' or '.join(smooth)} does: check --axes."
        ]
    return [
        f"{verdict} The snapshots are unrelated: they lie too far apart for the users' speed, or "
        "the axis named time is not time."
    ]
