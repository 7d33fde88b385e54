"""``inspect``: what a file holds, and whether it can be predicted."""

import functools
import itertools
import os
from pathlib import Path
from typing import Any

import torch

from fastcl.channel import diagnosis, storage
from fastcl.channel.axes import AXES
from fastcl.channel.baselines import LastSnapshot, LeastSquares, ModeWiseWiener
from fastcl.channel.display import Display
from fastcl.channel.evaluation import SNRS, held_out
from fastcl.channel.files import Source, listing, load
from fastcl.channel.readers import open_file
from fastcl.channel.scoring import score
from fastcl.channel.trace import Trace
from fastcl.channel.training import Directory
from fastcl.channel.windows import usable_starts
from fastcl.channel.writers import checked_target

LAGS, WINDOWS = 24, 64
# A block this far above nine in ten of the others is a sounder's artefact, and no fading.
OUTLIER_DB = 8


def inspect(
    file: Source,
    *,
    axes: str | None = None,
    variable: str | None = None,
    plot: Directory | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Describes a file's channels, and draws them in ``plot``, a PNG file."""
    display = Display(quiet)
    target = None if plot is None else checked_target(plot, overwrite, (".png",))
    trace = load(file, axes, variable)
    found: dict[str, Any] = {
        "shape": dict(zip(AXES, trace.h.shape, strict=True)),
        "excluded": trace.excluded(),
    }
    if isinstance(file, str | os.PathLike):
        with open_file(Path(file).expanduser()) as contents:
            found["variables"] = listing(contents)
        display.say(f"Variables: {found['variables']}")
    display.say(f"Axes {', '.join(AXES)}: {trace.describe()}")
    found |= _gains(trace) | {"duplicated_antennas": _duplicates(trace)}
    display.say("Users' RMS gain: {:.3g} to {:.3g}".format(*found["gain_range"]))
    if found["outlying_blocks"]:
        display.say(
            f"Blocks far stronger than the rest, from 0: {found['outlying_blocks']}. "
            "They decide any NMSE over all blocks, so leave them out."
        )
    display.say(f"Duplicated antennas, from 0: {', '.join(found['duplicated_antennas']) or 'none'}")
    excerpt = diagnosis.excerpt(trace)
    found["correlation"] = [
        diagnosis.correlation(excerpt, lag) for lag in range(min(LAGS + 1, excerpt.shape[1]))
    ]
    display.say(
        "Correlation at lags 1, 2, ...: " + ", ".join(f"{c:.2f}" for c in found["correlation"][1:9])
    )
    found["baselines_db"] = _baselines(trace)
    if found["baselines_db"]:
        rows = ((name, *values) for name, values in found["baselines_db"].items())
        display.table(
            "NMSE in dB, given all blocks", ("SNR", *(f"{snr:g} dB" for snr in SNRS)), rows
        )
    found["notices"] = diagnosis.notices(trace)
    for notice in found["notices"]:
        display.say(notice)
    if target is not None:
        from fastcl.channel import figures

        with storage.atomic(target) as image:
            image.write(figures.overview(trace.name, excerpt[0, :, :, 0, 0], found["correlation"]))
        display.say(f"Wrote {target}")
    return found


def _gains(trace: Trace) -> dict[str, Any]:
    powers = []  # [user, block]
    for h, valid in zip(trace.h, trace.valid, strict=True):
        if valid.any():
            some = valid.nonzero()[:: -(-int(valid.sum()) // 512), 0]
            powers.append(h[some].to(torch.complex128).abs().square().mean((0, 2, 3)))
    power = torch.stack(powers) if powers else torch.zeros(1, 1)
    gains, by_block = power.mean(1).sqrt(), power.mean(0)
    outlying = by_block > 10 ** (OUTLIER_DB / 10) * by_block.quantile(0.9, interpolation="lower")
    return {
        "gain_range": [float(gains.min()), float(gains.max())],
        "outlying_blocks": outlying.nonzero()[:, 0].tolist(),
    }


def _duplicates(trace: Trace) -> list[str]:
    user, time = trace.valid.nonzero()[:: max(int(trace.valid.sum()) // 64, 1)].T
    found = []
    for name, axis in (("tx", 2), ("rx", 3)) if len(user) else ():
        _, kinds = (
            torch.view_as_real(trace.h[user, time])
            .movedim(axis, 0)
            .flatten(1)
            .unique(dim=0, return_inverse=True)
        )
        groups = ((kinds == kind).nonzero()[:, 0].tolist() for kind in kinds.unique())
        found += [
            f"{name} {a} = {b}" for group in sorted(groups) for a, b in itertools.pairwise(group)
        ]
    return found


def _baselines(trace: Trace) -> dict[str, list[float]]:
    window = diagnosis.WINDOW
    if not usable_starts(trace.valid, window + 1).any():
        return {}
    scored = functools.partial(score, windows=held_out(trace, "all", window, 1, True, WINDOWS))
    predictors = {
        "last snapshot": LastSnapshot(),
        "least squares, order 8": LeastSquares(8),
        "mode-wise Wiener, order 12": ModeWiseWiener(12),
    }
    return {name: [scored(p, snr=snr) for snr in SNRS] for name, p in predictors.items()}
