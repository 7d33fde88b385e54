"""A trained predictor."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcl.channel import storage
from fastcl.channel.backbones import BACKBONES
from fastcl.channel.forecaster import Forecaster
from fastcl.channel.heads import Architecture, Direct
from fastcl.channel.options import device_named
from fastcl.channel.plugins import resolve

FILE = "predictor.pt"
FORMAT = 1


class Predictor(Forecaster):
    """A network that ``fastcl run`` trained; :meth:`predict` runs it."""

    def __init__(self, architecture: Architecture, network: nn.Module) -> None:
        super().__init__(architecture.window, architecture.horizon)
        self.architecture, self.network = architecture, network
        self.device = next(network.parameters()).device
        self.all_blocks = architecture.head == "guided"
        self.antennas = None if self.all_blocks else (architecture.tx, architecture.rx)
        self._inference = network.backbone.inference if isinstance(network, Direct) else None

    @classmethod
    def load(
        cls, run_directory: str | os.PathLike[str], device: str = "cpu", model: Any = None
    ) -> "Predictor":
        """The predictor in a run's directory.

        A run with your own backbone needs its factory, or ``module:name``, as ``model``: a file
        never decides what code is imported.
        """
        path = Path(run_directory).expanduser() / FILE
        saved = storage.restore(path, "a predictor", FORMAT, ("architecture", "weights"))
        architecture = Architecture(**saved["architecture"])
        if model is None and architecture.model not in BACKBONES:
            raise ValueError(f"{path} has the backbone {architecture.model}; pass that as model")
        with torch.random.fork_rng(devices=[]):
            network = architecture.build(resolve("model", model or architecture.model, BACKBONES))
        try:
            network.load_state_dict(saved["weights"])
        except RuntimeError as error:
            raise ValueError(f"the weights in {path} do not fit the model: {error}") from error
        return cls(architecture, network.to(device_named(device)).eval())

    def save(self, run_directory: str | os.PathLike[str]) -> None:
        saved = {"architecture": asdict(self.architecture), "weights": self.network.state_dict()}
        storage.save(Path(run_directory) / FILE, {"format": FORMAT, **saved})

    def forward(self, history: Tensor) -> Tensor:
        return self.network(history)

    def _answer(self, samples: Tensor) -> Tensor:
        if self._inference:
            batch, steps, blocks, tx, rx, _ = samples.shape
            by_block = samples.transpose(1, 2) if blocks > 1 else samples
            future = self._inference(by_block.reshape(batch * blocks, steps, -1), rescale=True)
            if future is not None:
                return future.view(batch, blocks, -1, tx, rx, 2).transpose(1, 2)
        return super()._answer(samples)
