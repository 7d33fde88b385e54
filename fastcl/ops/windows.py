"""Noisy, scaled windows of a complex series."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastcl.ops import random
from fastcl.ops.backend import backend_for, cpp, triton


class Series(NamedTuple):
    values: Tensor  # float32 [time, channels, width, 2], dense.
    starts: Tensor  # int64, each at least window + horizon before the end.
    window: int
    horizon: int
    state: Tensor  # int64: the seed, and how many windows have been drawn.


def cut(
    series: Series, first: int | None, count: int, snr: tuple[float, float] | None
) -> tuple[Tensor, Tensor]:
    """Windows ``first`` to ``first + count`` or, with no ``first``, the next random ones."""
    values, starts, window, horizon, state = series
    kernels = backend_for(values)
    if kernels == "torch":
        history, future = reference(series, first, count, snr)
    else:
        history = values.new_empty((count, window, *values.shape[2:]))
        future = values.new_empty((count, horizon, *values.shape[2:]))
    if kernels == "triton":
        triton("windows").cut(values, starts, state, first, snr, history, future)
    elif kernels == "cpp":
        seed, drawn = state.tolist()
        layout = (values.data_ptr(), values.shape[1], 2 * values.shape[2])
        cpp().cut_windows(
            (*layout, starts.data_ptr(), starts.shape[0], window, horizon, seed),
            drawn if first is None else first,
            count,
            first is None,
            *(snr or (torch.inf, torch.inf)),
            history.data_ptr(),
            future.data_ptr(),
            torch.get_num_threads(),
        )
    if first is None:
        state[1:].add_(count)
    return history, future


def reference(
    series: Series, first: int | None, count: int, snr: tuple[float, float] | None
) -> tuple[Tensor, Tensor]:
    values, starts, window, horizon, (seed, drawn) = series
    channels, device = values.shape[1], values.device
    items = torch.arange(count, device=device) + (drawn if first is None else first)
    high, low, level, _ = random.philox(seed, items, 0)
    index = random.below(high, low, len(starts) * channels) if first is None else items
    times = starts[index // channels, None] + torch.arange(window + horizon, device=device)
    cuts = values[times, index[:, None] % channels]
    peak = cuts[:, :window].abs().amax((1, 2, 3), keepdim=True)
    history, future = (cuts / peak.clamp_min(torch.finfo().tiny)).split([window, horizon], 1)
    if snr is not None:
        size = history.shape[1:].numel()
        words = random.philox(seed, items[:, None], 1, torch.arange(-(-size // 4), device=device))
        noise = torch.cat(random.normals(*words[:2]) + random.normals(*words[2:]), 1)[:, :size]
        decibels = snr[0] + (snr[1] - snr[0]) * random.uniform(level)
        deviation = (history.square().mean((1, 2, 3)) * 10 ** (-decibels / 10)).sqrt()
        history = history + (deviation[:, None] * noise).view_as(history)
    power = 2 * history.square().mean((1, 2, 3), keepdim=True)
    gain = torch.where(power == 0, 0, power.rsqrt())
    return history * gain, torch.where(power == 0, 0, future * gain)
