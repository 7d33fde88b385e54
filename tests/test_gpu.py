"""What only a GPU can show: no wait for the host, and CUDA graphs."""

import contextlib

import pytest
import torch
from channels import AXES, QUICK, cell
from loops import WRAPPERS, consolidate, data, for_model, network, state_of, step

import fastcl
from fastcl import channel
from fastcl.channel import learner
from fastcl.channel.backbones import BACKBONES
from fastcl.channel.job import Job
from fastcl.channel.methods import METHODS

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(call):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def train_step(model, optimizer, loss):
    inputs, target = for_model(model, data(0))

    def call():
        optimizer.zero_grad()
        loss(inputs, model(inputs), target).backward()
        optimizer.step()

    return call


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop])
def test_a_step_never_waits_for_the_device(wrap, kind):
    model = network().cuda()
    optimizer = wrap(kind(model.parameters()), max_grad_norm=1)
    call = train_step(model, optimizer, lambda _, *pair: fastcl.nmse(*pair))
    call()
    consolidate(model, optimizer)
    with never_waiting():
        call()
    assert optimizer.penalty() > 0


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_graph_captured_before_a_hand_over_applies_the_penalty_after_it(wrap):
    def train(capture):
        model = network().cuda()
        optimizer = wrap(torch.optim.Adam(model.parameters(), 0.01, capturable=True), 50)
        lwf = fastcl.LwF(model)
        call = train_step(model, optimizer, lwf.loss)
        call = captured(call) if capture else call() or call
        call()
        consolidate(model, optimizer)
        lwf.consolidate()
        call()
        optimizer.load_state_dict(optimizer.state_dict())
        call()
        return state_of(model, optimizer)

    torch.testing.assert_close(train(True), train(False))


def test_groups_on_different_devices_share_one_clipping_norm():
    def train(second_device):
        models = [network(), network().to(second_device)]
        optimizer = fastcl.SI(
            torch.optim.SGD([{"params": m.parameters()} for m in models], 0.1), max_grad_norm=0.01
        )
        for model in models:
            step(model, torch.optim.SGD(model.parameters(), 0))
        optimizer.step()
        return [model.cpu().state_dict() for model in models]

    torch.testing.assert_close(train("cuda"), train("cpu"))


@pytest.mark.parametrize("policy", ["reservoir", "lars"])
def test_a_replay_buffer_can_be_captured(policy):
    def history(capture):
        buffer, rows = (
            fastcl.ReplayBuffer(50, policy, seed=0),
            torch.ones(32, 4, device="cuda").cumsum(0),
        )

        def call():
            buffer.add(rows.add_(1), loss=rows[:, 0])
            (items,), slots = buffer.sample(8)
            buffer.update(slots, items[:, 0] / 2)

        call = captured(call) if capture else call() or call
        with never_waiting():
            for _ in range(5):
                call()
        return buffer.tensors, buffer.losses

    torch.testing.assert_close(history(True), history(False), rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model", BACKBONES)
def test_a_run_on_graphs_equals_an_eager_one(tmp_path, monkeypatch, model, method):
    cells = [cell(), cell(seed=1)]
    options = QUICK | {"head": "direct", "model": model, "method": method, "steps": 8}
    graphed = channel.run(cells, out=tmp_path / "a", **options)
    job = Job(
        [channel.load(cells[0], AXES)],
        channel.Options(model, "direct", method),
        torch.device("cuda"),
    )
    job.learner.start_cell(job.training_windows(0))
    for index in range(learner.STEPS_BEFORE_CAPTURE + 1):
        job.learner.step(index)
    with never_waiting():
        job.learner.step(5)
    monkeypatch.setattr(learner, "STEPS_BEFORE_CAPTURE", 99)
    eager = channel.run(cells, out=tmp_path / "b", **options)
    assert graphed["backend"] == "triton"
    assert graphed["nmse_db"][-1] == pytest.approx(eager["nmse_db"][-1], abs=1e-3)
