"""A network, its optimizer and its method, taken through training steps."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from fastcl import Clipped
from fastcl.channel.methods import Method
from fastcl.channel.options import Options
from fastcl.channel.team import current_team
from fastcl.channel.windows import Windows

HAND_OVER_BATCHES = 32
STEPS_BEFORE_CAPTURE = 3


class Runner(nn.Module):
    """Runs a network in the run's precision, on at most ``limit`` samples at a time.

    A larger batch keeps no activations: the backward pass redoes each micro-batch in turn. So a
    method still sees its whole batch, and the result is that of one pass.
    """

    def __init__(self, network: nn.Module, precision: str, limit: int) -> None:
        super().__init__()
        self.network, self.precision, self.limit = network, precision, limit

    def forward(self, history: Tensor) -> Tensor:
        if history.shape[0] <= self.limit:
            return self._pass(history)
        capturing = history.is_cuda and torch.cuda.is_current_stream_capturing()
        return torch.cat(
            [
                checkpoint(self._pass, part, use_reentrant=False, preserve_rng_state=not capturing)
                for part in history.split(self.limit)
            ]
        )

    def _pass(self, history: Tensor) -> Tensor:
        if self.precision == "fp32":
            return self.network(history)
        with torch.autocast(history.device.type, torch.bfloat16, cache_enabled=False):
            return self.network(history)


class Learner:
    """On a GPU, each step of the direct head is one replay of a CUDA graph."""

    def __init__(self, network: nn.Module, method: Method, options: Options, limit: int) -> None:
        self.network, self.method, self.options = network, method, options
        self.team, self.limit = current_team(), limit
        self.model: nn.Module = Runner(network, options.precision, limit)
        if self.team.size > 1:
            self.model = DistributedDataParallel(self.model)
        device = next(network.parameters()).device
        on_gpu = device.type == "cuda"
        self.lr = torch.tensor(options.lr, device=device) if on_gpu else None
        adam = torch.optim.Adam(network.parameters(), options.lr, capturable=on_gpu)
        self.optimizer = method.wrap(adam, self.model)
        if self.optimizer is adam:
            self.optimizer = Clipped(adam, options.clip or None)
        # The guided head's eigendecompositions wait for the device, and others' code may too.
        built_in = (
            options.head == "direct"
            and options.priority == "nmse"
            and all(":" not in options.record()[name] for name in ("model", "method"))
        )
        self._stream = (
            torch.cuda.Stream(device) if on_gpu and built_in and self.team.size == 1 else None
        )
        self.start_cell([])

    def start_cell(self, cells: Sequence[Windows]) -> None:
        """Batches are shared evenly among ``cells``, of which the last is the current one."""
        self.cells, self._eager_steps = cells, 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self.model.train()

    def step(self, index: int) -> None:
        """Step number ``index`` of the cell."""
        lr = self.options.lr * (1 + math.cos(math.pi * index / self.options.steps)) / 2
        for group in self.optimizer.param_groups:
            group["lr"] = lr if self.lr is None else self.lr.fill_(lr)
        if self._stream is None:
            self._step()
        elif self._eager_steps < STEPS_BEFORE_CAPTURE:
            # These compile the kernels and allocate the state, on the stream that will capture.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._step()
            torch.cuda.current_stream().wait_stream(self._stream)
            self._eager_steps += 1
        else:
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                self.optimizer.zero_grad()
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._step()
            self._graph.replay()

    def end_cell(self) -> None:
        self._graph = None
        self.optimizer.zero_grad()
        self.require_finite()
        # However they are split, the same samples make the same Fisher.
        wanted, size = (
            HAND_OVER_BATCHES * self.options.batch,
            min(self.options.batch, self.limit * self.team.size),
        )
        counts = (min(size, wanted - done) for done in range(0, wanted, size))
        batches = (self._draw(self.cells[-1:], count) for count in counts)
        self.method.end_cell(self.model, (batch for batch in batches if len(batch[0])))

    def require_finite(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.network.parameters()):
            raise ValueError(f"training diverged at lr={self.options.lr}; try a lower one")

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this. Only the method's state differs among them."""
        return {
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "methods": self.team.gather(self.method.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["methods"]) != self.team.size:
            raise ValueError(
                f"the run was saved by {len(state['methods'])} processes, so it needs as many, "
                f"got {self.team.size}"
            )
        self.network.load_state_dict(state["network"])
        # Where the step counts live follows this device, and not the one that saved them.
        groups = [
            g | {"capturable": self.lr is not None, "lr": self.options.lr}
            for g in state["optimizer"]["param_groups"]
        ]
        # The run's options, which may have changed, rule over the settings that were saved.
        settings = {k: v for k, v in self.optimizer.state_dict().items() if k == "fastcl"}
        self.optimizer.load_state_dict(state["optimizer"] | settings | {"param_groups": groups})
        self.method.load_state_dict(state["methods"][self.team.rank])

    def _step(self) -> None:
        self.optimizer.zero_grad()
        self.method.loss(self.model, *self._draw(self.cells, self.options.batch)).backward()
        self.optimizer.step()

    def _draw(self, cells: Sequence[Windows], count: int) -> tuple[Tensor, Tensor]:
        if len(cells) == 1:
            history, future = cells[0].draw(count)
        else:
            shares = ((count + i) // len(cells) for i in range(len(cells)))
            history, future = map(torch.cat, zip(*map(Windows.draw, cells, shares), strict=True))
        return self.team.part(history), self.team.part(future)
