"""Admission, eviction and sampling for a replay buffer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fastcl.ops import random
from fastcl.ops.backend import address, backend_for, cpp, triton

SEED, SEEN, DRAWN = range(3)
ADMISSION, SAMPLING = range(2)
NEVER = 2**63 - 1


class Ledger:
    """A buffer's bookkeeping, all on its device. Its backend is fixed when it is made.

    Attributes:
        counters: The seed, how many observations have been seen, and how many slots drawn.
        stamps: The number of the observation in each slot, from 1.
        sampled_at: How many had been seen when each slot was last sampled.
        tree: For LARS, sums of ``1 / (loss + epsilon)``. Node ``n`` has the children
            ``n·fanout + j``, the root is node 1, and slot ``s`` is node ``leaves + s``.
    """

    def __init__(
        self, capacity: int, epsilon: float | None, seed: int, device: torch.device
    ) -> None:
        self.capacity, self.epsilon = capacity, epsilon or 0.0
        self.counters = torch.tensor([seed, 0, 0], device=device)
        self.losses = torch.zeros(capacity, dtype=torch.float32, device=device)
        self.stamps = torch.zeros(capacity, dtype=torch.int64, device=device)
        self.sampled_at = torch.full_like(self.stamps, NEVER)
        self.kernels, self.lars = backend_for(self.losses), epsilon is not None
        bits = max((capacity - 1).bit_length(), 1)
        # On a GPU each level costs a trip to memory, and its width next to nothing.
        self.depth = math.ceil(bits / 7) if self.kernels == "triton" else bits
        self.fanout = 2 ** math.ceil(bits / self.depth)
        self.leaves = self.fanout**self.depth
        self.tree = None
        if self.lars and self.kernels != "torch":
            self.tree = torch.zeros(2 * self.leaves, dtype=torch.float64, device=device)

    def filled(self) -> int:
        return min(int(self.counters[SEEN]), self.capacity)

    def rebuild_tree(self) -> None:
        if self.tree is None:
            return
        level = self.tree.zero_()[self.leaves :]
        level[: self.filled()] = 1 / (self.losses[: self.filled()].double() + self.epsilon)
        while len(level) > 1:
            sums = level.view(-1, self.fanout).sum(1)
            level = self.tree[len(sums) : 2 * len(sums)].copy_(sums)

    def fields(self) -> tuple[int | float, ...]:
        tensors = (self.counters, self.losses, self.stamps, self.sampled_at, self.tree)
        return (self.capacity, self.epsilon, *map(address, tensors), self.leaves)


def add(
    ledger: Ledger, stored: Sequence[Tensor], items: Sequence[Tensor], losses: Tensor | None
) -> None:
    """All tensors are dense and on the ledger's device, and ``losses`` is float32."""
    count = items[0].shape[0]
    if ledger.kernels == "cpp":
        rows = _rows(stored, items)
        cpp().replay_add(ledger.fields(), address(losses), count, rows, torch.get_num_threads())
    elif ledger.kernels == "triton":
        triton("replay").add(ledger, stored, items, losses)
    else:
        _add_one_at_a_time(
            ledger, stored, items, [0] * count if losses is None else losses.tolist()
        )
    torch.autograd.graph.increment_version([*stored, ledger.losses])


def sample(
    ledger: Ledger, stored: Sequence[Tensor], count: int
) -> tuple[list[Tensor], Tensor] | None:
    """The items, and their slots followed by the number seen. None if it is known to be empty."""
    record = ledger.stamps.new_empty(count + 1)
    if ledger.kernels == "cpp":
        items = [tensor.new_empty((count, *tensor.shape[1:])) for tensor in stored]
        arguments = (record.data_ptr(), count, _rows(stored, items), torch.get_num_threads())
        return (items, record) if cpp().replay_sample(ledger.fields(), *arguments) else None
    if record.is_cpu and ledger.filled() == 0:
        return None
    if ledger.kernels == "triton":
        triton("replay").sample(ledger, record)
    else:
        seed, seen, drawn = ledger.counters
        words = random.philox(seed, drawn + torch.arange(count, device=seed.device), SAMPLING)
        record[:-1], record[-1] = (
            random.below(words[0], words[1], seen.clamp(1, ledger.capacity)),
            seen,
        )
        ledger.sampled_at[record[:-1]] = seen
        drawn += count
    return [tensor.index_select(0, record[:-1]) for tensor in stored], record


def update(ledger: Ledger, slots: Tensor, losses: Tensor, as_of: Tensor | None) -> bool:
    """``as_of`` is the number seen when ``slots`` were sampled. False if one is not filled."""
    torch.autograd.graph.increment_version(ledger.losses)
    if ledger.kernels == "cpp":
        arguments = (slots.data_ptr(), losses.data_ptr(), slots.shape[0], address(as_of))
        return cpp().replay_update(ledger.fields(), *arguments)
    if slots.is_cpu and ((slots < 0) | (slots >= ledger.filled())).any():
        return False
    if ledger.kernels == "triton":
        triton("replay").update(ledger, slots, losses, as_of)
        return True
    for slot, loss in zip(slots.tolist(), losses.tolist(), strict=True):
        sampled = ledger.sampled_at[slot] if as_of is None else as_of
        if math.isfinite(loss) and ledger.stamps[slot] <= sampled:
            ledger.losses[slot] = max(loss, 0)
    return True


def _rows(stored: Sequence[Tensor], items: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    pairs = zip(stored, items, strict=True)
    return [(a.data_ptr(), b.data_ptr(), a.nbytes // a.shape[0]) for a, b in pairs]


@torch.no_grad()
def _add_one_at_a_time(
    ledger: Ledger, stored: Sequence[Tensor], items: Sequence[Tensor], losses: list[float]
) -> None:
    """The definition."""
    seed, seen, _ = ledger.counters.tolist()
    offered = [i for i, loss in enumerate(losses) if math.isfinite(loss)]
    numbers = seen + 1 + torch.arange(len(offered))
    words = random.philox(seed, numbers, ADMISSION)
    draws, fractions = (
        random.below(words[0], words[1], numbers),
        random.below(words[2], words[3], 2**53),
    )
    for i, number, draw, fraction in zip(
        offered, *(t.tolist() for t in (numbers, draws, fractions)), strict=True
    ):
        if number <= ledger.capacity:
            slot = number - 1
        elif draw >= ledger.capacity:
            continue
        elif ledger.lars:
            mass = (1 / (ledger.losses.cpu().double() + ledger.epsilon)).cumsum(0)
            slot = int((mass[:-1] <= fraction * 2.0**-53 * mass[-1]).sum())
        else:
            slot = draw
        ledger.losses[slot], ledger.stamps[slot] = max(losses[i], 0), number
        for tensor, batch in zip(stored, items, strict=True):
            tensor[slot] = batch[i]
    ledger.counters[SEEN] += len(offered)
