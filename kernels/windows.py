"""Gathers windows of a complex series, adds noise to their history and scales them to unit power.

A program takes one sample. Each value is read from memory once and written once; the passes in
between stay in the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcl.kernels.random import below, normals, philox, uniform


@triton.jit
def _gather(
    source: tl.tensor, at: tl.tensor, mask: tl.tensor, stride: tl.int64, width: int
) -> tl.tensor:
    return tl.load(source + (at // width).to(tl.int64) * stride + at % width, mask, 0.0)


@triton.jit(do_not_specialize=["first", "start_count"])
def windows_kernel(
    values: tl.tensor,
    starts: tl.tensor,
    state: tl.tensor,
    history: tl.tensor,
    future: tl.tensor,
    channels: tl.int64,
    width: int,
    start_count: tl.int64,
    window: int,
    horizon: int,
    first: tl.int64,
    low_snr: float,
    high_snr: float,
    RANDOM: tl.constexpr,
    NOISY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    seed = tl.load(state)
    item = sample + (tl.load(state + 1) if RANDOM else first)
    high, low, level, _ = philox(seed, item, 0, item * 0)
    index = below(high, low, start_count * channels) if RANDOM else item
    stride, size = channels * width, window * width
    source = values + tl.load(starts + index // channels) * stride + index % channels * width
    history += sample * size
    lanes = tl.arange(0, BLOCK)

    peaks = tl.zeros((BLOCK,), tl.float32)
    for i in range(0, size, BLOCK):
        peaks = tl.maximum(
            peaks, tl.abs(_gather(source, i + lanes, i + lanes < size, stride, width))
        )
    # Dividing by the peak first keeps the squares of raw gains in range.
    unit = 1 / tl.maximum(tl.max(peaks), 1.1754944e-38)
    squares = tl.zeros((BLOCK,), tl.float32)
    for i in range(0, size, BLOCK):
        x = unit * _gather(source, i + lanes, i + lanes < size, stride, width)
        tl.store(history + i + lanes, x, i + lanes < size)
        squares += x * x
    energy = tl.sum(squares)
    tl.debug_barrier()

    if NOISY:
        snr = low_snr + (high_snr - low_snr) * uniform(level)
        deviation = tl.sqrt(energy / size * tl.exp(-0.23025850929940457 * snr))
        quarter = (size + 3) // 4
        squares = tl.zeros((BLOCK,), tl.float32)
        for i in range(0, quarter, BLOCK):
            words = philox(seed, item, 1, i + lanes)
            a, b = normals(words[0], words[1])
            c, d = normals(words[2], words[3])
            noise = (a, b, c, d)
            for part in tl.static_range(4):
                at = part * quarter + i + lanes
                inside = (i + lanes < quarter) & (at < size)
                x = tl.where(inside, tl.load(history + at, inside) + deviation * noise[part], 0.0)
                tl.store(history + at, x, inside)
                squares += x * x
        energy = tl.sum(squares)
        tl.debug_barrier()

    gain = tl.where(energy == 0, 0.0, 1 / tl.sqrt(2 * tl.where(energy == 0, 1.0, energy) / size))
    for i in range(0, size, BLOCK):
        inside = i + lanes < size
        tl.store(history + i + lanes, gain * tl.load(history + i + lanes, inside), inside)
    for i in range(0, horizon * width, BLOCK):
        inside = i + lanes < horizon * width
        x = gain * unit * _gather(source, size + i + lanes, inside, stride, width)
        tl.store(future + sample * horizon * width + i + lanes, x, inside)


def cut(
    values: Tensor,
    starts: Tensor,
    state: Tensor,
    first: int | None,
    snr: tuple[float, float] | None,
    history: Tensor,
    future: Tensor,
) -> None:
    count, window = history.shape[:2]
    width = 2 * values.shape[2]
    block = min(max(triton.next_power_of_2(triton.cdiv(window * width, 4)), 32), 512)
    with torch.cuda.device_of(values):
        windows_kernel[(count,)](
            values,
            starts,
            state,
            history,
            future,
            values.shape[1],
            width,
            len(starts),
            window,
            future.shape[1],
            first or 0,
            *(snr or (0.0, 0.0)),
            first is None,
            snr is not None,
            block,
            num_warps=max(block // 128, 1),
            enable_fp_fusion=True,
        )
