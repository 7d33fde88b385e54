"""Prediction and learning on a stream of noisy snapshots."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcl import Clipped, ReplayBuffer, checks, nmse
from fastcl.channel import storage
from fastcl.channel.baselines import LeastSquares
from fastcl.channel.predictor import Predictor
from fastcl.channel.training import Directory

FORMAT = 1
# The weight of the newest error in each user's running means.
SMOOTHING = 0.1
_STREAM = ("recent", "known", "unbroken", "guesses", "errors")


class OnlinePredictor:
    """Predicts each user's channel, and learns from each snapshot as it arrives.

    The noisy snapshot itself is the target: its noise is independent of the history, so the best
    prediction is still the clean channel's. A replay buffer keeps earlier cells alive with no task
    labels. Each user is served by least squares whenever that has lately done better.

    Args:
        predictor: The starting point, or a run's directory. It is copied.
        lr: Adam's learning rate; 0 freezes the network.
        batch: The most new samples to learn from at each step; as many again are replayed.
        buffer: Replay slots; 0 for none.
        fallback: Whether least squares may stand in.
    """

    def __init__(
        self,
        predictor: Predictor | Directory,
        lr: float = 1e-3,
        batch: int | None = None,
        buffer: int = 2000,
        fallback: bool = True,
        seed: int = 0,
    ) -> None:
        self.predictor = (
            copy.deepcopy(predictor)
            if isinstance(predictor, Predictor)
            else Predictor.load(predictor)
        )
        self.window, self.horizon = self.predictor.window, self.predictor.horizon
        self.lr, self.fallback = checks.number("lr", lr), fallback
        self.batch = checks.integer(
            "batch", (4 if self.predictor.all_blocks else 64) if batch is None else batch
        )
        self.generator = torch.Generator().manual_seed(checks.integer("seed", seed, 0))
        self.buffer = (
            ReplayBuffer(buffer, "reservoir", seed=seed)
            if checks.integer("buffer", buffer, 0)
            else None
        )
        self.optimizer = Clipped(torch.optim.Adam(self.predictor.network.parameters(), lr), 1.0)
        self.recent = self.known = self.unbroken = self.guesses = self.errors = torch.empty(0)

    @property
    def using_network(self) -> Tensor:
        """For each user, whether the network made the last prediction."""
        if self.errors.numel() == 0:
            return torch.empty(0, dtype=torch.bool)
        ahead = self.errors[:, 0] <= self.errors[:, 1] if self.fallback else True
        return (self.known >= self.window) & ahead

    @torch.inference_mode(False)
    def step(self, snapshot: Tensor | np.ndarray | None, handover: bool | Tensor = False) -> Tensor:
        """Takes ``[user, block, tx, rx]`` and predicts ``[user, horizon, block, tx, rx]``.

        ``None`` is a dropped snapshot, and so is a user's that is zero, not finite or a repeat of
        the last: the earlier prediction stands in for it, and nothing is learned from it.
        ``handover`` marks the users, or all, for whom this is a new cell's first snapshot.
        """
        values, moved = self._checked(snapshot, handover)
        if self.recent.numel() == 0:
            self._start(values)
        for state in (self.known, self.unbroken, self.errors, self.guesses):
            state[moved] = 0
        flat = torch.view_as_real(values).flatten(1)
        arrived = (
            flat.isfinite().all(1)
            & flat.any(1)
            & (moved | (values != self.recent[:, -1]).flatten(1).any(1))
        )
        self._judge(values, arrived & (self.unbroken >= self.window))
        stand_in = self._chosen()[:, 0]
        self.recent = self.recent.roll(-1, 1)
        self.recent[:, -1] = torch.where(arrived[:, None, None, None], values, stand_in)
        # After a whole window of stand-ins, nothing is known any more.
        self.unbroken = torch.where(
            arrived, self.unbroken.clamp_min(0) + 1, self.unbroken.clamp_max(0) - 1
        )
        self.known = torch.where(
            self.unbroken > -self.window, self.known + (arrived | (self.known > 0)), 0
        )
        if self.lr:
            self._learn(self.recent[self.unbroken >= self.window + self.horizon])
        self._guess()
        return self._chosen().to(snapshot.device if isinstance(snapshot, Tensor) else "cpu")

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "network": self.predictor.network.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "buffer": None if self.buffer is None else self.buffer.state_dict(),
            "generator": self.generator.get_state(),
            **{name: getattr(self, name).clone() for name in _STREAM},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Into one that was built with the same predictor and options."""
        checks.stored(
            state,
            "an OnlinePredictor",
            FORMAT,
            ("network", "optimizer", "buffer", "generator", *_STREAM),
        )
        shapes = [
            {k: v.shape for k, v in w.items()}
            for w in (state["network"], self.predictor.network.state_dict())
        ]
        span = state["recent"].shape[1:2] or (self.window + self.horizon,)
        if (
            shapes[0] != shapes[1]
            or span != (self.window + self.horizon,)
            or (state["buffer"] is None) != (self.buffer is None)
        ):
            raise ValueError("the state is from an OnlinePredictor with another model or buffer")
        device = self.predictor.device
        if self.buffer is not None:
            self.buffer.load_state_dict(
                state["buffer"] | {"tensors": [t.to(device) for t in state["buffer"]["tensors"]]}
            )
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self.predictor.network.load_state_dict(state["network"])
        self.generator.set_state(state["generator"])
        for name in _STREAM:
            setattr(self, name, state[name].to(device, copy=True))

    def save(self, path: Directory) -> None:
        storage.save(Path(path), self.state_dict())

    def restore(self, path: Directory) -> None:
        self.load_state_dict(storage.restore(Path(path), "an OnlinePredictor", FORMAT, ()))

    def _checked(self, snapshot: Any, handover: bool | Tensor) -> tuple[Tensor, Tensor]:
        started = self.recent.numel() > 0
        if snapshot is None and not started:
            raise ValueError("snapshot must not be None at the first step, which fixes the shape")
        values = (
            torch.zeros_like(self.recent[:, 0]) if snapshot is None else torch.as_tensor(snapshot)
        )
        if not values.is_complex():
            raise TypeError(f"snapshot must be complex, got {values.dtype}")
        needed = (
            self.recent[:, 0].shape
            if started
            else (*values.shape[:2], *(self.predictor.antennas or values.shape[2:]))
        )
        if values.ndim != 4 or values.shape != needed or values.numel() == 0:
            raise ValueError(
                f"snapshot must be [user, block, tx, rx] = {list(needed)}, got {list(values.shape)}"
            )
        moved = torch.as_tensor(handover, device=self.predictor.device)
        if moved.dtype != torch.bool or moved.shape not in ((), values.shape[:1]):
            raise ValueError(
                f"handover must be a bool or {len(values)} of them, "
                f"got {list(moved.shape)} {moved.dtype}"
            )
        return values.detach().to(moved.device, torch.complex64).resolve_conj(), moved.expand(
            len(values)
        )

    def _start(self, values: Tensor) -> None:
        users, *snapshot = values.shape
        self.recent = values.new_zeros(users, self.window + self.horizon, *snapshot)
        self.guesses = values.new_zeros(users, 2, self.horizon, *snapshot)  # Network, classical.
        self.errors = torch.zeros(users, 2, device=values.device)
        self.known, self.unbroken = (
            self.errors.new_zeros(users, dtype=torch.int64) for _ in range(2)
        )

    def _chosen(self) -> Tensor:
        return torch.where(
            self.using_network.view(-1, 1, 1, 1, 1), self.guesses[:, 0], self.guesses[:, 1]
        )

    def _judge(self, values: Tensor, users: Tensor) -> None:
        errors = torch.stack(
            [nmse(self.guesses[users, i, 0], values[users], "none") for i in range(2)], 1
        )
        # In logarithms, so that one unannounced hand-over does not rule for long.
        logs = errors.nan_to_num(1e6).clamp(1e-9, 1e6).log()
        self.errors[users] = torch.lerp(self.errors[users], logs, SMOOTHING)

    def _guess(self) -> None:
        lengths = self.known.clamp_max(self.window)
        for length in lengths.unique().tolist():
            users = lengths == length
            history = self.recent[users, -max(length, 1) :]
            guess = history[:, -1:]
            if length > 1 and (self.fallback or length < self.window):
                guess = LeastSquares(length // 2, length, self.horizon).predict(history)
            self.guesses[users, 1] = guess.nan_to_num(0, 0, 0)
            if length == self.window:
                self.guesses[users, 0] = self.predictor.predict(history).nan_to_num(0, 0, 0)

    @torch.enable_grad()
    def _learn(self, spans: Tensor) -> None:
        samples = torch.view_as_real(spans.clone())
        if not self.predictor.all_blocks:
            samples = samples.transpose(1, 2).flatten(0, 1).unsqueeze(2)
        samples = samples[torch.randperm(len(samples), generator=self.generator)[: self.batch]]
        # A jump in gain is a hand-over or a glitch, and nothing to learn from.
        levels = samples.double().flatten(2).norm(dim=2)
        samples = samples[levels.amax(1) < 30 * levels.amin(1)]
        if len(samples) == 0:
            return
        if self.buffer is not None:
            self.buffer.add(samples)
            samples = torch.cat([samples, *self.buffer.sample(len(samples))[0]])
        history, future = samples.split([self.window, self.horizon], 1)
        self.predictor.network.train()
        errors = nmse(self.predictor(history), future, "none")
        self.predictor.network.eval()
        self.optimizer.zero_grad()
        (errors + 1e-6).log().mean().backward()
        grads = [p.grad for p in self.predictor.network.parameters() if p.grad is not None]
        if torch.nn.utils.get_total_norm(grads).isfinite():
            self.optimizer.step()
