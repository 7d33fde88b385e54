"""The memory that ``fastcl run`` plans, beside the peak that it then reaches."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from bench.harness import peak_bytes
from bench.training import cell
from fastcl import channel
from fastcl.channel import learner
from fastcl.channel.backbones import BACKBONES
from fastcl.channel.job import Job
from fastcl.channel.methods import METHODS

BUDGET = 24e9


def _two_cells(options: channel.Options, device: torch.device, jobs: list[Job]) -> None:
    """A hand-over, a step and a score, with every tensor made afresh."""
    job = Job([cell(), cell()], options, device)
    jobs.append(job)
    job.learner.start_cell(job.training_windows(0))
    job.learner.options = dataclasses.replace(options, batch=2)  # Only to create the state.
    job.learner.step(0)
    job.learner.options = options
    job.learner.end_cell()
    job.learner.start_cell(job.training_windows(1))
    for _ in range(5 if device.type == "cuda" else 1):
        job.learner.step(0)
    job.learner.optimizer.zero_grad()  # As at the hand-over that comes before any score.
    job.scores(job.predictor, "validation")


def planned_and_measured(device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    grid = [
        (model, method, "paper", 256, 32) for model, method in itertools.product(BACKBONES, METHODS)
    ]
    if full or device.type == "cuda":
        grid += [
            (model, method, "large", 2048, 32)
            for model, method in itertools.product(BACKBONES, METHODS)
        ]
    if device.type == "cuda":
        share = min(BUDGET / torch.cuda.get_device_properties(device).total_memory, 1.0)
        torch.cuda.set_per_process_memory_fraction(share, device.index)
    usual, learner.HAND_OVER_BATCHES = learner.HAND_OVER_BATCHES, 1  # Each has the same peak.
    try:
        for sizes in grid:
            yield row(*sizes, device)
    finally:
        learner.HAND_OVER_BATCHES = usual


def row(
    model: str, method: str, preset: str, batch: int, window: int, device: torch.device
) -> dict[str, Any]:
    options = channel.Options(
        model, "direct", method, preset, batch=batch, window=window, test_windows=1
    )
    jobs: list[Job] = []
    held = 2 * cell().h.nbytes if device.type == "cpu" else 0  # It is there before the call.
    measured = held + peak_bytes(functools.partial(_two_cells, options, device, jobs), device)
    plan = jobs[0].plan
    return {
        "job": f"{preset} {model}, {method}, batch {batch}, window {window}",
        "micro-batch": plan.micro_batch,
        "planned MB": plan.total / 1e6,
        "measured MB": measured / 1e6,
        "plan / measured": plan.total / measured,
    }
