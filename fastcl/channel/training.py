"""The main job: learn cells one after another, and score all of them after each."""

import functools
import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fastcl
from fastcl.channel import predictor, storage
from fastcl.channel.display import Display
from fastcl.channel.files import Source, load
from fastcl.channel.heads import Architecture
from fastcl.channel.learner import Learner
from fastcl.channel.methods import build_method
from fastcl.channel.options import Options, device_named
from fastcl.channel.scoring import last_snapshot, score
from fastcl.channel.simulation import PAPER_CELLS, simulate_cell
from fastcl.channel.trace import Trace
from fastcl.channel.windows import Windows

FORMAT = 1
RESULTS, CHECKPOINT = "results.json", "checkpoint.pt"
TEST_WINDOWS = 2500


def run(
    files: Sequence[Source] | Source = (),
    *,
    out: str | os.PathLike[str],
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a predictor on one cell per file, in order, and saves it in ``out``."""
    options, display, directory = Options(**settings), Display(quiet), Path(out).expanduser()
    device, method = device_named(options.device), build_method(options)
    if not overwrite and any((directory / n).exists() for n in (RESULTS, predictor.FILE)):
        raise FileExistsError(f"{directory} holds an earlier run; pass --overwrite to replace it")
    traces = [replace(t, h=t.h.to(device)) for t in _cells(files, options, display)]
    cut = functools.partial(Windows, window=options.window, horizon=options.horizon)
    tests = [cut(trace, "test", limit=TEST_WINDOWS) for trace in traces]
    seeds = np.random.SeedSequence(options.seed).generate_state(len(traces))
    trains = [cut(t, "train", seed=int(seed)) for t, seed in zip(traces, seeds, strict=True)]
    sizes = (options.width, options.depth, options.window, options.horizon)
    architecture = Architecture(options.model, options.head, *sizes, *traces[0].h.shape[3:])
    with torch.random.fork_rng():
        torch.manual_seed(options.seed)
        network = architecture.build().to(device)
    learner = Learner(network, method, options)
    directory.mkdir(parents=True, exist_ok=True)

    repeat = functools.partial(last_snapshot, horizon=options.horizon)
    results: dict[str, Any] = {
        "format": FORMAT,
        "options": asdict(options),
        "backend": fastcl.backend(device),
        "cells": [{"name": t.name, "source": t.source, "excluded": t.excluded()} for t in traces],
        "last_snapshot_db": [score(repeat, test, options.snr) for test in tests],
        "nmse_db": [],
        "seconds": [],
    }
    for index, trace in enumerate(traces):
        started = time.perf_counter()
        cells = trains[0 if getattr(method, "revisits_cells", False) else index : index + 1]
        network.train()
        for step in display.progress(range(options.steps), f"Learning {trace.name}"):
            learner.step(cells, step)
        learner.end_cell(trains[index])
        results["seconds"].append(time.perf_counter() - started)
        results["nmse_db"].append([score(network.eval(), test, options.snr) for test in tests])
        display.table(
            f"After {trace.name}: test NMSE in dB, {options.snr:g} dB SNR, one block a sample",
            ("cell", "predictor", "last snapshot"),
            zip(
                (t.name for t in traces),
                results["nmse_db"][-1],
                results["last_snapshot_db"],
                strict=True,
            ),
        )
        predictor.Predictor(architecture, network).save(directory)
        storage.write_text(directory / RESULTS, json.dumps(results, indent=2))
    display.say(f"Saved in {directory}")
    return results


def _cells(files: Sequence[Source] | Source, options: Options, display: Display) -> list[Trace]:
    sources: list[Any] = list(files) if isinstance(files, list | tuple) else [files]
    if sources:
        traces = [load(source, options.axes, options.variable) for source in sources]
    else:
        display.say("No files given: simulating the paper's three cells with Sionna")
        traces = [simulate_cell(cell, seed=seed) for seed, cell in enumerate(PAPER_CELLS)]
    for trace in traces:
        display.say(f"{trace.name}: {trace.describe()}")
        if trace.h.shape[3:] != traces[0].h.shape[3:]:
            raise ValueError(
                f"the direct head needs the same antennas in every cell, got "
                f"{list(traces[0].h.shape[3:])} in {traces[0].name} and "
                f"{list(trace.h.shape[3:])} in {trace.name}"
            )
    return traces
