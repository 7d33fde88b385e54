"""Wiener filters whose spectra are refined by learned rounds of maximum likelihood.

Each round solves the filters, compares the energy found at each frequency with what the spectrum
led them to expect, and moves the spectrum by a mix of that evidence: the mode's own, its antenna
mode's, its block mode's and the window's. csrc/wiener*.cpp is the same, fused.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastcl import checks
from fastcl.ops import wiener as ops
from fastcl.ops.toeplitz import toeplitz_solve

ROUNDS, BINS_PER_STEP, HIDDEN = 3, 4, 32
# The least noise assumed, relative to a mode's power. It keeps each float32 covariance positive
# definite.
MODE_FLOOR = 1e-5
TINY = 1e-4
# Untrained, a round is a damped maximum-likelihood update. These weigh the nine terms of
# _Round.forward, then the mode's level, a constant, and the noise.
FIRST_SHARES = (0.15, 0.25, 0.25, 0.3, 0, 0, 0, 0, 0, 0.3, 0, 0.5)


class Fit(NamedTuple):
    """How well the spectra explain the series. ``found / expected`` is 1 where they do."""

    found: Tensor  # [batch, block mode, antenna mode, bin]
    expected: Tensor
    noise_ratio: Tensor  # The logarithm of the same ratio for the noise, for each mode.


class LearnedWiener(nn.Module):
    """Predicts ``horizon`` steps of a grid of complex series, each ``window`` steps long.

    Args:
        context: The width of the vector that steers each sample's rounds.

    Attributes:
        bins: How many frequencies a spectrum has.
    """

    to_lags: Tensor
    to_bins: Tensor
    blur: Tensor

    def __init__(self, window: int, horizon: int, context: int) -> None:
        super().__init__()
        self.window = checks.integer("window", window)
        self.horizon = checks.integer("horizon", horizon)
        self.context = checks.integer("context", context)
        self.bins = bins = BINS_PER_STEP * window
        self.rounds: Any = nn.ModuleList(_Round(context) for _ in range(ROUNDS))
        lags = torch.arange(window + horizon, dtype=torch.float64)
        waves = torch.exp(2j * math.pi * torch.arange(bins)[:, None] * lags / bins)
        self.register_buffer("to_lags", torch.view_as_real(waves).flatten(1).float() / bins, False)
        # From interleaved samples to the real parts of their transform, and to the imaginary ones.
        cosine, sine = waves[:, :window].real.T, waves[:, :window].imag.T
        parts = [torch.stack(pair, 1).flatten(0, 1) for pair in ((cosine, sine), (-sine, cosine))]
        self.register_buffer("to_bins", torch.stack(parts).float(), False)
        apart = (torch.arange(bins)[:, None] - torch.arange(bins) + bins // 2) % bins - bins // 2
        blur = (-0.5 * (2 * apart / BINS_PER_STEP) ** 2).softmax(0)
        self.register_buffer("blur", blur, False)

    def forward(
        self, series: Tensor, log_spectrum: Tensor, log_noise: Tensor, context: Tensor
    ) -> Tensor:
        """The series' next values, ``[batch, block mode, antenna mode, horizon]``.

        Args:
            series: Complex ``[batch, block mode, antenna mode, window]``, of about unit power.
            log_spectrum: A first estimate, with ``bins`` in place of the window.
            log_noise: A first estimate, ``[batch, 1, 1, 1]``.
            context: ``[batch, context]``.
        """
        grid, batch = series.shape[:3], series.shape[:1]
        needed = [
            (*grid, self.window),
            (*grid, self.bins),
            (*batch, 1, 1, 1),
            (*batch, self.context),
        ]
        found = [tuple(tensor.shape) for tensor in (series, log_spectrum, log_noise, context)]
        if found != needed or len(grid) != 3:
            raise ValueError(
                f"series, log_spectrum, log_noise and context must have the shapes {needed}, "
                f"got {found}"
            )
        # The Fisher is taken in eval mode, and is fastest where it can see each layer.
        if self.training or not torch.is_grad_enabled():
            matrices, weights = (
                (self.to_lags, self.to_bins, self.blur),
                [w for refine in self.rounds for w in refine.weights()],
            )
            future = ops.predict(
                series, log_spectrum, log_noise, context, matrices, weights, self.horizon
            )
            if future is not None:
                return future
        power = (series.real.square() + series.imag.square()).mean(3, keepdim=True)
        first = torch.zeros_like(series)
        first[..., 0] = 1
        sides = torch.stack([series, first], 3)
        for refine in self.rounds:
            fit = self._fit(sides, log_spectrum, log_noise)
            log_spectrum, log_noise = refine(
                log_spectrum, log_noise, fit, power, context, self.blur
            )
        lags, column, _ = self._covariance(log_spectrum.exp(), log_noise)
        taps = toeplitz_solve(column, series.unsqueeze(3))
        return (lags[..., 1:].unfold(3, self.window, 1) * taps.flip(4)).sum(4)

    def _covariance(self, spectrum: Tensor, log_noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The signal's autocorrelation, the noisy window's, and the noise power."""
        lags = torch.view_as_complex((spectrum @ self.to_lags).unflatten(3, (-1, 2)))
        noise = log_noise.exp() + MODE_FLOOR * spectrum.mean(3, keepdim=True)
        return lags, lags[..., : self.window] + functional.pad(noise, (0, self.window - 1)), noise

    def _fit(self, sides: Tensor, log_spectrum: Tensor, log_noise: Tensor) -> Fit:
        spectrum = log_spectrum.exp()
        _, column, noise = self._covariance(spectrum, log_noise)
        whitened, inverse = torch.view_as_real(toeplitz_solve(column, sides)).flatten(4).unbind(3)
        # Gohberg and Semencul: the inverse's first column gives the sums along all its diagonals.
        ramp = self.window - 2 * (torch.arange(2 * self.window, device=sides.device) // 2)
        ramped = inverse * (ramp / inverse[..., :1])
        real, imaginary = self.to_bins
        found = torch.addcmul((whitened @ real).square(), *[whitened @ imaginary] * 2)
        expected = torch.addcmul(
            (inverse @ real) * (ramped @ real), inverse @ imaginary, ramped @ imaginary
        )
        trace = (inverse * ramped).sum(3, keepdim=True)
        ratio = (noise * whitened.square().sum(3, keepdim=True) + 0.1) / (noise * trace.abs() + 0.1)
        return Fit(spectrum * found, spectrum * expected.abs(), ratio.log())


class _Round(nn.Module):
    """One update of the spectra and of the noise level."""

    def __init__(self, context: int) -> None:
        super().__init__()
        self.statistics, self.context = (
            nn.Linear(ops.STATISTICS, HIDDEN),
            nn.Linear(context, HIDDEN),
        )
        shares = nn.Linear(HIDDEN, len(FIRST_SHARES))
        self.mix = nn.Sequential(nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), shares)
        with torch.no_grad():
            shares.weight.zero_()
            shares.bias.copy_(torch.tensor(FIRST_SHARES))

    def weights(self) -> list[Tensor]:
        """In the kernel's order. ``parameters()`` takes longer than the kernel does."""
        _, hidden, _, shares = self.mix
        layers: list[Any] = [self.statistics, self.context, hidden, shares]
        return [tensor for layer in layers for tensor in (layer.weight, layer.bias)]

    def forward(
        self,
        log_spectrum: Tensor,
        log_noise: Tensor,
        fit: Fit,
        power: Tensor,
        context: Tensor,
        blur: Tensor,
    ) -> tuple[Tensor, Tensor]:
        def evidence(*axes: int) -> tuple[Tensor, Tensor]:
            found, expected = (t.sum(axes, keepdim=True) if axes else t for t in fit[:2])
            return ((found + 0.05 * expected + TINY) / (1.05 * expected + TINY)).log(), expected

        own, antenna, block, window, mode = (
            evidence(*axes) for axes in ((), (1,), (2,), (1, 2), (3,))
        )
        level = log_spectrum.mean(3, keepdim=True)
        shape = log_spectrum - level
        weight = mode[1] / mode[1].sum((1, 2), keepdim=True)
        common = (shape * weight).sum((1, 2), keepdim=True)
        snr = (power + TINY).log() - log_noise
        freedom = mode[1] / log_spectrum.shape[3]
        pooled_ratio = fit.noise_ratio.mean((1, 2), keepdim=True)
        statistics = [
            snr / 4,
            (power + TINY).log() / 4,
            (level - log_noise) / 4,
            mode[0],
            fit.noise_ratio,
            pooled_ratio,
            (freedom + 0.01).log() / 2,
            *((freedom.sum(axes, keepdim=True) + 0.01).log() / 3 for axes in ((1,), (2,), (1, 2))),
        ]
        hidden = self.statistics(torch.cat(torch.broadcast_tensors(*statistics), 3))
        mix = self.mix(hidden + self.context(context)[:, None, None]).split(1, 3)
        terms = [
            own[0],
            antenna[0],
            block[0],
            window[0],
            shape / 4,
            common / 4,
            shape @ blur / 4,
            own[0] @ blur,
            (window[1] / window[1].mean(3, keepdim=True) + 0.01).log(),
        ]
        updated = log_spectrum + mix[9] * mode[0] + mix[10]
        for share, term in zip(mix, terms, strict=False):
            updated = torch.addcmul(updated, share, term)
        log_noise = log_noise + (mix[11] * fit.noise_ratio).mean((1, 2), keepdim=True)
        return updated.clamp(-25, 20), log_noise.clamp(-12, 3)
