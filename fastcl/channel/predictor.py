"""A trained predictor, in the channels' own units."""

import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fastcl.channel import storage
from fastcl.channel.heads import Architecture

FILE = "predictor.pt"
FORMAT = 1
SAMPLES_PER_PASS = 2048


class Predictor:
    """Predicts the next snapshots of a channel from its last ones."""

    def __init__(self, architecture: Architecture, network: nn.Module) -> None:
        self.architecture, self.network = architecture, network
        self.window, self.horizon = architecture.window, architecture.horizon

    @classmethod
    def load(cls, run_directory: str | os.PathLike[str], device: str = "cpu") -> "Predictor":
        """The predictor that ``fastcl run`` saved in a directory."""
        path = Path(run_directory).expanduser() / FILE
        saved = storage.restore(path, "a predictor", FORMAT, ("architecture", "weights"))
        architecture = Architecture(**saved["architecture"])
        with torch.random.fork_rng(devices=[]):
            network = architecture.build()
        network.load_state_dict(saved["weights"])
        return cls(architecture, network.to(device).eval())

    def save(self, run_directory: str | os.PathLike[str]) -> None:
        saved = {"architecture": asdict(self.architecture), "weights": self.network.state_dict()}
        storage.save(Path(run_directory) / FILE, {"format": FORMAT, **saved})

    @torch.no_grad()
    def predict(self, history: Tensor | np.ndarray) -> Tensor:
        """Complex ``[batch, time, block, tx, rx]`` to ``[batch, horizon, block, tx, rx]``.

        It uses the last ``window`` snapshots, and answers in their units and on their device.
        """
        history = torch.as_tensor(history)
        antennas = (self.architecture.tx, self.architecture.rx)
        if not history.is_complex():
            raise TypeError(f"history must be complex, got {history.dtype}")
        if history.ndim != 5 or history.shape[3:] != antennas or history.shape[1] < self.window:
            raise ValueError(
                f"history must be [batch, time, block, {antennas[0]}, {antennas[1]}] with at least "
                f"{self.window} snapshots, got {list(history.shape)}"
            )
        batch, _, blocks = history.shape[:3]
        device = next(self.network.parameters()).device
        recent = history[:, -self.window :].to(device, torch.complex64).resolve_conj()
        samples = torch.view_as_real(recent).transpose(1, 2).flatten(0, 1).unsqueeze(2)
        future = torch.cat([self._in_units(part) for part in samples.split(SAMPLES_PER_PASS)])
        future = future.view(batch, blocks, self.horizon, *antennas, 2).transpose(1, 2)
        return torch.view_as_complex(future.contiguous()).to(history.device)

    def _in_units(self, samples: Tensor) -> Tensor:
        axes = tuple(range(1, samples.ndim))
        scale = (2 * samples.double().square().mean(axes, keepdim=True)).sqrt().float()
        return self.network(samples / torch.where(scale == 0, 1, scale)) * scale
