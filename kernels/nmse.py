"""Per-sample ``‖prediction − target‖² / ‖target‖²`` and its gradients.

In float32 the forward pass moves 8 bytes per element and the backward pass 12. A program takes a
tile of samples. Samples too few to fill the device are cut into segments, whose sums a second
kernel joins.

``stats`` holds each sample's loss, then each sample's ``1 / ‖target‖`` (0 if it has no NMSE), then
the number of samples that count.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048
PROGRAMS_TO_FILL_DEVICE = 1024
# Above this, whatever underflowed on the way to a float32 sum of squares is below its last digit.
SMALLEST = tl.constexpr(2.0**-96)
LARGEST = tl.constexpr(3.4e38)


@triton.jit
def _sum_squares(
    prediction: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    samples: tl.int64,
    width: tl.int64,
    begin: int,
    end: int,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    error = tl.zeros((ROWS, COLUMNS), DTYPE)
    energy = tl.zeros((ROWS, COLUMNS), DTYPE)
    for tile in range(begin, end):
        columns = tl.cast(tile, tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
        at = rows[:, None] * width + columns[None, :]
        inside = (rows < samples)[:, None] & (columns < width)[None, :]
        truth = tl.load(target + at, inside, 0.0).to(tl.float32).to(DTYPE)
        miss = tl.load(prediction + at, inside, 0.0).to(tl.float32).to(DTYPE) - truth
        error += miss * miss
        energy += truth * truth
    return tl.sum(error, 1).to(tl.float64), tl.sum(energy, 1).to(tl.float64)


@triton.jit
def _store_stats(
    stats: tl.tensor, rows: tl.tensor, samples: tl.int64, error: tl.tensor, energy: tl.tensor
) -> None:
    counted = energy != 0
    energy = tl.where(counted, energy, 1.0)
    inverse = 1 / tl.sqrt(energy)
    inverse = tl.where(inverse > LARGEST, LARGEST, inverse)
    inverse = tl.where(inverse == 0, error / energy, inverse)  # An infinite target gives NaN.
    tl.store(stats + rows, tl.where(counted, error / energy, 0.0), rows < samples)
    tl.store(stats + samples + rows, tl.where(counted, inverse, 0.0), rows < samples)


@triton.jit
def measure_kernel(
    prediction: tl.tensor,
    target: tl.tensor,
    stats: tl.tensor,
    partial: tl.tensor,
    samples: tl.int64,
    width: tl.int64,
    tiles_per_segment: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    begin = tl.program_id(1) * tiles_per_segment
    end = begin + tiles_per_segment
    error, energy = _sum_squares(
        prediction, target, rows, samples, width, begin, end, tl.float32, ROWS, COLUMNS
    )
    safe = (error >= SMALLEST) & (energy >= SMALLEST) & (error + energy <= LARGEST)
    if tl.sum(((rows < samples) & ~safe).to(tl.int32)) > 0:
        error, energy = _sum_squares(
            prediction, target, rows, samples, width, begin, end, tl.float64, ROWS, COLUMNS
        )
    if partial is None:
        _store_stats(stats, rows, samples, error, energy)
    else:
        at = 2 * (rows * tl.num_programs(1) + tl.program_id(1))
        tl.store(partial + at, error, rows < samples)
        tl.store(partial + at + 1, energy, rows < samples)


@triton.jit
def join_kernel(
    partial: tl.tensor, stats: tl.tensor, samples: tl.int64, segments: int, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    segment = tl.arange(0, BLOCK)
    at = 2 * (row * segments + segment)
    error = tl.sum(tl.load(partial + at, segment < segments, 0.0))
    energy = tl.sum(tl.load(partial + at + 1, segment < segments, 0.0))
    _store_stats(stats, row, samples, error, energy)


@triton.jit
def total_kernel(
    stats: tl.tensor, total: tl.tensor, samples: tl.int64, MEAN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    losses = tl.zeros((BLOCK,), tl.float64)
    counted = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, samples, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        losses += tl.load(stats + rows, rows < samples, 0.0).to(tl.float64)
        counted += (tl.load(stats + samples + rows, rows < samples, 0.0) != 0).to(tl.int32)
    count = tl.maximum(tl.sum(counted), 1).to(tl.float64)
    tl.store(stats + samples + samples, count)
    tl.store(total, tl.sum(losses) / count if MEAN else tl.sum(losses))


@triton.jit
def backward_kernel(
    prediction: tl.tensor,
    target: tl.tensor,
    stats: tl.tensor,
    upstream: tl.tensor,
    grad_prediction: tl.tensor,
    grad_target: tl.tensor,
    samples: tl.int64,
    width: tl.int64,
    upstream_stride: tl.int64,
    tiles: int,
    MEAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    rows = program // tiles * ROWS + tl.arange(0, ROWS)[:, None]
    columns = program % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at = rows * width + columns
    inside = (rows < samples) & (columns < width)
    weight = 4 * tl.load(upstream + rows * upstream_stride, rows < samples, 0.0)
    if MEAN:
        weight /= tl.load(stats + samples + samples)
    inverse = tl.load(stats + samples + rows, rows < samples, 0.0)
    # Halving first, and applying 1 / ‖target‖ twice, keeps every step inside float32's range.
    half_truth = 0.5 * tl.load(target + at, inside, 0.0).to(tl.float32)
    half_miss = 0.5 * tl.load(prediction + at, inside, 0.0).to(tl.float32) - half_truth
    slope = half_miss * inverse * weight * inverse
    if grad_prediction is not None:
        tl.store(grad_prediction + at, tl.where(inverse != 0, slope, 0.0), inside)
    if grad_target is not None:
        loss = tl.load(stats + rows, rows < samples, 0.0)
        slope += half_truth * inverse * (weight * loss) * inverse
        tl.store(grad_target + at, tl.where(inverse != 0, -slope, 0.0), inside)


def _tiling(target: Tensor) -> tuple[int, int, int, int]:
    """Samples, elements in each, and a tile's rows and columns."""
    samples = target.shape[0]
    width = target.numel() // max(samples, 1)
    columns = min(triton.next_power_of_2(max(width, 1)), TILE)
    while columns > 128 and -width % columns > width // 8:  # Narrower tiles leave fewer lanes idle.
        columns //= 2
    return samples, width, min(TILE // columns, 256), columns


def forward(prediction: Tensor, target: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    samples, width, rows, columns = _tiling(target)
    stats = target.new_empty(2 * samples + 1, dtype=torch.float32)
    programs, tiles = triton.cdiv(samples, rows), max(triton.cdiv(width, columns), 1)
    per_segment = max(triton.cdiv(tiles, triton.cdiv(PROGRAMS_TO_FILL_DEVICE, programs or 1)), 8)
    segments = triton.cdiv(tiles, per_segment)
    partial = stats.new_empty(2 * samples * segments, dtype=torch.float64) if segments > 1 else None
    with torch.cuda.device_of(target):
        measure_kernel[programs, segments](
            prediction,
            target,
            stats,
            partial,
            samples,
            width,
            min(per_segment, tiles),
            rows,
            columns,
            num_warps=8,
            enable_fp_fusion=True,
        )
        if partial is not None:
            join_kernel[(samples,)](
                partial, stats, samples, segments, PROGRAMS_TO_FILL_DEVICE, enable_fp_fusion=True
            )
        if reduction == "none":
            return stats[:samples].clone(), stats
        total = stats.new_empty(())
        total_kernel[(1,)](
            stats, total, samples, reduction == "mean", 4096, num_warps=16, enable_fp_fusion=True
        )
    return total, stats


def backward(
    prediction: Tensor,
    target: Tensor,
    stats: Tensor,
    upstream: Tensor,
    mean: bool,
    grad_prediction: Tensor | None,
    grad_target: Tensor | None,
) -> None:
    samples, width, rows, columns = _tiling(target)
    tiles = triton.cdiv(width, columns)
    with torch.cuda.device_of(target):
        backward_kernel[(triton.cdiv(samples, rows) * tiles,)](
            prediction,
            target,
            stats,
            upstream,
            grad_prediction,
            grad_target,
            samples,
            width,
            upstream.stride(0) if upstream.ndim else 0,
            tiles,
            mean,
            rows,
            columns,
            num_warps=8,
            enable_fp_fusion=True,
        )
