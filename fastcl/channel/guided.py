"""The guided head: a Wiener filter for each spatial mode, whose Doppler spectrum is learned.

The spectra start from Capon's estimate for the whole window, and ``fastcl.nn.LearnedWiener``
refines them. The backbone reads the window's eigenvalues, and steers that and the noise level.

Nothing that is learned sees gain, common phase, or the order of antennas and blocks.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

import fastcl
from fastcl.channel.modes import as_complex, as_real, modes_of, temporal_gram

FEATURES, CONTEXT = 6, 32
NOISE_FLOOR = 1e-4  # The least noise assumed, relative to the window's power.


class Guided(nn.Module):
    def __init__(self, backbone: nn.Module, window: int, horizon: int) -> None:
        super().__init__()
        self.backbone, self.horizon = backbone, horizon
        self.start = nn.Linear(CONTEXT, 2)
        self.filters = fastcl.nn.LearnedWiener(window, horizon, CONTEXT)
        self.bins = self.filters.bins
        nn.init.zeros_(self.start.weight)
        nn.init.zeros_(self.start.bias)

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
            return modes.restore(self.filters(series, log_spectrum, log_noise, context)) * scale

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


def _power(values: Tensor) -> Tensor:
    return values.real.square() + values.imag.square()
