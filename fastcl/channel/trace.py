"""A cell's channels, and which of its snapshots can be used."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass
class Trace:
    """Channels over time.

    Attributes:
        h: complex64 ``[user, time, block, tx, rx]``, in the file's own units.
        valid: ``[user, time]``, false where a snapshot may not enter a window.
        name: What reports call the cell.
        source: Where the channels come from.
        padded: Trailing snapshots that were zero for every user, and are not in ``h``.
        zero: Masked snapshots, over all users, that are all zero.
        non_finite: Those with a NaN or an infinity.
        frozen: Those equal to the one before.
    """

    h: Tensor
    valid: Tensor
    name: str
    source: str
    padded: int
    zero: int
    non_finite: int
    frozen: int

    def excluded(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("padded", "zero", "non_finite", "frozen")}

    def describe(self) -> str:
        users, times, blocks, tx, rx = self.h.shape
        return (
            f"{users} users, {times} snapshots, {blocks} blocks, {tx} x {rx} antennas; "
            f"{self.padded} padded snapshots dropped; {self.zero} zero, {self.frozen} frozen and "
            f"{self.non_finite} non-finite masked"
        )


def trace_of(h: np.ndarray, name: str, source: str) -> Trace:
    """Takes over ``h``, which must own its memory, and drops its padding in place."""
    users, times = h.shape[:2]
    zero, non_finite, frozen = np.zeros((3, users, times), bool)
    rows = h.view(np.float32).reshape(users * times, -1)
    step = max(2**20 // rows.shape[1], 1)
    for first in range(0, len(rows), step):
        part, here = rows[first : first + step], slice(first, first + step)
        zero.ravel()[here] = ~(part != 0).any(1)
        non_finite.ravel()[here] = ~np.isfinite(part).all(1)
        following = rows[first + 1 : first + step + 1]
        frozen.ravel()[first + 1 : first + step + 1] = (following == part[: len(following)]).all(1)
    if zero.all():
        raise ValueError("every snapshot is zero, or too small for complex64")
    frozen[:, 0] = False
    frozen &= ~zero & ~non_finite
    kept = int(np.flatnonzero(~zero.all(0))[-1]) + 1
    if kept < times:
        for user in range(1, users):
            rows[user * kept : (user + 1) * kept] = rows[user * times : user * times + kept]
        del rows, part, following
        h.resize((users, kept, *h.shape[2:]), refcheck=False)
    masks = [mask[:, :kept] for mask in (zero, non_finite, frozen)]
    valid = torch.from_numpy(~np.logical_or.reduce(masks))
    return Trace(
        torch.from_numpy(h), valid, name, source, times - kept, *(int(m.sum()) for m in masks)
    )
