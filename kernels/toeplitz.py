"""Levinson's recursion in float64, for a tile of systems and one right-hand side of each.

Vectors stay in registers, as ``[system, element]`` tiles of real and imaginary parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _load(at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return tl.load(at, mask, 0.0).to(tl.float64), tl.load(at + 1, mask, 0.0).to(tl.float64)


@triton.jit
def _times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def _dot(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    product = _times(a, b)
    return tl.sum(product[0], 1)[:, None], tl.sum(product[1], 1)[:, None]


@triton.jit
def _mirrored(x: tl.tuple, j: tl.tensor, order: tl.tensor) -> tl.tuple:
    """``conj(x[order − j])``, and 0 past ``order``."""
    at = tl.broadcast_to(tl.maximum(order - j, 0), x[0].shape)
    re, im = tl.gather(x[0], at, 1), tl.gather(x[1], at, 1)
    return tl.where(j <= order, re, 0.0), tl.where(j <= order, -im, 0.0)


@triton.jit
def levinson_kernel(
    columns: tl.tensor,
    b: tl.tensor,
    x: tl.tensor,
    count: tl.int64,
    size: int,
    SYSTEMS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    system = tl.program_id(0).to(tl.int64) * SYSTEMS + tl.arange(0, SYSTEMS)[:, None]
    system = tl.minimum(system, count - 1)  # Spare lanes repeat the last one.
    j = tl.arange(0, SIZE)[None, :]
    column, side = (
        columns + 2 * size * system,
        2 * size * (system * tl.num_programs(1) + tl.program_id(1)),
    )
    zero = tl.zeros((SYSTEMS, SIZE), tl.float64)
    filter, found = (tl.where(j == 0, 1.0, zero), zero), (zero, zero)
    error = tl.load(column).to(tl.float64)
    for order in range(size):
        row = _load(column + 2 * (order - j), j < order)
        reflection = _dot(row, filter)
        reflection = (reflection[0] / error, reflection[1] / error)
        change = _times(reflection, _mirrored(filter, j, order))
        filter = (filter[0] - change[0], filter[1] - change[1])
        error *= 1 - reflection[0] * reflection[0] - reflection[1] * reflection[1]
        wanted, reached = _load(b + side + 2 * order, system >= 0), _dot(row, found)
        step = ((wanted[0] - reached[0]) / error, (wanted[1] - reached[1]) / error)
        change = _times(step, _mirrored(filter, j, order))
        found = (found[0] + change[0], found[1] + change[1])
    tl.store(x + side + 2 * j, found[0], j < size)
    tl.store(x + side + 2 * j + 1, found[1], j < size)


def solve(columns: Tensor, b: Tensor, x: Tensor) -> None:
    size = columns.shape[-1]
    count, padded = columns.numel() // size, max(triton.next_power_of_2(size), 2)
    systems = max(256 // padded, 1)
    with torch.cuda.device_of(x):
        levinson_kernel[triton.cdiv(count, systems), b.shape[-2]](
            *map(torch.view_as_real, (columns, b, x)),
            count,
            size,
            systems,
            padded,
            enable_fp_fusion=True,
        )
