"""The main job: learn cells one after another, and score all of them after each."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import fastcl
from fastcl.channel import cells, evaluation, journal
from fastcl.channel.baselines import LastSnapshot
from fastcl.channel.diagnosis import notices
from fastcl.channel.display import Display
from fastcl.channel.job import Job
from fastcl.channel.journal import Checkpoint
from fastcl.channel.methods import Replay, trait
from fastcl.channel.options import Options, device_named
from fastcl.channel.team import current_team, joined
from fastcl.channel.trace import Trace

SECONDS_BETWEEN_CHECKPOINTS = 30.0
STEPS_BETWEEN_CLOCK_CHECKS = 25
FIRST_RUN_STEPS = 250  # With no files, a run ends within three minutes on two slow cores.

Directory = str | os.PathLike[str]


def run(
    files: cells.Sources = (),
    *,
    out: Directory = "run",
    resume: bool = False,
    from_: Directory | None = None,
    overwrite: bool = False,
    report: bool = True,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a predictor on one cell per file, in order, and returns what ``results.json`` holds.

    Args:
        files: Paths, arrays or traces. With none, the paper's three cells are simulated.
        out: Gets the predictor, a checkpoint, the results and the report.
        resume: Goes on from the checkpoint in ``out``, to the result of an unbroken run.
        from_: A finished run to start from. Its cells' files are not needed.
        overwrite: Replaces an earlier run in ``out``.
        report: Whether to score the baselines and write the report.
        settings: Any field of :class:`Options`.
    """
    directory = Path(out).expanduser()
    if resume and overwrite:
        raise ValueError("resume and overwrite exclude each other")
    resume = resume and (directory / journal.CHECKPOINT).exists()
    if not resume and not overwrite:
        journal.require_unused(directory, "pass --resume to go on with it, or --overwrite")
    start = directory if resume else from_ and Path(from_).expanduser()
    saved = Checkpoint.load(Path(start)) if start else None
    options = saved.options(settings, resume) if saved else Options(**settings)
    if not (saved or cells.as_list(files) or settings.get("steps")) and options.head == "guided":
        options.steps = FIRST_RUN_STEPS
    if saved and resume and not cells.as_list(files):
        if None in saved.paths:
            raise ValueError("the run was given arrays, so they must be given again")
        files = saved.paths  # type: ignore[assignment]
    elif saved and not cells.as_list(files):
        raise ValueError("give the files of the cells that the earlier run is to go on with")
    with joined(device_named(options.device, options.precision)) as device, torch.random.fork_rng():
        display = Display(quiet or not current_team().leads)
        earlier = (
            [c for c in saved.results["cells"] if not (resume and c["measured"])] if saved else []
        )
        traces = cells.gather(
            files, options.axes, options.variable, display, taken=[c["name"] for c in earlier]
        )
        unlike = len({trace.h.shape[2:] for trace in traces}) > 1
        if unlike and options.head == "guided" and not (saved or settings.get("method")):
            display.say("The cells differ in shape, and a replay buffer holds one: using si")
            options.method = "si"
        for notice in (notice for trace in traces for notice in notices(trace)):
            display.say(notice)
        training = Training(
            Job(traces, options, device, len(earlier)), directory, cells.paths_of(files), display
        )
        training.start(saved, resume)
        training.learn()
        training.finish(report)
    return training.results


class Training:
    def __init__(
        self, job: Job, directory: Path, paths: list[str | None], display: Display
    ) -> None:
        self.job, self.directory, self.paths, self.display = job, directory, paths, display
        self.options, self.learner, self.team = job.options, job.learner, current_team()
        self.step, self.sampler_states = 0, list[dict[str, Any]]()
        self.results: dict[str, Any] = {}
        self.saved_at = time.monotonic()

    def start(self, saved: Checkpoint | None, resume: bool) -> None:
        records = [cells.record(trace) for trace in self.job.traces]
        torch.manual_seed(self.options.seed + self.team.rank)
        if saved is None:
            self.results = self._new_results(records, None)
        elif resume:
            known = [cell["checksum"] for cell in saved.results["cells"] if cell["measured"]]
            if known != [record["checksum"] for record in records]:
                raise ValueError("the cells differ from those that the run started with")
            self.learner.load_state_dict(saved.learner)
            self.results, self.step, self.sampler_states = saved.results, saved.step, saved.samplers
            torch.set_rng_state(saved.generators[self.team.rank])
        else:
            self._require_continuable(saved, records)
            self.learner.load_state_dict(saved.learner)
            self.results = self._new_results(records, saved.results)
        if self.job.plan.micro_batch < self.team.share(self.options.batch):
            self.display.say(
                f"To fit the memory budget, micro-batches hold {self.learner.limit} samples"
            )
        self.team.gather("Every rank has seen the directory as it was.")
        if not resume:
            self._save()
            for name in journal.PRODUCTS if self.team.leads else ():
                (self.directory / name).unlink(missing_ok=True)

    def learn(self) -> None:
        job, results = self.job, self.results
        for index in range(len(results["nmse_db"]) - job.earlier, len(job.traces)):
            self._learn_cell(index)
            results["nmse_db"].append(self._scores())
            self._save()
            if self.team.leads:
                job.predictor.save(self.directory)
            sample = "all blocks" if job.predictor.all_blocks else "one block"
            rows = zip(
                results["cells"], results["nmse_db"][-1], results["last_snapshot_db"], strict=True
            )
            self.display.table(
                f"After {job.traces[index].name}: test NMSE in dB at {self.options.snr:g} dB SNR, "
                f"given {sample}",
                ("cell", "predictor", "last snapshot"),
                (
                    (cell["name"], *("not re-measured" if x is None else x for x in pair))
                    for cell, *pair in rows
                ),
            )

    def finish(self, report: bool) -> None:
        job, options, results, method = self.job, self.options, self.results, self.learner.method
        results["buffer_bytes"] = sum(
            self.team.gather(method.buffer.nbytes if isinstance(method, Replay) else 0)
        )
        if not self.team.leads:
            return
        self.learner.network.eval()
        results |= evaluation.transfer(results["nmse_db"], results["untrained_db"])
        results["validation_db"] = job.scores(job.predictor, "validation")
        results["curves"] = [
            row
            for trace in job.traces
            for row in evaluation.curves(
                job.predictor, trace, options.test_windows, job.plan.scoring_batch
            )
        ]
        job.predictor.save(self.directory)
        if report:
            from fastcl.channel.report import write_report

            label = "{head} {model}, {method}".format_map(results["options"])
            results["baselines"] = baselines_for(job.traces, options, self.display)
            write_report(self.directory, {label: [results]}, results["baselines"])
        journal.write_results(self.directory, results)
        self.display.say(f"Saved in {self.directory}" + (": see report.html" if report else ""))

    def _learn_cell(self, index: int) -> None:
        self.learner.start_cell(self.job.training_windows(index))
        for windows, state in zip(self.learner.cells, self.sampler_states, strict=False):
            windows.sampler.load_state_dict(state)
        seconds, started = self.results["seconds"], time.monotonic()
        position = self.job.earlier + index
        before = seconds[position]
        steps = range(self.step, self.options.steps)
        for step in self.display.progress(steps, f"Learning {self.job.traces[index].name}"):
            self.learner.step(step)
            self.step = step + 1
            if (
                self.step % STEPS_BETWEEN_CLOCK_CHECKS == 0
                and self.team.gather(
                    time.monotonic() - self.saved_at > SECONDS_BETWEEN_CHECKPOINTS
                )[0]
            ):
                self.learner.require_finite()
                seconds[position] = before + time.monotonic() - started
                self._save()
        self.learner.end_cell()
        seconds[position] = before + time.monotonic() - started
        self.step, self.sampler_states = 0, []

    def _scores(self) -> list[float | None]:
        return [None] * self.job.earlier + [*self.job.scores(self.job.predictor, "test")]

    def _save(self) -> None:
        samplers = [windows.sampler.state_dict() for windows in self.learner.cells if self.step]
        states = self.learner.state_dict(), samplers, self.team.gather(torch.get_rng_state())
        if self.team.leads:
            Checkpoint(self.results, self.paths, self.step, *states).save(self.directory)
        self.saved_at = time.monotonic()

    def _require_continuable(self, saved: Checkpoint, records: list[dict[str, Any]]) -> None:
        old = saved.results
        if len(old["nmse_db"]) < len(old["cells"]):
            raise ValueError("the earlier run has not finished; --resume it first")
        if trait(self.learner.method, "revisits_cells"):
            raise ValueError(
                f"{old['options']['method']} needs the old cells' files, so it cannot start from "
                "an earlier run; give all the files to a new one"
            )
        self.job.require_alike(
            [(cell["name"], cell["shape"]) for cell in (old["cells"][0], *records)]
        )

    def _new_results(
        self, records: list[dict[str, Any]], old: dict[str, Any] | None
    ) -> dict[str, Any]:
        job, unknown = self.job, [None] * self.job.earlier
        old = old or {"cells": [], "nmse_db": [], "seconds": []}
        repeat = LastSnapshot(self.options.window, self.options.horizon)
        matrix = [row + [None] * len(records) for row in old["nmse_db"]]
        if matrix:
            matrix[-1][job.earlier :] = self._scores()[job.earlier :]
        return {
            "format": journal.FORMAT,
            "options": self.options.record(),
            "backend": fastcl.backend(job.device),
            "parameters": sum(p.numel() for p in self.learner.network.parameters()),
            "planned_bytes": job.plan.parts,
            "micro_batch": job.plan.micro_batch,
            "cells": [cell | {"measured": False} for cell in old["cells"]] + records,
            "last_snapshot_db": [*unknown, *job.scores(repeat, "test")],
            "untrained_db": unknown + [None] * len(records) if matrix else self._scores(),
            "nmse_db": matrix,
            "seconds": old["seconds"] + [0.0] * len(records),
        }


def baselines_for(
    traces: Sequence[Trace], options: Options, display: Display
) -> list[evaluation.Row]:
    sizes = (options.window, options.horizon, options.test_windows)
    return [
        row
        for index in display.progress(range(len(traces)), "Scoring the baselines")
        for row in evaluation.baseline_curves(traces[index], *sizes)
    ]
