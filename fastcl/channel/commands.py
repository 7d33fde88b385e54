"""``simulate`` and ``predict``: from options or a run to a file of channels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastcl import checks, nmse
from fastcl.channel.display import Display
from fastcl.channel.files import Source, load
from fastcl.channel.predictor import Predictor
from fastcl.channel.resources import require_memory
from fastcl.channel.scoring import decibels
from fastcl.channel.simulation import CELLS, simulate_cell
from fastcl.channel.trace import Trace
from fastcl.channel.training import Directory
from fastcl.channel.windows import usable_starts
from fastcl.channel.writers import checked_target, write_channels

# A scenario brings the geometry that its model is valid for.
_GEOMETRY = {"umi": "standard", "uma": "macro", "indoor": "indoor"}


def simulate(
    preset: str | None = None,
    *,
    out: Directory | None = None,
    users: int = 64,
    snapshots: int = 168,
    seed: int = 0,
    overwrite: bool = False,
    quiet: bool = False,
    **changes: Any,
) -> Trace:
    """Simulates one cell with Sionna, and writes it to ``out`` (``.npz``, ``.mat`` or ``.npy``).

    Args:
        preset: compact, dense, standard, macro, millimetre or indoor.
        changes: Any field of :class:`Cell`, such as ``scenario``, ``carrier`` or ``speed``.
    """
    target = None if out is None else checked_target(out, overwrite)
    cell = CELLS[checks.choice("preset", "standard" if preset is None else preset, CELLS)]
    if preset is None and (family := str(changes.get("scenario")).partition("-")[0]) in _GEOMETRY:
        usual = CELLS[_GEOMETRY[family]]
        cell = replace(
            cell, name="cell", distance=usual.distance, heights=usual.heights, tilt=usual.tilt
        )
    cell = replace(cell, **changes)
    trace = simulate_cell(cell, users, snapshots, seed)
    if target is not None:
        write_channels(target, trace.h)
    spacing = cell.speed * cell.interval * cell.carrier / 299_792_458
    Display(quiet).say(
        f"{target or cell.name}: {trace.describe()}; {spacing:.2f} wavelengths a snapshot"
    )
    return trace


def predict(
    run: Directory,
    file: Source,
    *,
    out: Directory | None = None,
    axes: str | None = None,
    variable: str | None = None,
    model: Any = None,
    device: str = "auto",
    overwrite: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Predicts from every window of a file, and scores that where the file holds the future.

    Returns:
        ``predictions``, ``[user, time, block, tx, rx]``: index ``t`` is the prediction for the
        file's snapshot ``t``, made ``horizon`` snapshots earlier, or NaN where there was no usable
        window. It runs ``horizon`` snapshots past the file's end, and those are all predicted from
        the last window. ``nmse_db`` and ``last_snapshot_db`` are against the file's own values,
        with all blocks a sample, or None.
    """
    target = None if out is None else checked_target(out, overwrite)
    predictor, trace = Predictor.load(run, device, model), load(file, axes, variable)
    window, horizon = predictor.window, predictor.horizon
    users, times, *snapshot = trace.h.shape
    starts = usable_starts(trace.valid, min(window, times + 1))
    if not starts.any():
        raise ValueError(
            f"{trace.name} has no run of {window} usable snapshots ({trace.describe()})"
        )
    require_memory(trace.h.nbytes // times * (times + horizon), "the predictions")
    predictions = torch.full((users, times + horizon, *snapshot), torch.nan, dtype=torch.complex64)
    display, errors = Display(quiet), [torch.empty(2, 0)]
    count = max(2**19 // (window * trace.h[0, 0].numel()), 1)
    batches = starts.nonzero().split(count)
    for index in display.progress(range(len(batches)), "Predicting"):
        user, first = batches[index].T
        history = trace.h[user[:, None], first[:, None] + torch.arange(window)]
        future, time = predictor.predict(history), first + window + horizon - 1
        predictions[user, time] = future[:, -1]
        at_end = first + window == times
        predictions[user[at_end], times:] = future[at_end]
        known = (time < times) & trace.valid[user, time.clamp(max=times - 1)]
        truth = trace.h[user[known], time[known]]
        errors.append(
            torch.stack([nmse(guess[known, -1], truth, "none") for guess in (future, history)])
        )
    if target is not None:
        write_channels(target, predictions)
        display.say(f"Wrote {target}: user, time, block, tx, rx = {list(predictions.shape)}")
    return {"predictions": predictions} | _scored(torch.cat(errors, 1), display)


def _scored(errors: Tensor, display: Display) -> dict[str, float | None]:
    if errors.numel() == 0:
        display.say("The file holds no future to score against")
        return {"nmse_db": None, "last_snapshot_db": None}
    ours, repeated = map(decibels, errors.mean(1))
    display.say(
        f"NMSE over {errors.shape[1]} windows, against the file's own values: {ours:.1f} dB; "
        f"repeating the last snapshot: {repeated:.1f} dB"
    )
    return {"nmse_db": ours, "last_snapshot_db": repeated}
