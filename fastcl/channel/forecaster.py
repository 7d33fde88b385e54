"""What every predictor, learned or classical, does around its own arithmetic."""

import math

import numpy as np
import torch
from torch import Tensor

from fastcl import checks

VALUES_PER_PASS = 2**19


class Forecaster:
    """Predicts the next snapshots of a channel from its last ``window``, in any units.

    Attributes:
        all_blocks: Whether it uses the blocks that it is given together, or each alone.
        antennas: The ``(tx, rx)`` that it is bound to, if any.
    """

    all_blocks = True
    antennas: tuple[int, int] | None = None
    device: torch.device | None = None

    def __init__(self, window: int = 16, horizon: int = 1) -> None:
        self.window, self.horizon = (
            checks.integer("window", window),
            checks.integer("horizon", horizon),
        )

    def forward(self, history: Tensor) -> Tensor:
        """From a history of unit RMS to its future, both ``[batch, time, block, tx, rx, 2]``."""
        raise NotImplementedError

    def __call__(self, history: Tensor) -> Tensor:
        """The same at any scale and with any number of blocks."""
        batch, _, blocks = history.shape[:3]
        if blocks > 1 and not self.all_blocks:
            future = self(history.transpose(1, 2).flatten(0, 1).unsqueeze(2))
            return future.squeeze(2).unflatten(0, (batch, blocks)).transpose(1, 2)
        values = math.prod(history.shape[1:])
        # In float64, the squares of raw gains stay in range.
        norm = torch.linalg.vector_norm(
            history, dim=(1, 2, 3, 4, 5), keepdim=True, dtype=torch.float64
        )
        scale = norm.mul_((2 / values) ** 0.5).float()
        return self.forward(history / scale.clamp_min(torch.finfo().tiny)) * scale

    def predict(self, history: Tensor | np.ndarray) -> Tensor:
        """Complex ``[batch, time, block, tx, rx]`` to ``[batch, horizon, block, tx, rx]``.

        It uses the last ``window`` snapshots, and answers in their units and on their device.
        """
        history = recent = self._checked(history)
        if history.shape[0] == 0:
            return history.new_empty((0, self.horizon, *history.shape[2:]), dtype=torch.complex64)
        if history.shape[1] > self.window:
            recent = history[:, -self.window :]
        with torch.no_grad():
            future = self._answer(
                torch.view_as_real(recent.to(self.device, torch.complex64).resolve_conj())
            )
        return torch.view_as_complex(future.contiguous()).to(history.device)

    def _answer(self, samples: Tensor) -> Tensor:
        if not math.isfinite(samples.sum(dtype=torch.float64)):
            bad = int((~samples.flatten(1).isfinite().all(1)).nonzero()[0])
            raise ValueError(f"history must be finite, but item {bad} has a NaN or an infinity")
        count = max(VALUES_PER_PASS * len(samples) // samples.numel(), 1)
        if len(samples) <= count:
            return self(samples)
        return torch.cat([self(part) for part in samples.split(count)])

    def _checked(self, history: Tensor | np.ndarray) -> Tensor:
        if isinstance(history, np.ndarray) and history.dtype.kind == "c":
            history = torch.from_numpy(history.astype(np.complex64, order="C"))
        if not isinstance(history, Tensor) or not history.is_complex():
            found = getattr(history, "dtype", type(history).__name__)
            raise TypeError(f"history must be a complex tensor or array, got {found}")
        shape = history.shape
        if (
            len(shape) != 5
            or shape[1] < self.window
            or 0 in shape[2:]
            or shape[3:] != (self.antennas or shape[3:])
        ):
            tx, rx = self.antennas or ("tx", "rx")
            raise ValueError(
                f"history must be [batch, time, block, {tx}, {rx}] with at least {self.window} "
                f"snapshots, got {list(shape)}"
            )
        return history
