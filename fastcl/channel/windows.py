"""Which windows of a trace are for training, validation and testing."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastcl import WindowSampler, checks
from fastcl.channel.trace import Trace

Snr = float | tuple[float, float] | None

PARTS = ("train", "validation", "test")
TRAINING_SNR = (0.0, 30.0)
MIN_USERS_TO_SPLIT = 8


class Region(NamedTuple):
    users: slice
    times: slice


def split(trace: Trace, window: int, horizon: int) -> dict[str, Region]:
    """The last quarter of the users is for testing, and the eighth before it for validation.

    With fewer than 8 users the same holds for time, with a whole window between the parts.
    """
    users, times = trace.valid.shape
    if users >= MIN_USERS_TO_SPLIT:
        test = users - users // 4
        edges = [0, test - users // 8, test, users]
        return {p: Region(slice(*edges[i : i + 2]), slice(0, times)) for i, p in enumerate(PARTS)}
    span = window + horizon
    test = times - max(times // 4, span)
    validation = test - window - max(times // 8, span)
    if validation - window < span:
        raise ValueError(
            f"{trace.name} has {users} users and {times} snapshots, too few to keep test data "
            f"apart: it needs {MIN_USERS_TO_SPLIT} users, or {3 * span + 2 * window} snapshots for "
            f"a window of {window}"
        )
    ranges = [(0, validation - window), (validation, test - window), (test, times)]
    return {p: Region(slice(0, users), slice(*r)) for p, r in zip(PARTS, ranges, strict=True)}


def usable_starts(valid: Tensor, span: int) -> Tensor:
    """``[user, time]``: whether the ``span`` snapshots from there on are all valid."""
    bad = torch.nn.functional.pad(~valid, (0, span), value=True).cumsum(1, dtype=torch.int32)
    bad = torch.nn.functional.pad(bad, (1, 0))
    return bad[:, span:-1] == bad[:, : -span - 1]


class Windows:
    """The windows of one part of a trace, cut on demand on the device that holds ``trace.h``.

    A batch is a noisy history ``[batch, window, block, tx, rx, 2]`` and its clean future
    ``[batch, horizon, block, tx, rx, 2]``: float32, real part first, and both divided by the noisy
    history's RMS. No masked snapshot enters either.

    Args:
        part: ``"train"``, ``"validation"``, ``"test"`` or ``"all"``.
        all_blocks: Whether a sample holds every block, or one.
        limit: Keeps at most this many start times, evenly spread.
        stride: Takes every ``stride``-th snapshot, as if the users moved that much faster.
    """

    def __init__(
        self,
        trace: Trace,
        part: str,
        window: int = 16,
        horizon: int = 1,
        all_blocks: bool = False,
        seed: int = 0,
        limit: int | None = None,
        stride: int = 1,
    ) -> None:
        checks.choice("part", part, (*PARTS, "all"))
        self.window = checks.integer("window", window)
        self.horizon = checks.integer("horizon", horizon)
        valid = trace.valid
        if part != "all":
            region = split(trace, window, horizon)[part]
            valid = torch.zeros_like(valid)
            valid[region] = trace.valid[region]
        span = (window + horizon) * checks.integer("stride", stride)
        starts = usable_starts(valid, min(span, valid.shape[1] + 1)).flatten().nonzero()[:, 0]
        starts = starts[starts % stride == 0] // stride
        if len(starts) == 0:
            raise ValueError(
                f"{trace.name} has no run of {span} usable snapshots in its {part} "
                f"part ({trace.describe()})"
            )
        if limit is not None and len(starts) > checks.integer("limit", limit):
            starts = starts[torch.arange(limit) * len(starts) // limit]
        blocks, tx, rx = trace.h.shape[2:]
        self.snapshot = (blocks if all_blocks else 1, tx, rx, 2)
        # With a stride, the snapshots in between become further channels.
        steps, channels = valid.numel() // stride, stride * (1 if all_blocks else blocks)
        series = trace.h.flatten(0, 1)[: steps * stride].reshape(steps, channels, -1)
        self.sampler = WindowSampler(series, starts, window, horizon, seed)

    def __len__(self) -> int:
        return len(self.sampler)

    def draw(self, count: int, snr: Snr = TRAINING_SNR) -> tuple[Tensor, Tensor]:
        """Random windows, each at an SNR drawn from the range (in dB)."""
        return self._shaped(*self.sampler.draw(count, snr))

    def cut(self, first: int, count: int, snr: Snr) -> tuple[Tensor, Tensor]:
        """Consecutive windows, with the same noise on every call."""
        return self._shaped(*self.sampler.cut(first, count, snr))

    def _shaped(self, history: Tensor, future: Tensor) -> tuple[Tensor, Tensor]:
        return (
            history.view(-1, self.window, *self.snapshot),
            future.view(-1, self.horizon, *self.snapshot),
        )
