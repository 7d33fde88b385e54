"""Cells, a memory plan and a learner, checked and ready to train."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from fastcl.channel import budget
from fastcl.channel.backbones import BACKBONES
from fastcl.channel.evaluation import held_out
from fastcl.channel.forecaster import Forecaster
from fastcl.channel.heads import Architecture
from fastcl.channel.learner import Learner
from fastcl.channel.methods import Replay, build_method, trait
from fastcl.channel.options import Options
from fastcl.channel.plugins import name_of, resolve
from fastcl.channel.predictor import Predictor
from fastcl.channel.scoring import score
from fastcl.channel.team import current_team
from fastcl.channel.trace import Trace
from fastcl.channel.windows import PARTS, Windows

# A sample of the direct head is cheap, so it is scored on more windows.
DIRECT_WINDOWS_FACTOR = 8


class Job:
    """``earlier`` counts the cells that a run learned before these."""

    def __init__(
        self, traces: Sequence[Trace], options: Options, device: torch.device, earlier: int = 0
    ) -> None:
        self.options, self.device, self.earlier, team = options, device, earlier, current_team()
        if options.batch % team.size:
            raise ValueError(
                f"batch must be a multiple of the {team.size} processes, got {options.batch}"
            )
        self.method, self.all_blocks = build_method(options), options.head == "guided"
        self.require_alike([(trace.name, trace.h.shape) for trace in traces])
        for trace, part in itertools.product(traces, PARTS):
            Windows(trace, part, options.window, options.horizon)
        sizes = (
            options.width,
            options.depth,
            options.window,
            options.horizon,
            *traces[0].h.shape[2:],
        )
        architecture = Architecture(name_of(options.model), options.head, *sizes)
        build = functools.partial(architecture.build, resolve("model", options.model, BACKBONES))
        largest = max(range(len(traces)), key=lambda index: traces[index].h[0, 0].numel())
        snapshot = (*traces[largest].h.shape[2 if self.all_blocks else 3 :], 2)
        room = budget.budget_for(options, device, traces)
        self.plan = budget.plan_state(build, self.method, options, traces, snapshot, room)
        self.plan.require_fit()
        self.traces = [replace(trace, h=trace.h.to(device)) for trace in traces]
        with torch.random.fork_rng():
            torch.manual_seed(options.seed)
            network = build().to(device)
        budget.plan_activations(self.plan, network, self.method, options, self._windows(largest))
        self.plan.require_fit()
        self.learner = Learner(
            network, self.method, options, min(team.gather(self.plan.micro_batch))
        )
        self.predictor = Predictor(architecture, network)

    def require_alike(self, shapes: Sequence[tuple[str, Sequence[int]]]) -> None:
        """The direct head is built for its antennas, and a mixed batch has one shape."""
        mixes = isinstance(self.method, Replay) or trait(self.method, "revisits_cells")
        if self.all_blocks and not mixes:
            return
        first = 2 if self.all_blocks else 3
        for name, shape in shapes:
            if list(shape[first:]) != list(shapes[0][1][first:]):
                needs = "blocks and antennas" if self.all_blocks else "antennas"
                raise ValueError(
                    f"the {self.options.head} head with {name_of(self.options.method)} needs the "
                    f"same {needs} in every cell, got {list(shapes[0][1][first:])} in "
                    f"{shapes[0][0]} and {list(shape[first:])} in {name}; the guided head with "
                    "si takes any"
                )

    def scores(self, predictor: Forecaster, part: str) -> list[float]:
        """Each cell's NMSE in dB at the run's SNR, on samples as the head takes them."""
        options = self.options
        count = options.test_windows * (1 if self.all_blocks else DIRECT_WINDOWS_FACTOR)
        sizes = (options.window, options.horizon, self.all_blocks, count)
        self.learner.network.eval()
        return [
            score(
                predictor.forward,
                held_out(trace, part, *sizes),
                options.snr,
                self.plan.scoring_batch,
            )
            for trace in self.traces
        ]

    def training_windows(self, index: int) -> list[Windows]:
        """What cell ``index`` is learned from, its own windows last.

        Each visit to a cell has its own random stream.
        """
        cells = range(0 if trait(self.method, "revisits_cells") else index, index + 1)
        # A third of the guided head's samples go twice as fast. Without them it takes an empty
        # part of the Doppler band for granted, and loses to least squares on faster users.
        sources = list(itertools.product(cells, (2, 1, 1) if self.all_blocks else (1,)))
        seeds = np.random.SeedSequence([self.options.seed, self.earlier + index])
        streams = seeds.generate_state(len(sources)).tolist()[::-1]
        return [self._windows(*source, seed) for source, seed in zip(sources, streams, strict=True)]

    def _windows(self, index: int, stride: int = 1, seed: int = 0) -> Windows:
        sizes = (self.options.window, self.options.horizon, self.all_blocks)
        try:
            return Windows(self.traces[index], "train", *sizes, seed, stride=stride)
        except ValueError:  # The trace is too short for a stride.
            return Windows(self.traces[index], "train", *sizes, seed)
