"""Backbones, methods, plug-ins, precision, the memory budget, and stopping and going on."""

import functools
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from channels import AXES, QUICK, cell

from bench.harness import peak_bytes
from fastcl import channel, cli
from fastcl.channel import Options, Predictor, training
from fastcl.channel.backbones import BACKBONES
from fastcl.channel.footprint import Footprint
from fastcl.channel.job import Job
from fastcl.channel.learner import Learner
from fastcl.channel.methods import METHODS

CELLS = [cell(), cell(doppler=-0.1, seed=1)]
DIRECT = QUICK | {"head": "direct", "device": "cpu"}
PLUGINS = """
import torch

class Mlp(torch.nn.Sequential):
    def __init__(self, sizes):
        layer = torch.nn.Linear(sizes.window * sizes.inputs, sizes.outputs)
        super().__init__(torch.nn.Flatten(), torch.nn.Dropout(0.1), layer)

class Shrink:
    cells = 0
    def wrap(self, optimizer, model): return optimizer
    def loss(self, model, history, future): return (model(history) - future).abs().mean()
    def end_cell(self, model, batches): self.cells += len(next(iter(batches))) // 2
    def state_dict(self): return {"cells": self.cells}
    def load_state_dict(self, state): self.cells = state["cells"]
"""


def weights(directory, **options):
    return Predictor.load(directory, **options).network.state_dict()


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "ideas.py").write_text(PLUGINS)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("ideas", None)


@pytest.mark.parametrize("head", ["direct", "guided"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model", BACKBONES)
def test_every_backbone_learns_with_every_method(tmp_path, model, method, head):
    options = QUICK | {"model": model, "method": method, "head": head, "horizon": 2, "lr": 0.01}
    options |= {"steps": 30} if head == "direct" else {"steps": 15, "batch": 4}
    results = channel.run([cell(users=16), cell(users=16, seed=1)], out=tmp_path, **options)
    assert np.mean(results["nmse_db"][-1]) < np.mean(results["untrained_db"])
    assert (results["buffer_bytes"] > 0) == (method in ("reservoir", "lars"))


def test_replay_mixes_two_means_and_stores_the_forward_pass_s_errors():
    job = Job(
        [channel.load(CELLS[0], AXES)],
        Options(head="direct", method="lars", batch=8, mix=0.25, window=6),
        torch.device("cpu"),
    )
    (windows,), method, model = job.training_windows(0), job.method, job.learner.network

    def errors(history, future):
        return (model(history) - future).flatten(1).square().sum(1) / future.flatten(
            1
        ).square().sum(1)

    first, second = windows.draw(1), windows.draw(8)
    method.loss(model, *first)
    torch.nn.init.normal_(model.backbone.network.output.bias)
    expected = 0.25 * errors(*second).mean() + 0.75 * errors(*first)[0]
    torch.testing.assert_close(method.loss(model, *second), expected)
    torch.testing.assert_close(method.buffer.losses, errors(*method.buffer.tensors))
    assert len(method.buffer) == 9


def test_relative_priorities_divide_by_least_squares_error():
    options = Options(head="direct", method="lars", priority="relative", window=6)
    job = Job([channel.load(CELLS[0], AXES)], options, torch.device("cpu"))
    history, future = job.training_windows(0)[0].draw(8)
    job.method.loss(job.learner.network, history, future)
    ours, squares = (
        (predict(history) - future).flatten(1).square().sum(1)
        for predict in (job.learner.network, channel.LeastSquares(3, 6))
    )
    torch.testing.assert_close(job.method.buffer.losses, ours / squares, rtol=0.01, atol=0)


def test_a_researcher_s_own_model_and_method(tmp_path, plugins):
    np.save("a.npy", CELLS[0])
    cli.main(
        f"run a.npy a.npy --axes {AXES} --head direct --steps 60 --no-report".split()
        + "--model ideas:Mlp --method ideas:Shrink".split()
    )
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert [entry["name"] for entry in results["cells"]] == ["a", "a (2)"]
    assert results["nmse_db"][-1][0] < results["untrained_db"][0]
    assert torch.load("run/checkpoint.pt")["learner"]["methods"] == [{"cells": 2}]
    with pytest.raises(ValueError, match="ideas:Mlp; pass that as model"):
        Predictor.load("run")
    ideas = sys.modules["ideas"]
    assert Predictor.load("run", model=ideas.Mlp).predict(CELLS[0]).shape == (8, 1, 2, 2, 1)
    method = ideas.Shrink()
    channel.run(CELLS, out="objects", **DIRECT, model=ideas.Mlp, method=method)
    assert method.cells == 2
    with pytest.raises(TypeError, match="must define wrap, loss"):
        channel.run(CELLS, out="bad", **DIRECT, method=object())
    with pytest.raises(ValueError, match="model must map"):
        channel.run(CELLS, out="bad", **DIRECT, model=lambda sizes: torch.nn.Linear(4, 4))


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="no bfloat16")
@pytest.mark.parametrize("head", ["direct", "guided"])
@pytest.mark.parametrize("model", BACKBONES)
def test_bfloat16_follows_float32(tmp_path, model, head):
    options = QUICK | {"head": head, "model": model, "method": "ewc", "batch": 4}
    full, half = (
        channel.run(CELLS, out=tmp_path / p, precision=p, **options)["nmse_db"]
        for p in ("fp32", "bf16")
    )
    assert full != half
    assert np.allclose(full, half, atol=0.3)


@pytest.mark.parametrize("method", ["si", "ewc", "lars", "lwf"])
def test_micro_batches_give_the_same_result(tmp_path, method):
    options = DIRECT | {"method": method, "batch": 256, "width": 32}
    whole = channel.run(CELLS, out=tmp_path / "whole", **options)
    parts = whole["planned_bytes"]
    budget = sum(parts.values()) - 0.7 * parts["activations and gradients"]
    split = channel.run(CELLS, out=tmp_path / "split", memory_budget=budget / 1e9, **options)
    assert split["micro_batch"] < whole["micro_batch"] / 3
    assert sum(split["planned_bytes"].values()) <= budget
    torch.testing.assert_close(weights(tmp_path / "split"), weights(tmp_path / "whole"))


@pytest.mark.parametrize("method", ["si", "ewc", "lars", "lwf"])
@pytest.mark.parametrize("model", BACKBONES)
def test_the_plan_bounds_the_measured_peak(model, method):
    trace = channel.load(cell(tx=8, rx=2), AXES)
    job = Job([trace], Options(model, "direct", method, batch=300, steps=2), torch.device("cpu"))
    measured = trace.h.nbytes + peak_bytes(functools.partial(exercise, job), torch.device("cpu"))
    assert measured <= job.plan.total <= 1.25 * measured


@pytest.mark.parametrize("seed", range(4))
def test_the_plan_covers_both_of_the_guided_head_s_paths(seed):
    trace = channel.load(cell(seed=seed, blocks=12), AXES)
    job = Job([trace], Options(method="naive", batch=32, steps=2), torch.device("cpu"))
    measured = trace.h.nbytes + peak_bytes(functools.partial(exercise, job), torch.device("cpu"))
    assert measured <= job.plan.total


def test_a_footprint_keeps_fixed_memory_apart_when_a_loop_grows_with_the_batch():
    def call(batch):
        fixed, rows = torch.zeros(10**6), torch.ones(batch, 1000)
        for start in range(0, batch, 2):
            fixed[:1000].add_(rows[start])

    assert Footprint(call, 4)(4000) == pytest.approx(4e6 + 4000 * 4000, rel=1e-3)


def exercise(job):
    for _ in range(2):
        job.learner.start_cell(job.training_windows(0))
        job.learner.step(0)
        job.learner.step(1)
        job.learner.end_cell()


def test_a_job_that_cannot_fit_is_refused_with_a_breakdown(tmp_path):
    with pytest.raises(MemoryError, match=r"data .*model .* GB, optimizer .* GB, method .*budget"):
        channel.run(CELLS, out=tmp_path / "run", **DIRECT | {"width": 100_000})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", [*METHODS, "guided", "plugins"])
def test_a_run_killed_at_any_write_resumes_to_the_same_result(
    tmp_path, monkeypatch, plugins, method
):
    own = {
        "guided": {"head": "guided"},
        "plugins": {"model": "ideas:Mlp", "method": "ideas:Shrink"},
    }
    options = DIRECT | {"steps": 4, "buffer": 20} | own.get(method, {"method": method})
    monkeypatch.setattr(training, "SECONDS_BETWEEN_CHECKPOINTS", -1)
    monkeypatch.setattr(training, "STEPS_BETWEEN_CLOCK_CHECKS", 2)
    snapshots, save = [], torch.save

    def save_and_die(state, file):
        """Keeps the directory as a kill in the middle of this write would leave it."""
        file.write(b"half a file")
        file.flush()
        snapshots.append(shutil.copytree(tmp_path / "run", tmp_path / f"killed{len(snapshots)}"))
        file.seek(0)
        save(state, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_and_die)
        expected = channel.run(CELLS, out=tmp_path / "run", **options)
    assert len(snapshots) == 10
    model = options.get("model")
    for directory in snapshots if method == "si" else snapshots[2::4]:
        found = channel.run(CELLS, out=directory, resume=True, **options)
        assert found | {"seconds": None} == expected | {"seconds": None}
        torch.testing.assert_close(
            weights(directory, model=model), weights(tmp_path / "run", model=model), rtol=0, atol=0
        )
        assert not list(directory.glob(".*"))


def test_resuming_needs_no_options_and_refuses_other_ones(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", CELLS[0])
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "end_cell", lambda self: sys.exit())
        with pytest.raises(SystemExit):
            channel.run(tmp_path / "a.npy", out=tmp_path / "run", **DIRECT)
    resume = functools.partial(channel.run, out=tmp_path / "run", resume=True, report=False)
    with pytest.raises(ValueError, match="has not finished"):
        channel.run(CELLS[1], out=tmp_path / "next", from_=tmp_path / "run", axes=AXES)
    with pytest.raises(ValueError, match="steps must stay 5"):
        resume(steps=6)
    with pytest.raises(ValueError, match="cells differ"):
        resume(CELLS[1])
    assert len(resume()["nmse_db"]) == 1


@pytest.mark.parametrize("method", ["si", "ewc", "lars", "lwf"])
def test_going_on_from_a_run_equals_learning_both_cells_at_once(tmp_path, method):
    both = channel.run(CELLS, out=tmp_path / "both", method=method, **DIRECT)
    channel.run(CELLS[0], out=tmp_path / "old", method=method, **DIRECT)
    new = channel.run(
        CELLS[1],
        out=tmp_path / "new",
        from_=tmp_path / "old",
        axes=AXES,
        device="cpu",
        report=method == "si",
    )
    torch.testing.assert_close(
        weights(tmp_path / "new"), weights(tmp_path / "both"), rtol=0, atol=0
    )
    assert new["nmse_db"] == [both["nmse_db"][0], [None, both["nmse_db"][1][1]]]
    assert [entry["measured"] for entry in new["cells"]] == [False, True]


def test_joint_training_says_that_it_needs_the_old_files(tmp_path):
    channel.run(CELLS[0], out=tmp_path / "old", method="joint", **DIRECT)
    with pytest.raises(ValueError, match="joint needs the old cells' files"):
        channel.run(CELLS[1], out=tmp_path / "new", from_=tmp_path / "old", axes=AXES)
