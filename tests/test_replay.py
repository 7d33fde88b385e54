import collections
import io
import random

import pytest
import torch
from accuracy import interpreting
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fastcl import ReplayBuffer
from fastcl.ops import backend

POLICIES = ["reservoir", "lars"]
WIDE_LOSSES = [0.0, 1e-12, 1e-8, 3e-8, 1.0, 1e6, -1.0]


def simulate(capacity, policy, losses, generator):
    """The paper's algorithm, one observation at a time."""
    slots = []
    for item in range(len(losses)):
        if len(slots) < capacity:
            slots.append(item)
        elif generator.random() < capacity / (item + 1):
            weights = [
                1 / (max(losses[kept], 0) + 1e-8) if policy == "lars" else 1 for kept in slots
            ]
            slots[generator.choices(range(capacity), weights)[0]] = item
    return tuple(slots)


def offer(buffer, first, losses, device):
    items = torch.arange(first, first + len(losses), device=device)
    buffer.add(items, loss=torch.as_tensor(losses, dtype=torch.float32, device=device))


def after(seen, buffer):
    buffer.load_state_dict(buffer.state_dict() | {"seen": seen})
    return buffer


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("losses", "batches"),
    [
        ([0.5, 2, 0.1, 1, 4, 0.3, 1], [7]),
        ([0.5, 2, 0.1, 1, 4, 0.3, 1], [1, 3, 3]),
        (WIDE_LOSSES, [2, 5]),
    ],
    ids=["larger_than_the_buffer", "the_batch_that_fills_it", "wide_losses"],
)
def test_a_batch_is_distributed_as_its_items_one_at_a_time(device, policy, losses, batches):
    trials, generator = 60 if interpreting() else 1000, random.Random(0)
    expected = collections.Counter(simulate(2, policy, losses, generator) for _ in range(50_000))
    found = collections.Counter()
    for seed in range(trials):
        buffer, first = ReplayBuffer(2, policy, seed=seed), 0
        for size in batches:
            offer(buffer, first, losses[first : first + size], device)
            first += size
        found[tuple(buffer.tensors[0].tolist())] += 1
    assert found.keys() <= expected.keys()
    common = [key for key in expected if expected[key] * trials >= 3 * 50_000]
    table = [
        [*(c[key] for key in common), c.total() - sum(c[key] for key in common) + 1]
        for c in (found, expected)
    ]
    table[0][-1] -= 1
    assert stats.chi2_contingency(table).pvalue > 1e-3


@pytest.mark.parametrize("policy", POLICIES)
@given(
    capacity=st.sampled_from([1, 2, 5, 64, 200]),
    rounds=st.lists(
        st.lists(st.sampled_from([*WIDE_LOSSES, 0.3, 2.0, torch.nan, torch.inf]), max_size=40),
        min_size=1,
        max_size=3,
    ),
    start=st.integers(1, 210),
)
def test_every_backend_makes_the_same_choices(device, policy, capacity, rounds, start):
    start = min(start, capacity + 3)
    rounds = [losses[:8] for losses in rounds[:1]] if interpreting() else rounds

    def history(device):
        buffer = ReplayBuffer(capacity, policy, seed=start)
        offer(buffer, -start, torch.linspace(0, 1e-7, start), device)
        for index, losses in enumerate(rounds):
            (items,), slots = buffer.sample(len(losses))
            offer(buffer, 100 * index, losses, device)
            buffer.update(slots, torch.tensor(losses[::-1], device=device))
            yield items
        yield from (v for v in buffer.state_dict().values() if not isinstance(v, str))

    found = list(history(device))
    with backend.force("torch"):
        torch.testing.assert_close(found, list(history("cpu")), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("policy", POLICIES)
def test_counts_past_32_bits(device, policy):
    capacity, count = 2**20, 2**13 if interpreting() else 2**18
    if backend.forced() in ("torch", "triton"):  # These fill a buffer too slowly.
        with backend.force(None):
            source = ReplayBuffer(capacity, policy, seed=1)
            offer(source, 0, torch.ones(capacity), "cpu")
        buffer = ReplayBuffer(capacity, policy)
        buffer.load_state_dict(source.state_dict())
    else:
        buffer = ReplayBuffer(capacity, policy, seed=1)
        offer(buffer, 0, torch.ones(capacity), device)
    offer(after(2**32 + 5, buffer), capacity, torch.ones(count), device)
    admitted = int((buffer.tensors[0] >= capacity).sum())
    assert stats.binomtest(admitted, count, capacity / 2**32).pvalue > 1e-3
    assert buffer.state_dict()["seen"] == 2**32 + 5 + count
    assert len(buffer) == capacity


def test_sampling_is_uniform_over_the_filled_slots(device):
    buffer = ReplayBuffer(100, seed=0)
    offer(buffer, 50, torch.rand(7), device)
    (items,), slots = buffer.sample(3000)
    assert torch.equal(items, slots + 50)
    assert stats.chisquare(slots.bincount().cpu()).pvalue > 1e-3
    assert slots.max() == 6
    assert not torch.equal(slots, buffer.sample(3000)[1])


def test_a_slot_holds_one_observation_of_any_dtypes(device):
    buffer = ReplayBuffer(5, seed=0)
    for first in (0, 20):
        ids = torch.arange(first, first + 20, device=device)
        wide = (ids * (1 + 1j)).expand(1100, 20).T.conj()
        rest = (ids % 2 == 0, ids[:, None].bfloat16(), torch.empty(20, 0, device=device))
        buffer.add(ids, wide, *rest, loss=ids.double().requires_grad_())
    for (ids, wide, even, half, _), slots in ((buffer.tensors, slice(5)), buffer.sample(9)):
        assert torch.equal(wide, (ids * (1 - 1j))[:, None].expand(-1, 1100))
        assert torch.equal(even, ids % 2 == 0)
        assert ids.tolist() == half[:, 0].tolist() == buffer.losses[slots].tolist()


def test_non_finite_losses_are_ignored_and_negative_ones_are_zero(device):
    buffer = ReplayBuffer(5)
    offer(buffer, 0, [torch.nan, 1, torch.inf, -2, -torch.inf], device)
    assert (buffer.tensors[0].tolist(), buffer.losses.tolist()) == ([1, 3], [1, 0])
    assert buffer.state_dict()["seen"] == 2
    slots = torch.tensor([0, 1, 0, 0, 1], device=device)
    buffer.update(slots, torch.tensor([5, 6, 7, torch.nan, -1], device=device))
    assert buffer.losses.tolist() == [7, 0]


def test_update_skips_slots_overwritten_since_they_were_sampled(device):
    buffer = ReplayBuffer(4, seed=3)
    offer(buffer, 0, [1.0] * 4, device)
    _, slots = buffer.sample(64)
    offer(buffer, 4, [2.0] * 3, device)
    replaced = buffer.tensors[0] >= 4
    assert 0 < replaced.sum() < 4
    buffer.update(slots.clone(), torch.full((64,), 8.0, device=device))
    assert torch.equal(buffer.losses, torch.where(replaced, 2.0, 8.0))
    buffer.sample(64)  # Drawing the new items does not make the old slots theirs.
    buffer.update(slots[1:], torch.full((63,), 9.0, device=device))
    assert torch.equal(buffer.losses, torch.where(replaced, 2.0, 9.0))


def test_it_resumes_bit_for_bit(device):
    def continued(buffer):
        offer(buffer, 50, torch.linspace(0, 1, 20), device)
        return buffer.sample(8), buffer.tensors, buffer.losses

    original, resumed, file = ReplayBuffer(9), ReplayBuffer(9), io.BytesIO()
    offer(original, 0, torch.rand(12), device)
    original.sample(3)
    torch.save(original.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(continued(resumed), continued(original), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda b: b.add(torch.ones(2, 4), loss=torch.ones(2)), ValueError, r"\[3\].*got \[4\]"),
        (lambda b: b.add(torch.ones(2, 3).double(), loss=torch.ones(2)), ValueError, "float64"),
        (lambda b: b.add(torch.ones(2, 3)), ValueError, "loss must be given"),
        (lambda b: b.add(torch.ones(2, 3), loss=torch.ones(())), ValueError, "one value per"),
        (
            lambda b: b.add(torch.ones(2, 3), torch.ones(1), loss=torch.ones(2)),
            ValueError,
            "first axis",
        ),
        (lambda b: b.update(torch.tensor([0, 2]), torch.zeros(2)), ValueError, "from 0 to 1"),
        (lambda b: b.update(torch.zeros(1), torch.zeros(1)), TypeError, "integer"),
        (lambda b: b.sample(-1), ValueError, "count"),
        (lambda b: b.load_state_dict(ReplayBuffer(6).state_dict()), ValueError, "capacity=6"),
        (lambda b: b.load_state_dict(b.state_dict() | {"seen": 4}), ValueError, "damaged"),
        (lambda b: ReplayBuffer().sample(1), ValueError, "empty"),
        (lambda b: ReplayBuffer(policy="fifo"), ValueError, "policy"),
        (
            lambda b: ReplayBuffer(2**30).add(torch.ones(1, 9999), loss=torch.ones(1)),
            MemoryError,
            "GB",
        ),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, error, message):
    buffer = ReplayBuffer(5)
    buffer.add(torch.ones(2, 3), loss=torch.ones(2))
    with pytest.raises(error, match=message):
        misuse(buffer)
    assert buffer.losses.tolist() == [1, 1]
