"""Ways to learn one cell after another."""

from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from fastcl import SI, checks, nmse
from fastcl.channel.options import Options

Batches = Iterable[tuple[Tensor, Tensor]]


class Method(Protocol):
    def wrap(self, optimizer: Optimizer, model: nn.Module) -> Optimizer:
        """Called once. Returns the optimizer to step; a bare one gets the run's clipping."""

    def loss(self, model: nn.Module, history: Tensor, future: Tensor) -> Tensor:
        """The loss of one batch of the current cell."""

    def end_cell(self, model: nn.Module, batches: Batches) -> None:
        """Called at each hand-over, with batches of the cell that is ending."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs, beside the model's and the optimizer's state."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Naive:
    """Fine-tunes on each cell in turn."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def wrap(self, optimizer: Optimizer, model: nn.Module) -> Optimizer:
        return optimizer

    def loss(self, model: nn.Module, history: Tensor, future: Tensor) -> Tensor:
        return nmse(model(history), future)

    def end_cell(self, model: nn.Module, batches: Batches) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Joint(Naive):
    """Draws every batch from all the cells so far: the bound for the other methods."""

    revisits_cells = True


class SynapticIntelligence(Naive):
    def wrap(self, optimizer: Optimizer, model: nn.Module) -> Optimizer:
        options = self.options
        self.optimizer = SI(optimizer, options.strength, options.damping, options.clip or None)
        return self.optimizer

    def end_cell(self, model: nn.Module, batches: Batches) -> None:
        self.optimizer.consolidate()


METHODS = {"naive": Naive, "joint": Joint, "si": SynapticIntelligence}


def build_method(options: Options) -> Method:
    return METHODS[checks.choice("method", options.method, METHODS)](options)
