"""The guided head: a Wiener filter for each spatial mode, whose Doppler spectrum is learned.

The spectra start from Capon's estimate for the whole window. Each round then solves the filters,
compares the energy found at each frequency with what the spectrum led them to expect, and moves the
spectrum by a mix of that evidence: the mode's own, its antenna mode's, its block mode's and the
window's. The backbone reads the window's eigenvalues and steers the mix and the noise level.

Nothing that is learned sees gain, common phase, or the order of antennas and blocks.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastcl import toeplitz_solve
from fastcl.channel.modes import as_complex, as_real, modes_of, temporal_gram

ROUNDS, BINS_PER_STEP = 3, 4
FEATURES, CONTEXT, HIDDEN = 6, 32, 32
# The least noise assumed, relative to the window's power and to a mode's. The second keeps each
# float32 covariance positive definite.
NOISE_FLOOR, MODE_FLOOR = 1e-4, 1e-5
TINY = 1e-4
# Untrained, a round is a damped maximum-likelihood update. These weigh the nine terms of
# Round.forward, then the mode's level, a constant, and the noise.
FIRST_SHARES = (0.15, 0.25, 0.25, 0.3, 0, 0, 0, 0, 0, 0.3, 0, 0.5)


class Fit(NamedTuple):
    """How well the spectra explain the series. ``found / expected`` is 1 where they do."""

    found: Tensor  # [batch, block mode, antenna mode, bin]
    expected: Tensor
    noise_ratio: Tensor  # The logarithm of the same ratio for the noise, for each mode.


class Guided(nn.Module):
    to_lags: Tensor
    to_bins: Tensor

    def __init__(self, backbone: nn.Module, window: int, horizon: int) -> None:
        super().__init__()
        self.backbone, self.window, self.horizon = backbone, window, horizon
        self.bins = BINS_PER_STEP * window
        self.start = nn.Linear(CONTEXT, 2)
        self.rounds = nn.ModuleList(Round(self.bins) for _ in range(ROUNDS))
        nn.init.zeros_(self.start.weight)
        nn.init.zeros_(self.start.bias)
        lags = torch.arange(window + horizon, dtype=torch.float64)
        waves = torch.exp(2j * math.pi * torch.arange(self.bins)[:, None] * lags / self.bins)
        self.register_buffer(
            "to_lags", torch.view_as_real(waves).flatten(1).float() / self.bins, False
        )
        # From interleaved samples to the real parts of their transform, and to the imaginary ones.
        cosine, sine = waves[:, :window].real.T, waves[:, :window].imag.T
        parts = [torch.stack(pair, 1).flatten(0, 1) for pair in ((cosine, sine), (-sine, cosine))]
        self.register_buffer("to_bins", torch.stack(parts).float(), False)

    def forward(self, history: Tensor) -> Tensor:
        window = as_complex(history)
        blocks = window.shape[2]
        if not self.training or blocks == 1:
            return as_real(self.predict(window), history)
        # So that one block is learned as well as many, some samples go block by block. A noisy
        # value's sign picks them, which gives the same choice however the batch is split.
        apart = history.flatten(1)[:, 0] > 0
        future = window.new_zeros(len(window), self.horizon, *window.shape[2:])
        if not apart.all():
            future[~apart] = self.predict(window[~apart])
        if apart.any():
            single = self.predict(window[apart].transpose(1, 2).flatten(0, 1).unsqueeze(2))
            future[apart] = single[:, :, 0].unflatten(0, (-1, blocks)).transpose(1, 2)
        return as_real(future, history)

    def predict(self, window: Tensor) -> Tensor:
        """Complex ``[batch, time, block, antenna]`` to the same for the horizon."""
        scale = _power(window).mean((1, 2, 3), keepdim=True).sqrt()
        modes = modes_of(window / scale.clamp_min(1e-15))
        series = modes.series.contiguous()
        power = _power(series).mean(3, keepdim=True)
        features, noise, capon = self._survey(series, power)
        context = self.backbone(features)
        with torch.autocast(window.device.type, enabled=False):
            offsets = self.start(context)[:, :, None, None, None]
            log_noise = noise.log() + offsets[:, 0]
            shape = (capon.log() * (1 + offsets[:, 1])).log_softmax(3) + math.log(self.bins)
            log_spectrum = shape + torch.maximum(power - noise, 0.1 * noise).log()
            first = torch.zeros_like(series)
            first[..., 0] = 1
            sides = torch.stack([series, first], 3)
            for refine in self.rounds:
                fit = self._fit(sides, log_spectrum, log_noise)
                log_spectrum, log_noise = refine(log_spectrum, log_noise, fit, power, context)
            spectrum = log_spectrum.exp()
            lags, column, _ = self._covariance(spectrum, log_noise)
            weights = toeplitz_solve(column, series.unsqueeze(3))
            future = (lags[..., 1:].unfold(3, self.window, 1) * weights.flip(4)).sum(4)
            return modes.restore(future) * scale

    def _survey(self, series: Tensor, power: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The backbone's input, a first noise power, and Capon's spectrum above that noise."""
        _, blocks, antennas, steps = series.shape
        count = blocks * antennas
        length = max(min(steps * 13 // 16, count * (steps + 1) // (count + 1)), 1)
        values, vectors = torch.linalg.eigh(temporal_gram(series.flatten(1, 2), length))
        values = values.float().clamp_min(NOISE_FLOOR)
        noise = values[:, : max(length // 4, 1)].mean(1)[:, None, None, None]
        gains = _power(torch.fft.fft(vectors.mT.to(series.dtype), self.bins))
        capon = (length / (gains / values[..., None]).sum(1))[:, None, None]
        capon = torch.maximum(capon - 0.7 * noise, 0.1 * noise)
        profiles = [values, power.mean((1, 3)), power.mean((2, 3))]
        profiles = [
            functional.interpolate(p[:, None], steps, mode="linear", align_corners=True)
            for p in profiles
        ]
        levels = (torch.cat(profiles, 1) / noise[..., 0] + 0.01).log() / 4
        sizes = [
            noise[..., 0].log() / 4,
            *(torch.full_like(noise[..., 0], n**-0.5) for n in (blocks, antennas)),
        ]
        return torch.cat([levels, torch.cat(sizes, 1).expand(-1, -1, steps)], 1).mT, noise, capon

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


class Round(nn.Module):
    """One update of the spectra and of the noise level."""

    blur: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.statistics, self.context = nn.Linear(10, HIDDEN), nn.Linear(CONTEXT, HIDDEN)
        shares = nn.Linear(HIDDEN, len(FIRST_SHARES))
        self.mix = nn.Sequential(nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), shares)
        with torch.no_grad():
            shares.weight.zero_()
            shares.bias.copy_(torch.tensor(FIRST_SHARES))
        apart = (torch.arange(bins)[:, None] - torch.arange(bins) + bins // 2) % bins - bins // 2
        blur = (-0.5 * (2 * apart / BINS_PER_STEP) ** 2).softmax(0)
        self.register_buffer("blur", blur, False)

    def forward(
        self, log_spectrum: Tensor, log_noise: Tensor, fit: Fit, power: Tensor, context: Tensor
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
            shape @ self.blur / 4,
            own[0] @ self.blur,
            (window[1] / window[1].mean(3, keepdim=True) + 0.01).log(),
        ]
        updated = log_spectrum + mix[9] * mode[0] + mix[10]
        for share, term in zip(mix, terms, strict=False):
            updated = torch.addcmul(updated, share, term)
        log_noise = log_noise + (mix[11] * fit.noise_ratio).mean((1, 2), keepdim=True)
        return updated.clamp(-25, 20), log_noise.clamp(-12, 3)


def _power(values: Tensor) -> Tensor:
    return values.real.square() + values.imag.square()
