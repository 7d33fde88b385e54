"""Admission, eviction and sampling for a replay buffer, with no wait for the host.

One program decides who gets which slot: everything in parallel except LARS victims, each of which
depends on the one before and takes a walk down and up a wide sum tree. Then a program per item
copies it, unless a later item took its slot. The ledger is that of fastcl/ops/replay.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcl.kernels.random import below, philox

SEED, SEEN, DRAWN = (tl.constexpr(index) for index in range(3))
ADMISSION, SAMPLING = (tl.constexpr(index) for index in range(2))


@triton.jit
def _weight(loss: tl.tensor, epsilon: tl.tuple) -> tl.tensor:
    """``epsilon`` comes as float32 parts, which add up to its float64 value."""
    whole = tl.cast(epsilon[0], tl.float64) + tl.cast(epsilon[1], tl.float64)
    return 1 / (loss.to(tl.float64) + whole)


@triton.jit
def _resum(
    tree: tl.tensor, nodes: tl.tensor, live: tl.tensor, FANOUT: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    """Recomputes these leaves' ancestors from their children, so the sums cannot drift."""
    for _ in tl.static_range(DEPTH):
        tl.debug_barrier()
        nodes //= FANOUT
        children = tree + nodes[:, None] * FANOUT + tl.arange(0, FANOUT)[None, :]
        tl.store(tree + nodes, tl.sum(tl.load(children, live[:, None], 0.0), 1), live)
    tl.debug_barrier()


@triton.jit
def _find_leaf(
    tree: tl.tensor, fraction: tl.tensor, FANOUT: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    lanes = tl.arange(0, FANOUT)
    node = tl.full((), 1, tl.int64)
    mass = fraction * tl.load(tree + 1)
    for _ in tl.static_range(DEPTH):
        weights = tl.load(tree + node * FANOUT + lanes)
        ends = tl.cumsum(weights, 0)
        # Rounding must not lead into the empty leaves past the last slot.
        last = tl.max(tl.where(weights > 0, lanes, 0))
        child = tl.min(tl.where((ends > mass) & (weights > 0), lanes, last))
        mass -= tl.sum(tl.where(lanes < child, weights, 0.0))
        node = node * FANOUT + child
    return node


@triton.jit(do_not_specialize=["count"])
def admit_kernel(
    counters: tl.tensor,
    stamps: tl.tensor,
    tree: tl.tensor,
    losses: tl.tensor,
    slots: tl.tensor,
    numbers: tl.tensor,
    count: int,
    capacity: tl.int64,
    leaves: tl.int64,
    epsilon: tl.tuple,
    FANOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    seed, seen = tl.load(counters + SEED), tl.load(counters + SEEN)
    for first in range(0, count, BLOCK):
        item = first + tl.arange(0, BLOCK)
        loss = tl.zeros((BLOCK,), tl.float32)
        if losses is not None:
            loss = tl.load(losses + item, item < count, 0.0)
        offered = (item < count) & (tl.abs(loss) < float("inf"))
        number = seen + tl.cumsum(offered.to(tl.int32), 0)
        seen += tl.sum(offered.to(tl.int32))
        words = philox(seed, number, ADMISSION, item * 0)
        filling = number <= capacity
        slot = tl.where(filling, number - 1, below(words[0], words[1], tl.maximum(number, 1)))
        admitted = offered & (slot < capacity)
        if tree is not None:
            weight = _weight(tl.where(loss > 0, loss, 0.0), epsilon)
            if tl.sum((offered & filling).to(tl.int32)) > 0:
                tl.store(tree + leaves + slot, weight, offered & filling)
                _resum(tree, leaves + slot, offered & filling, FANOUT, DEPTH)
            evicting = admitted & ~filling
            turn = tl.where(evicting, tl.cumsum(evicting.to(tl.int32), 0), 0)
            fraction = below(words[2], words[3], 1 << 53).to(tl.float64) * 2.0**-53
            for k in range(tl.max(turn)):
                mine = turn == k + 1
                leaf = _find_leaf(tree, tl.sum(tl.where(mine, fraction, 0.0)), FANOUT, DEPTH)
                slot = tl.where(mine, leaf - leaves, slot)
                tl.debug_barrier()
                tl.store(tree + leaf, tl.sum(tl.where(mine, weight, 0.0)))
                one = tl.zeros((1,), tl.int64)
                _resum(tree, leaf + one, one == 0, FANOUT, DEPTH)
        tl.atomic_max(stamps + slot, number, admitted)
        tl.store(slots + item, tl.where(admitted, slot, -1), item < count)
        tl.store(numbers + item, number, item < count)
    tl.debug_barrier()
    tl.store(counters + SEEN, seen)


@triton.jit
def copy_kernel(
    stored: tl.tensor,
    items: tl.tensor,
    slots: tl.tensor,
    numbers: tl.tensor,
    stamps: tl.tensor,
    width: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + item)
    if tl.load(stamps + slot, slot >= 0, -1) == tl.load(numbers + item):
        for first in range(tl.program_id(1) * BLOCK, width, tl.num_programs(1) * BLOCK):
            at = first + tl.arange(0, BLOCK)
            values = tl.load(items + item * width + at, at < width)
            tl.store(stored + slot * width + at, values, at < width)


@triton.jit(do_not_specialize=["count"])
def sample_kernel(
    counters: tl.tensor,
    sampled_at: tl.tensor,
    record: tl.tensor,
    count: int,
    capacity: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    seed, seen, drawn = (
        tl.load(counters + SEED),
        tl.load(counters + SEEN),
        tl.load(counters + DRAWN),
    )
    for first in range(0, count, BLOCK):
        item = first + tl.arange(0, BLOCK)
        words = philox(seed, drawn + item, SAMPLING, item * 0)
        slot = below(words[0], words[1], tl.maximum(tl.minimum(seen, capacity), 1))
        tl.store(record + item, slot, item < count)
        tl.store(sampled_at + slot, seen, item < tl.where(seen > 0, count, 0))
    tl.debug_barrier()
    tl.store(record + count, seen)
    tl.store(counters + DRAWN, drawn + count)


@triton.jit(do_not_specialize=["count"])
def update_kernel(
    stored: tl.tensor,
    stamps: tl.tensor,
    sampled_at: tl.tensor,
    tree: tl.tensor,
    slots: tl.tensor,
    losses: tl.tensor,
    as_of: tl.tensor,
    count: int,
    capacity: tl.int64,
    leaves: tl.int64,
    epsilon: tl.tuple,
    FANOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lanes = tl.arange(0, BLOCK)
    for first in range(0, count, BLOCK):
        slot = tl.load(slots + first + lanes, first + lanes < count, -1)
        loss = tl.load(losses + first + lanes, first + lanes < count, 0.0)
        live = (slot >= 0) & (slot < capacity) & (tl.abs(loss) < float("inf"))
        stamp = tl.load(stamps + slot, live, 0)
        sampled = tl.load(sampled_at + slot, live, 0) if as_of is None else tl.load(as_of)
        live &= (stamp > 0) & (stamp <= sampled)
        later = (slot[:, None] == slot[None, :]) & (lanes[:, None] < lanes[None, :]) & live[None, :]
        live &= tl.max(later.to(tl.int32), 1) == 0
        loss = tl.where(loss > 0, loss, 0.0)
        tl.store(stored + slot, loss, live)
        if tree is not None:
            tl.store(tree + leaves + slot, _weight(loss, epsilon), live)
            _resum(tree, leaves + slot, live, FANOUT, DEPTH)
        tl.debug_barrier()


def _tree_arguments(ledger: Any) -> tuple[Any, ...]:
    rounded = torch.tensor(ledger.epsilon, dtype=torch.float32, device="cpu").item()
    epsilon = (rounded, ledger.epsilon - rounded)
    return ledger.capacity, ledger.leaves, epsilon, ledger.fanout, ledger.depth


def _words(tensor: Tensor) -> Tensor:
    """``[rows, width]`` of integers with the tensor's bits."""
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    dtype = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.view(dtype).unsqueeze(-1).flatten(1)


def add(
    ledger: Any, stored: Sequence[Tensor], items: Sequence[Tensor], losses: Tensor | None
) -> None:
    count = len(items[0])
    slots, numbers = ledger.stamps.new_empty((2, count))
    with torch.cuda.device_of(slots):
        admit_kernel[(1,)](
            ledger.counters,
            ledger.stamps,
            ledger.tree,
            losses,
            slots,
            numbers,
            count,
            *_tree_arguments(ledger),
            32,
            num_warps=1,
            enable_fp_fusion=True,
        )
        kept = ledger.losses.new_zeros(count) if losses is None else losses.clamp_min(0)
        for target, source in zip((*stored, ledger.losses), (*items, kept), strict=True):
            target, source = _words(target), _words(source)
            pieces = min(triton.cdiv(target.shape[1], 512), 64)
            copy_kernel[count, pieces](
                target,
                source,
                slots,
                numbers,
                ledger.stamps,
                target.shape[1],
                512,
                enable_fp_fusion=True,
            )


def sample(ledger: Any, record: Tensor) -> None:
    with torch.cuda.device_of(record):
        sample_kernel[(1,)](
            ledger.counters,
            ledger.sampled_at,
            record,
            len(record) - 1,
            ledger.capacity,
            256,
            num_warps=8,
            enable_fp_fusion=True,
        )


def update(ledger: Any, slots: Tensor, losses: Tensor, as_of: Tensor | None) -> None:
    with torch.cuda.device_of(slots):
        update_kernel[(1,)](
            ledger.losses,
            ledger.stamps,
            ledger.sampled_at,
            ledger.tree,
            slots,
            losses,
            as_of,
            len(slots),
            *_tree_arguments(ledger),
            64,
            num_warps=8,
            enable_fp_fusion=True,
        )
