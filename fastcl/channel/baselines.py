"""Classical predictors."""

import torch
from torch import Tensor

from fastcl import checks
from fastcl.channel.forecaster import Forecaster
from fastcl.channel.modes import as_complex, as_real, modes_of, temporal_gram
from fastcl.channel.windows import Windows

MODES_PER_PASS = 2048  # Each has a covariance of a few kB, and together they stay in the cache.


class LastSnapshot(Forecaster):
    """Repeats the last snapshot."""

    def forward(self, history: Tensor) -> Tensor:
        return history[:, -1:].expand(-1, self.horizon, *history.shape[2:])


class LeastSquares(Forecaster):
    """Forward-backward autoregression, with one set of coefficients for all of a window."""

    def __init__(self, order: int = 8, window: int = 16, horizon: int = 1) -> None:
        super().__init__(window, horizon)
        self.order = checks.integer("order", order, 1, window - 1)

    def forward(self, history: Tensor) -> Tensor:
        series = as_complex(history).movedim(1, 3)
        covariance = temporal_gram(series.flatten(1, 2), self.order + 1)[:, None, None]
        return as_real(self._extend(series, covariance).movedim(3, 1), history)

    def _extend(self, series: Tensor, covariance: Tensor) -> Tensor:
        """Predicts step after step, given the covariance of the last few steps and the next.

        It overwrites the covariance's diagonal.
        """
        past = covariance[..., :-1, :-1]
        past.diagonal(0, -2, -1).add_(1e-9 * past[..., 0, :1].real + 1e-30)
        taps = torch.linalg.solve_ex(past, covariance[..., :-1, -1:])[0][..., 0].conj()
        for _ in range(self.horizon):
            series = torch.cat([series, (taps * series[..., -self.order :]).sum(-1, True)], -1)
        return series[..., -self.horizon :].to(torch.complex64)


class ModeWiseWiener(LeastSquares):
    """A Wiener filter for each pair of a block mode and an antenna mode, from the window alone."""

    def forward(self, history: Tensor) -> Tensor:
        count = max(MODES_PER_PASS // history.shape[2:5].numel(), 1)
        return torch.cat([self._filter(part) for part in history.split(count)])

    def _filter(self, history: Tensor) -> Tensor:
        modes = modes_of(as_complex(history))
        series, length = modes.series, self.order + 1
        pooled = temporal_gram(series.flatten(1, 2), length)[:, None, None]
        smallest = torch.linalg.eigvalsh(pooled)[..., : min(3, self.order), None]
        noise = smallest.mean(3, keepdim=True).clamp_min(0)
        by_antenna = _signal_shape(temporal_gram(series.transpose(1, 2), length)[:, None], noise)
        by_block = _signal_shape(temporal_gram(series, length)[:, :, None], noise)
        blend = 0.5 * _signal_shape(pooled, noise) + 0.25 * by_antenna + 0.25 * by_block
        covariance = blend.contiguous()
        power = (series.abs().square().mean(3)[..., None, None] - noise).clamp_min(0)
        torch.view_as_real(covariance).flatten(-2).mul_(power)
        covariance.diagonal(0, -2, -1).add_(noise[..., 0])
        return as_real(modes.restore(self._extend(series, covariance)), history)


class CellWiener(Forecaster):
    """The Wiener filter of a cell's own Doppler statistics, at each window's most likely SNR.

    Args:
        training: The cell's training windows, whose clean values give the statistics.
        order: How many of the window's last snapshots the filter uses; by default, all.
    """

    def __init__(self, training: Windows, order: int | None = None) -> None:
        super().__init__(training.window, training.horizon)
        self.order = checks.integer("order", order or self.window, 1, self.window)
        count = max(2**16 // torch.Size(training.snapshot).numel(), 64)
        clean = as_complex(torch.cat(training.draw(count, None), 1))
        gram = temporal_gram(clean.movedim(1, 3).flatten(0, 2), clean.shape[1])
        self.covariance = gram / gram.diagonal().real.mean()
        self.device = gram.device

    def forward(self, history: Tensor) -> Tensor:
        series = as_complex(history).movedim(1, 3).flatten(1, 2).to(torch.complex128)
        steps, covariance = self.window, self.covariance
        values, vectors = torch.linalg.eigh(covariance[:steps, :steps])
        energies = (series @ vectors.conj()).abs().square().mean(1)
        noises = torch.logspace(-6, 1, 29, device=self.device)
        spreads = values.clamp_min(0) + noises[:, None]
        misfit = (energies @ (1 / spreads).T).log() + spreads.log().mean(1)
        used = slice(steps - self.order, steps)
        noisy = covariance[used, used] + noises[:, None, None] * torch.eye(
            self.order, device=self.device
        )
        filters = covariance[steps:, used] @ torch.linalg.inv(noisy)
        future = filters[misfit.argmin(1)] @ series[..., used].mT
        return as_real(future.unflatten(2, (history.shape[2], -1)), history)


def _signal_shape(gram: Tensor, noise: Tensor) -> Tensor:
    """Without its noise, positive semi-definite, and of unit mean power."""
    values, vectors = torch.linalg.eigh(gram)
    values = (values - noise[..., 0]).clamp_min(0)
    values = values / values.mean(-1, keepdim=True).clamp_min(1e-30)
    return (vectors * values[..., None, :]) @ vectors.mH
