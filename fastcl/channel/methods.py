"""Ways to learn one cell after another."""

import inspect
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastcl import EWC, SI, LwF, ReplayBuffer, nmse
from fastcl.channel.baselines import LeastSquares
from fastcl.channel.options import Options
from fastcl.channel.plugins import name_of, resolve
from fastcl.channel.team import current_team

Batches = Iterable[tuple[Tensor, Tensor]]


class Method(Protocol):
    """What a run needs of a method. Batches are those of :class:`fastcl.channel.Windows`."""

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
    """Fine-tunes on each cell in turn. Its attributes are optional for other methods.

    Attributes:
        revisits_cells: Whether batches come from all the cells so far.
        extra_samples: Samples that go through the model beside each current one.
        kept_copies: Float32 copies of the parameters that it keeps, for the memory plan.
    """

    revisits_cells = False
    extra_samples = 0.0
    kept_copies = 0

    def __init__(self, options: Options) -> None:
        self.options = options

    def wrap(self, optimizer: Optimizer, model: nn.Module) -> Optimizer:
        return optimizer

    def loss(self, model: nn.Module, history: Tensor, future: Tensor) -> Tensor:
        if self.options.head == "direct":
            return nmse(model(history), future)
        return self.mean(nmse(model(history), future, "none"))

    def mean(self, errors: Tensor) -> Tensor:
        """The loss of samples with these NMSEs. Those that have none are left out."""
        return self.emphasised(errors).sum() / errors.count_nonzero().clamp_min(1)

    def emphasised(self, errors: Tensor) -> Tensor:
        """The guided head learns from the logarithm, so that samples at a high SNR count."""
        return errors if self.options.head == "direct" else (errors + 1e-6).log()

    def end_cell(self, model: nn.Module, batches: Batches) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Joint(Naive):
    revisits_cells = True


class SynapticIntelligence(Naive):
    kept_copies = 3

    def wrap(self, optimizer: Optimizer, model: nn.Module) -> Optimizer:
        options = self.options
        self.optimizer = SI(optimizer, options.strength, options.damping, options.clip or None)
        return self.optimizer

    def end_cell(self, model: nn.Module, batches: Batches) -> None:
        self.optimizer.consolidate()


class ElasticWeights(Naive):
    kept_copies = 2

    def wrap(self, optimizer: Optimizer, model: nn.Module) -> Optimizer:
        self.optimizer = EWC(optimizer, self.options.strength, 1, self.options.clip or None)
        return self.optimizer

    def end_cell(self, model: nn.Module, batches: Batches) -> None:
        def logarithmic(prediction: Tensor, future: Tensor) -> Tensor:
            return self.emphasised(nmse(prediction, future, "none"))

        self.optimizer.consolidate(
            model, batches, None if self.options.head == "direct" else logarithmic
        )


class Replay(Naive):
    """Each process keeps its own part of the buffer, from its own part of each batch."""

    extra_samples = 0.5

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        team = current_team()
        self.replayed = max(team.share(options.batch // 2), 1)
        slots = max(team.share(options.buffer), 1)
        self.buffer = ReplayBuffer(slots, options.method, seed=options.seed + (team.rank + 1 << 32))
        self.started = False

    def wrap(self, optimizer: Optimizer, model: nn.Module) -> Optimizer:
        self.device = next(model.parameters()).device
        return optimizer

    def loss(self, model: nn.Module, history: Tensor, future: Tensor) -> Tensor:
        count, observed = history.shape[0], (history, future)
        if self.started:
            (old_history, old_future), slots = self.buffer.sample(self.replayed)
            history, future = torch.cat([history, old_history]), torch.cat([future, old_future])
        errors = nmse(model(history), future, "none")
        priorities = self._priorities(errors.detach(), history, future)
        if self.started:
            loss = self.emphasised(errors) @ self._weights(priorities, count)
            self.buffer.update(slots, priorities[count:])
        else:
            loss, self.started = self.mean(errors), True
        self.buffer.add(*observed, loss=priorities[:count])
        return loss

    def state_dict(self) -> dict[str, Any]:
        return self.buffer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(
            state | {"tensors": [t.to(self.device) for t in state["tensors"]]}
        )
        self.started = len(self.buffer) > 0

    def _weights(self, errors: Tensor, count: int) -> Tensor:
        """Both means and their mix as one product, which keeps the graph short."""
        weights = errors.sign()
        shares = (self.options.mix, 1 - self.options.mix)
        for part, share in zip(weights.tensor_split([count]), shares, strict=True):
            part.mul_(share / part.sum().clamp_min_(1))
        return weights

    def _priorities(self, errors: Tensor, history: Tensor, future: Tensor) -> Tensor:
        if self.options.priority == "nmse":
            return errors
        window = self.options.window
        baseline = LeastSquares(max(window // 2, 1), window, self.options.horizon)
        return errors / (nmse(baseline.forward(history), future, "none") + 1e-6)


class Distillation(Naive):
    kept_copies = 1

    def wrap(self, optimizer: Optimizer, model: nn.Module) -> Optimizer:
        self.lwf = LwF(model, self.options.mix)
        return optimizer

    def loss(self, model: nn.Module, history: Tensor, future: Tensor) -> Tensor:
        return self.lwf.loss(history, model(history), future)

    def end_cell(self, model: nn.Module, batches: Batches) -> None:
        self.lwf.consolidate()

    def state_dict(self) -> dict[str, Any]:
        return self.lwf.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lwf.load_state_dict(state | {"mix": self.options.mix})


METHODS = {
    "naive": Naive,
    "joint": Joint,
    "reservoir": Replay,
    "lars": Replay,
    "ewc": ElasticWeights,
    "si": SynapticIntelligence,
    "lwf": Distillation,
}


def build_method(options: Options) -> Method:
    """A class or a function is called, with the options if it takes an argument."""
    method: Any = resolve("method", options.method, METHODS)
    is_factory = inspect.isclass(method) or inspect.isroutine(method)
    if is_factory:
        method = method(options) if inspect.signature(method).parameters else method()
    needed = (name for name in vars(Method) if not name.startswith("_"))
    if missing := [name for name in needed if not callable(getattr(method, name, None))]:
        raise TypeError(f"method {name_of(options.method)} must define {', '.join(missing)}")
    return method


def trait(method: Method, name: str) -> Any:
    return getattr(method, name, getattr(Naive, name))
