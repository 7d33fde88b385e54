"""The paper's experiment: backbones × methods × cells × SNR, over several seeds."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastcl import checks
from fastcl.channel import cells, journal, storage
from fastcl.channel.backbones import BACKBONES
from fastcl.channel.display import Display
from fastcl.channel.methods import METHODS, build_method
from fastcl.channel.options import Options
from fastcl.channel.plugins import name_of, resolve
from fastcl.channel.summary import curve_rows, method_row
from fastcl.channel.training import Directory, baselines_for, run

MARKER = "study.json"
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"seed": [0, 1, 2], "steps": 200, "test_windows": 128},
    "full": {"seed": [0, 1, 2, 3, 4], "steps": 5000, "preset": "paper"},
}
# A sweep of one of these runs the other methods only once.
USED_BY = {
    "strength": {"si", "ewc"},
    "damping": {"si"},
    "mix": {"reservoir", "lars", "lwf"},
    "buffer": {"reservoir", "lars"},
    "priority": {"lars"},
}
# The baselines, and so the comparison, depend on these.
SINGLE = ("window", "horizon", "test_windows", "snr", *journal.LOCAL)
MAX_RUNS = 10_000


def study(
    files: cells.Sources = (),
    *,
    out: Directory = "study",
    preset: str = "quick",
    sequence: str = "paper",
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Runs every combination of the options that are given as lists, and writes one report.

    By default that is each backbone with each method and the direct head, and one extra row for
    the guided head. Started again with the same ``out``, it does only what is missing.

    Args:
        preset: ``"quick"``, or ``"full"`` for the paper's sizes.
        sequence: ``"paper"``; ``"return"``, which ends in the first cell again; or ``"shift"``,
            which simulates changes of speed, carrier and scenario.
        settings: Any field of :class:`Options`.
    """
    directory, display = Path(out).expanduser(), Display(quiet)
    plans = dict(_plans(PRESETS[checks.choice("preset", preset, PRESETS)], settings))
    first = Options(**next(iter(plans.values())))
    if not (directory / MARKER).exists():
        journal.require_unused(directory, "choose another --out")
    traces = cells.gather(files, first.axes, first.variable, display, sequence)
    identity = {"format": journal.FORMAT, "cells": [cells.record(trace) for trace in traces]}
    if _kept(directory / MARKER, lambda: identity) != identity:
        raise FileExistsError(f"{directory} holds a study of other cells; choose another --out")
    groups: dict[str, list[dict[str, Any]]] = {}
    for index in display.progress(range(len(plans)), f"{len(plans)} runs"):
        (label, _), options = list(plans.items())[index]
        folder = directory / "runs" / _folder(label, Options(**options))
        if not (folder / journal.RESULTS).exists():
            run(traces, out=folder, resume=True, report=False, quiet=True, **options)
        groups.setdefault(label, []).append(json.loads((folder / journal.RESULTS).read_bytes()))
    name = f"baselines-{first.window}-{first.horizon}-{first.test_windows}.json"
    baselines = _kept(directory / "runs" / name, lambda: baselines_for(traces, first, display))
    return _conclude(directory, groups, baselines, display)


def _plans(
    preset: dict[str, Any], given: dict[str, Any]
) -> Iterator[tuple[tuple[str, int], dict[str, Any]]]:
    """``(label, seed)`` and the options of each run. All are checked before any starts."""
    settings = (
        {"head": "direct", "model": list(BACKBONES), "method": list(METHODS)} | preset | given
    )
    lists: dict[str, list[Any]] = {
        name: list(v) if isinstance(v, list | tuple) else [v] for name, v in settings.items()
    }
    count = 1
    for name, values in lists.items():
        count *= len(values)
        if not values or (len(values) > 1 and name in SINGLE):
            raise ValueError(f"{name} must have one value in a study, got {values}")
    checks.integer("the number of runs", count, 1, MAX_RUNS)
    combinations = [
        dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())
    ]
    if "head" not in given:
        common = {name: lists[name][0] for name in (*SINGLE, "model") if name in lists}
        steps = {"steps": lists["steps"][0] // 3 or 1} if "preset" not in preset else {}
        combinations += [
            common | steps | {"head": "guided", "seed": seed} for seed in lists["seed"]
        ]
    for chosen in combinations:
        method = chosen.get("method")
        if method in list(METHODS):
            chosen = {k: v for k, v in chosen.items() if method in USED_BY.get(k, {method})}
        options = Options(**chosen)
        build_method(options)
        resolve("model", options.model, BACKBONES)
        swept = [
            f"{k} {v}"
            for k, v in chosen.items()
            if len(lists[k]) > 1 and k not in ("head", "model", "method", "seed")
        ]
        label = ", ".join(
            [f"{options.head} {name_of(options.model)}", name_of(options.method), *swept]
        )
        yield (label, options.seed), chosen


def _folder(label: str, options: Options) -> str:
    """Named by the options too, so that a changed one never takes an old result for its own."""
    record = {name: value for name, value in options.record().items() if name not in journal.LOCAL}
    digest = hashlib.sha256(json.dumps(record).encode()).hexdigest()[:10]
    return re.sub(r"[^\w.]+", "-", "-".join([*label.split(", ")[:2], digest]))[-100:]


def _kept(path: Path, compute: Any) -> Any:
    if not path.exists():
        storage.write_text(path, json.dumps(compute(), indent=1))
    return json.loads(path.read_bytes())


def _conclude(
    directory: Path, groups: dict[str, list[dict[str, Any]]], baselines: list[Any], display: Display
) -> dict[str, Any]:
    from fastcl.channel.report import write_report

    write_report(directory, groups, baselines)
    methods = {label: method_row(runs) for label, runs in groups.items()}
    results = {
        "format": journal.FORMAT,
        "methods": methods,
        "curves": curve_rows(groups, baselines),
        "runs": groups,
    }
    journal.write_results(directory, results)
    columns = ("test_db", "validation_db", "backward_transfer_db", "seconds")
    display.table(
        "NMSE in dB after the last cell, averaged over cells",
        ("predictor", "test", "validation", "backward transfer", "seconds"),
        (
            (label, *(row[c].text() if row[c] else "" for c in columns))
            for label, row in methods.items()
        ),
    )
    display.say(f"Saved in {directory}: see report.html")
    return results
