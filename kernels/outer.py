"""The sum of a weight's squared per-sample gradients, at the flops of its ordinary gradient.

A program forms one tile of each sample's gradient in registers, squares it and adds it up. Where
the tiles are too few to fill the device, programs also share out the samples.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS_TO_FILL_DEVICE = 512
STEPS = 16


@triton.jit
def squared_outer_kernel(
    left: tl.tensor,
    right: tl.tensor,
    result: tl.tensor,
    left_strides: tl.tuple,
    right_strides: tl.tuple,
    samples: int,
    steps: int,
    rows: int,
    columns: int,
    share: int,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    part = tl.program_id(1).to(tl.int64)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for sample in range(part * share, tl.minimum(part * share + share, samples)):
        lefts = left + sample * left_strides[0] + row * left_strides[2]
        rights = right + sample * right_strides[0] + column * right_strides[2]
        gradient = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, steps, STEPS):
            step = (first + tl.arange(0, STEPS)).to(tl.int64)
            a = tl.load(
                lefts + step[None, :] * left_strides[1], (row < rows) & (step < steps)[None, :], 0.0
            )
            b = tl.load(
                rights + step[:, None] * right_strides[1],
                (column < columns) & (step < steps)[:, None],
                0.0,
            )
            gradient = tl.dot(a, b, gradient, input_precision="ieee")
        squares += gradient * gradient
    to = result + (part * rows + row) * columns + column
    inside = (row < rows) & (column < columns)
    tl.store(to, squares + tl.load(to, inside) if ADD else squares, inside)


def add_squared(result: Tensor, left: Tensor, right: Tensor) -> None:
    samples, steps, rows = left.shape
    columns = right.shape[2]
    if steps == 1:  # The square of a product is the product of the squares.
        result.addmm_(left[:, 0].square().T, right[:, 0].square())
        return
    tile = [min(max(triton.next_power_of_2(size), 16), 64) for size in (rows, columns)]
    tiles = triton.cdiv(rows, tile[0]) * triton.cdiv(columns, tile[1])
    share = max(triton.cdiv(samples, triton.cdiv(PROGRAMS_TO_FILL_DEVICE, tiles)), 4)
    parts = triton.cdiv(samples, share)
    target = result if parts == 1 else result.new_empty((parts, rows, columns))
    with torch.cuda.device_of(result):
        squared_outer_kernel[tiles, parts](
            left,
            right,
            target,
            left.stride(),
            right.stride(),
            samples,
            steps,
            rows,
            columns,
            share,
            parts == 1,
            *tile,
            STEPS,
            num_warps=8,
            num_stages=2,
            enable_fp_fusion=True,
        )
    if parts > 1:
        result += target.sum(0)
