"""A network, its optimizer and its method, taken through training steps."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastcl import Clipped
from fastcl.channel.methods import Method
from fastcl.channel.options import Options
from fastcl.channel.windows import Windows

HAND_OVER_BATCHES = 32


class Learner:
    def __init__(self, network: nn.Module, method: Method, options: Options) -> None:
        self.network, self.method, self.options = network, method, options
        adam = torch.optim.Adam(network.parameters(), options.lr)
        self.optimizer = method.wrap(adam, network)
        if self.optimizer is adam:
            self.optimizer = Clipped(adam, options.clip or None)

    def step(self, cells: Sequence[Windows], index: int) -> Tensor:
        """Step number ``index`` of a cell, on a batch shared evenly among ``cells``."""
        lr = self.options.lr * (1 + math.cos(math.pi * index / self.options.steps)) / 2
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.zero_grad()
        loss = self.method.loss(self.network, *self._draw(cells))
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def end_cell(self, cell: Windows) -> None:
        if not all(parameter.isfinite().all() for parameter in self.network.parameters()):
            raise ValueError(f"training diverged at lr={self.options.lr}; try a lower one")
        self.method.end_cell(self.network, (self._draw([cell]) for _ in range(HAND_OVER_BATCHES)))

    def state_dict(self) -> dict[str, Any]:
        return {
            name: getattr(self, name).state_dict() for name in ("network", "optimizer", "method")
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("network", "optimizer", "method"):
            getattr(self, name).load_state_dict(state[name])

    def _draw(self, cells: Sequence[Windows]) -> tuple[Tensor, Tensor]:
        if len(cells) == 1:
            return cells[0].draw(self.options.batch)
        shares = ((self.options.batch + i) // len(cells) for i in range(len(cells)))
        histories, futures = zip(*map(Windows.draw, cells, shares), strict=True)
        return torch.cat(histories), torch.cat(futures)
