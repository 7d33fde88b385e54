"""An LSTM or GRU layer over a whole sequence, forward and backward.

The products with the input do not depend on the step before, and are cuBLAS's. The kernels do the
rest: ``2 · gates · hidden²`` flops per sample and step in each direction. For a narrow layer one
launch takes each tile of the batch through all the steps. A wide layer needs more programs than
that, so it is launched once a step, with a program for each tile of units too.

Buffers are those of csrc/recurrence.h.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

SAMPLES, UNITS, DEPTH = 16, 32, 16
WIDEST_IN_ONE_LAUNCH = 128


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = x + x * square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    )
    return tl.where(square < 0.0625, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _product(
    rows: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    wanted: tl.tensor,
    column_step: int,
    depth: int,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """``Σₖ rows[k] · columns[k · column_step]``, for a column and a row of pointers."""
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    for first in range(0, depth, DEPTH):
        k = first + tl.arange(0, DEPTH)
        a = tl.load(rows + k[None, :], live & (k < depth)[None, :], 0.0, cache_modifier=".cg")
        b = tl.load(columns + k[:, None] * column_step, wanted & (k < depth)[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["begin", "end"])
def recurrence_forward_kernel(
    sums_ih: tl.tensor,
    weight_hh: tl.tensor,
    bias_hh: tl.tensor,
    states: tl.tensor,
    cells: tl.tensor,
    saved: tl.tensor,
    batch: int,
    steps: int,
    hidden: int,
    begin: int,
    end: int,
    span: int,
    SAMPLES: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """``states`` is ``[batch, steps + 1, hidden]``, and ``weight_hh`` is transposed."""
    GATES: tl.constexpr = 3 if cells is None else 4
    sample = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)[:, None]
    live = sample < batch
    for t in range(begin, end):
        old = states + (sample * (steps + 1) + t) * hidden
        for first in range(0, span, UNITS):
            unit = tl.program_id(1) * span + first + tl.arange(0, UNITS)[None, :]
            wanted = unit < hidden
            inside = live & wanted
            ih: tl.tuple = ()
            hh: tl.tuple = ()
            for gate in tl.static_range(GATES):
                column = gate * hidden + unit
                total = _product(
                    old, live, weight_hh + column, wanted, GATES * hidden, hidden, DEPTH
                )
                if bias_hh is not None:
                    total += tl.load(bias_hh + column, wanted, 0.0)
                hh = hh + (total,)
                ih = ih + (
                    tl.load(sums_ih + (sample * steps + t) * GATES * hidden + column, inside, 0.0),
                )
            gate0, gate1 = tl.sigmoid(ih[0] + hh[0]), tl.sigmoid(ih[1] + hh[1])
            if cells is None:
                candidate = _tanh(ih[2] + gate0 * hh[2])
                new = candidate + gate1 * (tl.load(old + unit, inside, 0.0) - candidate)
                kept: tl.tuple = (gate0, gate1, candidate, hh[2])
            else:
                candidate, out = _tanh(ih[2] + hh[2]), tl.sigmoid(ih[3] + hh[3])
                cell = (
                    gate1 * tl.load(cells + sample * hidden + unit, inside, 0.0) + gate0 * candidate
                )
                tl.debug_barrier()
                tl.store(cells + sample * hidden + unit, cell, inside)
                new = out * _tanh(cell)
                kept = (gate0, gate1, candidate, out, cell)
            tl.store(old + hidden + unit, new, inside)
            if saved is not None:
                for k in tl.static_range(GATES + 1):
                    place = ((sample * steps + t) * (GATES + 1) + k) * hidden
                    tl.store(saved + place + unit, kept[k], inside)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["begin", "end"])
def recurrence_backward_kernel(
    weight_hh: tl.tensor,
    previous: tl.tensor,
    first_cell: tl.tensor,
    saved: tl.tensor,
    grad_output: tl.tensor,
    grad_hidden: tl.tensor,
    grad_cell: tl.tensor,
    delta_ih: tl.tensor,
    delta_hh: tl.tensor,
    batch: int,
    steps: int,
    hidden: int,
    begin: int,
    end: int,
    span: int,
    SAMPLES: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """``begin`` and ``end`` count from the last step. ``grad_hidden`` lacks the product's part."""
    GATES: tl.constexpr = 3 if grad_cell is None else 4
    sample = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)[:, None]
    live = sample < batch
    for back in range(begin, end):
        t = steps - 1 - back
        place = sample * steps + t
        for first in range(0, span, UNITS):
            unit = tl.program_id(1) * span + first + tl.arange(0, UNITS)[None, :]
            wanted = unit < hidden
            inside, state = live & wanted, sample * hidden + unit
            later = delta_hh + (place + 1) * GATES * hidden
            grad = _product(
                later,
                live & (place + 1 < (sample + 1) * steps),
                weight_hh + unit,
                wanted,
                hidden,
                GATES * hidden,
                DEPTH,
            )
            grad += tl.load(grad_hidden + state, inside, 0.0)
            if grad_output is not None:
                grad += tl.load(grad_output + place * hidden + unit, inside, 0.0)
            kept = saved + place * (GATES + 1) * hidden + unit
            gate0, gate1 = tl.load(kept, inside, 0.0), tl.load(kept + hidden, inside, 0.0)
            candidate = tl.load(kept + 2 * hidden, inside, 0.0)
            fourth = tl.load(kept + 3 * hidden, inside, 0.0)
            to = place * GATES * hidden + unit
            if grad_cell is None:
                old = tl.load(previous + place * hidden + unit, inside, 0.0)
                to_candidate = grad * (1 - gate1) * (1 - candidate * candidate)
                to_reset = to_candidate * fourth * gate0 * (1 - gate0)
                to_update = grad * (old - candidate) * gate1 * (1 - gate1)
                deltas: tl.tuple = (to_reset, to_update, to_candidate)
                tl.store(delta_hh + to, to_reset, inside)
                tl.store(delta_hh + to + hidden, to_update, inside)
                tl.store(delta_hh + to + 2 * hidden, to_candidate * gate0, inside)
                tl.debug_barrier()
                tl.store(grad_hidden + state, grad * gate1, inside)
            else:
                old = tl.load(kept - hidden, inside & (place > sample * steps), 0.0)
                if first_cell is not None:
                    old += tl.load(first_cell + state, inside & (place == sample * steps), 0.0)
                squashed = _tanh(tl.load(kept + 4 * hidden, inside, 0.0))
                cell = tl.load(grad_cell + state, inside, 0.0) + grad * fourth * (
                    1 - squashed * squashed
                )
                deltas = (
                    cell * candidate * gate0 * (1 - gate0),
                    cell * old * gate1 * (1 - gate1),
                    cell * gate0 * (1 - candidate * candidate),
                    grad * squashed * fourth * (1 - fourth),
                )
                tl.debug_barrier()
                tl.store(grad_cell + state, cell * gate1, inside)
                tl.store(grad_hidden + state, tl.zeros_like(grad), inside)
            for gate in tl.static_range(GATES):
                tl.store(delta_ih + to + gate * hidden, deltas[gate], inside)
        tl.debug_barrier()


def _launch(kernel: triton.JITFunction, buffers: tuple[Tensor | None, ...], like: Tensor) -> None:
    batch, steps, hidden = like.shape
    narrow = hidden <= WIDEST_IN_ONE_LAUNCH
    span, stride = (triton.cdiv(hidden, UNITS) * UNITS, steps) if narrow else (UNITS, 1)
    grid = (triton.cdiv(batch, SAMPLES), triton.cdiv(hidden, span))
    with torch.cuda.device_of(like):
        for begin in range(0, steps, stride):
            # One stage: a load that is issued early could read the step before it is written.
            kernel[grid](
                *buffers,
                batch,
                steps,
                hidden,
                begin,
                begin + stride,
                span,
                SAMPLES,
                UNITS,
                DEPTH,
                num_warps=8,
                num_stages=1,
                enable_fp_fusion=True,
            )


def forward(
    input: Tensor,
    first_hidden: Tensor | None,
    first_cell: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    output: Tensor,
    last_hidden: Tensor,
    last_cell: Tensor | None,
    saved: Tensor | None,
) -> None:
    batch, steps, hidden = output.shape
    states = output.new_zeros((batch, steps + 1, hidden))
    if first_hidden is not None:
        states[:, 0] = first_hidden
    if last_cell is not None:
        last_cell[:] = 0 if first_cell is None else first_cell
    sums_ih = torch.nn.functional.linear(input, weight_ih, bias_ih)
    buffers = (sums_ih, weight_hh.T.contiguous(), bias_hh, states, last_cell, saved)
    _launch(recurrence_forward_kernel, buffers, output)
    output.copy_(states[:, 1:])
    last_hidden.copy_(states[:, -1])


def backward(
    weight_ih: Tensor,
    weight_hh: Tensor,
    first_hidden: Tensor | None,
    first_cell: Tensor | None,
    output: Tensor,
    saved: Tensor,
    grad_output: Tensor | None,
    grad_hidden: Tensor,
    grad_cell: Tensor | None,
    grad_input: Tensor | None,
    delta_ih: Tensor,
    delta_hh: Tensor,
    previous: Tensor,
) -> None:
    previous[:, 0] = 0 if first_hidden is None else first_hidden
    previous[:, 1:] = output[:, :-1]
    buffers = (weight_hh, previous, first_cell, saved, grad_output, grad_hidden, grad_cell)
    _launch(recurrence_backward_kernel, (*buffers, delta_ih, delta_hh), output)
    if first_hidden is not None:
        grad_hidden.addmm_(delta_hh[:, 0], weight_hh)
    if grad_input is not None:
        torch.matmul(delta_ih, weight_ih, out=grad_input)
