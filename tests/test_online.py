import pytest
import torch
from channels import QUICK, cell, noisy
from torch.utils._pytree import tree_leaves

import fastcl
from fastcl import channel
from fastcl.channel import OnlinePredictor

OLD, NEW = cell(16, 260, doppler=0.1, seed=3), cell(16, 260, doppler=-0.2, gain=1e-3, seed=4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    channel.run(
        cell(64), out=directory, **QUICK | {"head": "direct", "steps": 300, "batch": 64, "lr": 0.02}
    )
    return directory


def feed(online, h, handover=False):
    """The error in dB of each step's prediction, against the clean next snapshot."""
    seen = noisy(h, 20)
    guesses = [online.step(seen[:, t], handover and t == 0)[:, 0] for t in range(h.shape[1] - 1)]
    return 10 * torch.stack([fastcl.nmse(g, h[:, t + 1]) for t, g in enumerate(guesses)]).log10()


@pytest.mark.parametrize("announced", [True, False])
def test_it_learns_a_new_cell_from_noisy_snapshots_and_keeps_the_old(run, announced):
    def errors(**options):
        online = OnlinePredictor(run, fallback=False, **options)
        feed(online, OLD[:, :100])
        return feed(online, NEW, announced)[-20:].mean(), feed(online, OLD[:, :10], True)[
            -3:
        ].mean()

    replaying, naive, frozen = errors(lr=0.01), errors(lr=0.01, buffer=0), errors(lr=0)
    assert replaying[0] < -8 < 0 < frozen[0]
    assert replaying[1] < naive[1] - 5


def test_least_squares_serves_while_the_network_is_worse(run):
    online = OnlinePredictor(run, lr=0)
    assert feed(online, NEW[:, :30])[8:].max() < -10
    assert not online.using_network.any()
    online.errors[:, 0] = -20
    assert online.using_network.all()


def test_a_hand_over_forgets_only_those_users_histories(run):
    online = OnlinePredictor(run, fallback=False)
    feed(online, OLD[:, :20])
    moved = torch.arange(16) < 4
    snapshot = torch.where(moved[:, None, None, None], NEW[:, 0], OLD[:, 19])
    assert torch.equal(online.step(snapshot, moved)[:4, 0], NEW[:4, 0])
    assert torch.equal(online.using_network, ~moved)


@pytest.mark.parametrize("head", ["direct", "guided"])
def test_bad_snapshots_do_not_poison_it(run, tmp_path, head):
    if head == "guided":
        channel.run(cell(), out=(run := tmp_path), **QUICK)
    online = OnlinePredictor(run)
    before = feed(online, OLD[:, :30])[-10:].mean()
    bridged = online.step(None)
    assert fastcl.nmse(bridged[:, 0], OLD[:, 30]) < 0.2
    for factor in [torch.nan, torch.inf, 0, 1e40, 1e-30, *[torch.nan] * 20]:
        assert online.step(OLD[:, 30].cdouble() * factor).isfinite().all()
    assert all(
        t.isfinite().all() for t in tree_leaves(online.state_dict()) if isinstance(t, torch.Tensor)
    )
    assert feed(online, OLD[:, :30])[-10:].mean() < before + 1.5


def test_it_resumes_bit_for_bit_and_its_state_stops_growing(run, tmp_path):
    original, resumed = OnlinePredictor(run, buffer=50), OnlinePredictor(run, buffer=50)
    feed(original, OLD[:, :15])
    original.save(tmp_path / "early")
    resumed.restore(tmp_path / "early")
    with torch.inference_mode():
        for t in range(40):
            assert torch.equal(resumed.step(NEW[:, t]), original.step(NEW[:, t]))
    original.step(NEW[:, 40], handover=True)
    original.save(tmp_path / "later")
    assert (tmp_path / "later").stat().st_size <= (tmp_path / "early").stat().st_size + 64


def test_bad_input_is_named(run):
    online = OnlinePredictor(run)
    with pytest.raises(ValueError, match="first step"):
        online.step(None)
    online.step(OLD[:, 0])
    with pytest.raises(ValueError, match=r"\[16, 2, 2, 1\], got \[3, 2, 2, 1\]"):
        online.step(OLD[:3, 1])
    with pytest.raises(ValueError, match="handover"):
        online.step(OLD[:, 1], torch.tensor([1]))
    with pytest.raises(TypeError, match="complex"):
        online.step(OLD[:, 1].abs())
