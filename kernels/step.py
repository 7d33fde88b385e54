"""An optimizer step under a quadratic penalty, with SI's path integral, for many tensors at once.

Bytes per float32 parameter: Adam with SI 44 (36 before the first consolidation), Adam with EWC 36,
the clipping norm 16, and 24 + 20 for the passes around any other optimizer.

A program takes one block of one row of the table that fastcl/ops/table.py describes.
"""

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

COLUMNS = tl.constexpr(11)
SIZE, OFFSET, PARAMETER, GRAD, IMPORTANCE, ANCHOR, PATH, FIRST, SECOND, THIRD = (
    tl.constexpr(column) for column in range(10)
)


@triton.jit
def _at(row: tl.tensor, COLUMN: tl.constexpr, DTYPE: tl.constexpr, block: tl.tuple) -> tl.tensor:
    offsets, mask = block
    addresses = tl.load(row + COLUMN).to(tl.pointer_type(DTYPE)) + offsets
    if mask is None:  # On the sum, since Triton 3.6 drops a hint on the scalar.
        addresses = tl.multiple_of(addresses, 16)
    return addresses


@triton.jit
def _load(row: tl.tensor, COLUMN: tl.constexpr, DTYPE: tl.constexpr, block: tl.tuple) -> tl.tensor:
    return tl.load(_at(row, COLUMN, DTYPE, block), block[1]).to(tl.float32)


@triton.jit
def _store(
    row: tl.tensor, COLUMN: tl.constexpr, DTYPE: tl.constexpr, block: tl.tuple, value: tl.tensor
) -> tl.tensor:
    """Returns the value as stored."""
    rounded = value.to(DTYPE, fp_downcast_rounding="rtne") if tl.float32 != DTYPE else value
    tl.store(_at(row, COLUMN, DTYPE, block), rounded, block[1])
    return rounded.to(tl.float32)


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """Adam's bias correction, which ``1 − β**t`` in float32 gets only to four digits."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def _adam(
    row: tl.tensor,
    DTYPE: tl.constexpr,
    block: tl.tuple,
    old: tl.tensor,
    gradient: tl.tensor,
    lr: tl.tensor,
    step: tl.tensor,
    settings: tl.tuple,
) -> tl.tensor:
    gain1, gain2, log_beta1, log_beta2, eps, l2, decay = settings
    if l2 != 0:
        gradient += l2 * old
    mean = _load(row, FIRST, DTYPE, block)
    power = _load(row, SECOND, DTYPE, block)
    mean += gain1 * (gradient - mean)
    power = power * (1 - gain2) + gain2 * gradient * gradient
    _store(row, FIRST, DTYPE, block, mean)
    _store(row, SECOND, DTYPE, block, power)
    if tl.load(row + THIRD) != 0:
        peak = _load(row, THIRD, DTYPE, block)
        power = tl.where(peak > power, peak, power)
        _store(row, THIRD, DTYPE, block, power)
    step_size = lr / _one_minus_exp(step * log_beta1)
    unbias = 1 / tl.sqrt_rn(_one_minus_exp(step * log_beta2))
    return old * (1 - lr * decay) - step_size * mean / (tl.sqrt_rn(power) * unbias + eps)


@triton.jit
def _sgd(
    row: tl.tensor,
    DTYPE: tl.constexpr,
    block: tl.tuple,
    old: tl.tensor,
    gradient: tl.tensor,
    lr: tl.tensor,
    settings: tl.tuple,
) -> tl.tensor:
    momentum, gain, l2, nesterov = settings
    if l2 != 0:
        gradient += l2 * old
    if tl.load(row + FIRST) != 0:
        velocity = momentum * _load(row, FIRST, DTYPE, block) + gain * gradient
        _store(row, FIRST, DTYPE, block, velocity)
        gradient = tl.where(nesterov != 0, gradient + momentum * velocity, velocity)
    return old - lr * gradient


@triton.jit
def _integrate(row: tl.tensor, block: tl.tuple, work: tl.tensor) -> None:
    path = _load(row, PATH, tl.float32, block)
    _store(row, PATH, tl.float32, block, path - tl.where(tl.abs(work) < float("inf"), work, 0.0))


@triton.jit
def _step_block(
    row: tl.tensor,
    block: tl.tuple,
    pull: tl.tensor,
    sign: float,
    clip: tl.tensor,
    lr: tl.tensor,
    step: tl.tensor,
    settings: tl.tuple,
    PASS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns the block's squared norm, in the pass that asks for it."""
    squares = 0.0
    old = _load(row, PARAMETER, DTYPE, block)
    data = sign * _load(row, GRAD, DTYPE, block)
    if PASS == "after":
        _integrate(row, block, data * (old - _load(row, SECOND, DTYPE, block)))
    else:
        gradient = data
        if pull != 0:
            importance = _load(row, IMPORTANCE, tl.float32, block)
            gradient += pull * importance * (old - _load(row, ANCHOR, tl.float32, block))
        gradient *= clip
        if PASS == "norm":
            if block[1] is not None:
                gradient = tl.where(block[1], gradient, 0.0)
            squares = tl.sum(gradient * gradient)
        elif PASS == "before" or PASS == "record":
            _store(row, FIRST, DTYPE, block, sign * gradient)
            if PASS == "record":
                _store(row, SECOND, DTYPE, block, old)
        else:
            if PASS == "adam":
                new = _adam(row, DTYPE, block, old, gradient, lr, step, settings)
            else:
                new = _sgd(row, DTYPE, block, old, gradient, lr, settings)
            applied = _store(row, PARAMETER, DTYPE, block, new)
            if tl.load(row + PATH) != 0:
                _integrate(row, block, data * (applied - old))
    return squares


@triton.jit
def _find_block(table: tl.tensor, count: int, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's row, as an index and as a pointer, and its first element there."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * COLUMNS + OFFSET) <= start
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    row = table + low * COLUMNS
    return low, row, start - tl.load(row + OFFSET)


@triton.jit(do_not_specialize=["count"])
def memory_kernel(
    table: tl.tensor,
    count: int,
    damping: float,
    sums: tl.tensor,
    PASS: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The penalty's value, and SI's hand-over, as csrc/step.h describes them."""
    _, row, start = _find_block(table, count, BLOCK)
    offsets = start + tl.arange(0, BLOCK)
    block = (offsets, offsets < tl.load(row + SIZE))
    weight = _load(row, PARAMETER, DTYPE, block)
    importance = _load(row, IMPORTANCE, tl.float32, block)
    distance = weight - _load(row, ANCHOR, tl.float32, block)
    if PASS == "quadratic":
        terms = distance * distance * importance
    else:
        path = _load(row, PATH, tl.float32, block)
        importance += tl.where(path <= 0, 0.0, path / (distance * distance + damping))
        if PASS == "commit":
            _store(row, IMPORTANCE, tl.float32, block, importance)
            _store(row, ANCHOR, tl.float32, block, weight)
            _store(row, PATH, tl.float32, block, tl.zeros_like(path))
        terms = weight * 0 + importance * 0
    tl.store(sums + tl.program_id(0), tl.sum(tl.where(block[1], terms, 0.0)))


@triton.jit(do_not_specialize=["count"])
def step_kernel(
    table: tl.tensor,
    count: int,
    pull: float,
    sign: float,
    consolidated: tl.tensor,
    squared_norm: tl.tensor,
    max_norm: float,
    lr: float,
    device_lr: tl.tensor,
    steps: tl.tensor,
    settings: tl.tuple,
    squares: tl.tensor,
    PASS: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, row, start = _find_block(table, count, BLOCK)
    start = tl.multiple_of(start, BLOCK)
    size = tl.load(row + SIZE)

    pull = tl.where(tl.load(consolidated) != 0, pull, 0.0)
    clip = 1.0
    if squared_norm is not None:
        clip = max_norm / (tl.sqrt_rn(tl.load(squared_norm).to(tl.float32)) + 1e-6)
        clip = tl.where(clip > 1, 1.0, clip)
    if device_lr is not None:
        lr = tl.load(device_lr).to(tl.float32)
    step = 0.0 if steps is None else tl.load(steps + index)

    addresses = tl.load(row + PARAMETER)
    for column in tl.static_range(GRAD, THIRD + 1):
        addresses |= tl.load(row + column)
    # Only a block with no mask and known alignment gets 128-bit loads.
    if (start + BLOCK <= size) & (addresses % 16 == 0):
        whole = (start + tl.arange(0, BLOCK), None)
        total = _step_block(row, whole, pull, sign, clip, lr, step, settings, PASS, DTYPE)
    else:
        total = 0.0
        # One element a thread, or this rare branch would set the whole kernel's register count.
        for first in range(start, tl.minimum(start + BLOCK, size), 128):
            offsets = first + tl.arange(0, 128)
            part = (offsets, offsets < size)
            total += _step_block(row, part, pull, sign, clip, lr, step, settings, PASS, DTYPE)
    if PASS == "norm":
        tl.store(squares + tl.program_id(0), total)


def _upload(values: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Copies without waiting. Returns the copy, and the host memory that it is read from."""
    staged = values.pin_memory() if device.type == "cuda" else values.clone()
    return staged.to(device, non_blocking=True), staged


class Launcher:
    """Runs the passes on one table, and keeps the device's copy of it up to date."""

    # A CUDA graph reads these host buffers at each replay, and nothing tells us when it is gone.
    _captured: list[Tensor] = []  # noqa: RUF012

    def __init__(
        self, rows: np.ndarray, blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._rows, self._blocks, self._dtype, self._device = rows, blocks, DTYPES[dtype], device
        self._uploaded: tuple[bytes, Tensor] | None = None

    def squared_norm(self, objective: Any) -> Tensor:
        squares = torch.empty(self._blocks, dtype=torch.float32, device=self._device)
        self._launch("norm", objective, squares=squares)
        return squares.sum(dtype=torch.float64)

    def adam_step(
        self,
        objective: Any,
        steps: list[Tensor],
        lr: float | Tensor,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        decoupled: bool,
    ) -> None:
        torch._foreach_add_(steps, 1)
        counts = torch.stack(steps)
        if counts.device != self._device:
            self._refuse_capture()
            counts, _ = _upload(counts, self._device)
        logs = (math.log(max(beta, 1e-30)) for beta in (beta1, beta2))
        decays = (0, weight_decay) if decoupled else (weight_decay, 0)
        self._launch("adam", objective, lr, (1 - beta1, 1 - beta2, *logs, eps, *decays), counts)

    def sgd_step(
        self,
        objective: Any,
        lr: float | Tensor,
        momentum: float,
        dampening: float,
        weight_decay: float,
        nesterov: bool,
    ) -> None:
        self._launch("sgd", objective, lr, (momentum, 1 - dampening, weight_decay, nesterov))

    def before_step(self, objective: Any, record: bool) -> None:
        self._launch("record" if record else "before", objective)

    def after_step(self, objective: Any) -> None:
        self._launch("after", objective)

    def over_memory(self, name: str, damping: float = 0.0) -> Tensor:
        sums = torch.empty(self._blocks, dtype=torch.float32, device=self._device)
        with torch.cuda.device_of(sums):
            memory_kernel[(self._blocks,)](
                self._table(),
                len(self._rows),
                damping,
                sums,
                name,
                self._dtype,
                BLOCK,
                enable_fp_fusion=True,
            )
        return sums.sum(dtype=torch.float64)

    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _refuse_capture(self) -> None:
        if self._capturing():
            raise RuntimeError("to capture a step in a CUDA graph, build Adam with capturable=True")

    def _table(self) -> Tensor:
        if self._capturing():
            table, staged = _upload(torch.from_numpy(self._rows), self._device)
            self._captured.append(staged)
            return table
        contents = self._rows.tobytes()
        if self._uploaded is None or self._uploaded[0] != contents:
            self._uploaded = contents, _upload(torch.from_numpy(self._rows), self._device)[0]
        return self._uploaded[1]

    def _launch(
        self,
        name: str,
        objective: Any,
        lr: float | Tensor = 0.0,
        settings: tuple[float, ...] = (0.0,),
        steps: Tensor | None = None,
        squares: Tensor | None = None,
    ) -> None:
        host_lr, device_lr = (0.0, lr) if isinstance(lr, Tensor) else (float(lr), None)
        with torch.cuda.device_of(objective.consolidated):
            step_kernel[(self._blocks,)](
                self._table(),
                len(self._rows),
                float(objective.pull),
                float(objective.sign),
                objective.consolidated,
                objective.squared_norm,
                float(objective.max_norm),
                host_lr,
                device_lr,
                steps,
                tuple(map(float, settings)),
                squares,
                name,
                self._dtype,
                BLOCK,
                num_warps=4,
                enable_fp_fusion=True,
            )
