"""The fused step and the passes around other optimizers, through ``fastcl.SI``."""

from functools import partial

import pytest
import torch
from accuracy import assert_as_accurate, interpreting, widened
from hypothesis import given
from hypothesis import strategies as st
from oracles import PlainSI
from torch import optim

import fastcl

OPTIMIZERS = {
    "adam": partial(optim.Adam, lr=0.01),
    "adam-l2": partial(optim.Adam, lr=0.01, weight_decay=0.1, betas=(0.5, 0.8), eps=1e-3),
    "amsgrad-maximize": partial(optim.Adam, lr=0.01, betas=(0.0, 0.5), amsgrad=True, maximize=True),
    "adamw": partial(optim.AdamW, lr=torch.tensor(2.0**-7), weight_decay=0.5),
    "sgd": partial(optim.SGD, lr=0.05, weight_decay=0.1),
    "nesterov": partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, foreach=True),
    "dampened": partial(optim.SGD, lr=0.05, momentum=0.9, dampening=0.3, maximize=True),
    "rmsprop": partial(optim.RMSprop, lr=0.01, eps=1e-3),
    "adagrad-maximize": partial(optim.Adagrad, lr=0.05, eps=1e-3, maximize=True),
}


def train(wrapper, make, values, grads, clip):
    """Three tasks of two steps. Returns every parameter and importance, and the penalty."""
    parameters = [torch.nn.Parameter(value.clone()) for value in values]
    optimizer = wrapper(make(parameters), strength=2.0, damping=0.01, max_grad_norm=clip)
    for step, step_grads in enumerate(grads):
        for parameter, grad in zip(parameters, step_grads, strict=True):
            parameter.grad = grad.to(parameter).clone()
        optimizer.step()
        if step in (1, 3):
            optimizer.consolidate()
    return [*parameters, *map(optimizer.importance, parameters), optimizer.penalty()]


def check(make, values, clip=None):
    grads = [[torch.randn_like(value) for value in values] for _ in range(6)]
    ours = train(fastcl.SI, make, values, grads, clip)
    plain = train(PlainSI, make, values, grads, clip)
    exact = train(PlainSI, make, list(map(widened, values)), grads, clip)
    # One element's rounding is luck, so errors are compared over all tensors of a kind.
    count = len(values)
    for kind in (slice(0, count), slice(count, 2 * count)):
        joined = (torch.cat([t.flatten() for t in found[kind]]) for found in (ours, plain, exact))
        assert_as_accurate(*joined)
    if values[0].element_size() > 2:
        torch.testing.assert_close(ours[-1].cpu().double(), exact[-1], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("clip", [None, 3.0])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_rule_matches_torch_with_a_plain_penalty(device, name, clip):
    shapes = [(37, 31), (0, 3), (), (5,)]
    check(OPTIMIZERS[name], [torch.randn(shape, device=device) for shape in shapes], clip)


@pytest.mark.parametrize("name", ["adam-l2", "nesterov", "rmsprop"])
@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float16, torch.complex64, torch.complex128]
)
def test_every_dtype(device, name, dtype):
    check(OPTIMIZERS[name], [torch.randn(n, dtype=dtype, device=device) for n in (1100, 7)], 30.0)


@given(sizes=st.lists(st.integers(0, 30_000), min_size=1, max_size=5), clip=st.booleans())
def test_any_sizes_split_among_threads(device, sizes, clip):
    sizes = [size // 30 for size in sizes[:2]] if interpreting() else sizes
    values = [torch.randn(size, device=device) for size in (*sizes, 200)]
    check(OPTIMIZERS["adam"], values, 1.0 if clip else None)


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.view(2, 5, 12, 10).permute(0, 3, 1, 2),
        lambda t: t[1:-2],
        lambda t: t[::2],
        lambda t: t.view(40, 30)[:, 3:9],
    ],
    ids=["channels_last", "unaligned", "every_other", "columns"],
)
def test_views_are_stepped_and_their_neighbours_are_not(device, name, view):
    memory = torch.randn(1200, device=device)
    expected = memory.clone()
    pairs = [(fastcl.SI, memory), (PlainSI, expected)]
    grads = torch.randn(3, *view(memory).shape, device=device)
    for wrapper, storage in pairs:
        parameter = torch.nn.Parameter(view(storage))
        optimizer = wrapper(OPTIMIZERS[name]([parameter]), strength=5)
        for grad in grads:
            parameter.grad = grad.clone()
            optimizer.step()
            optimizer.consolidate()
    torch.testing.assert_close(memory, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_to_nearest(device, dtype):
    if interpreting() and dtype == torch.bfloat16:
        pytest.skip("the interpreter does not round bfloat16 as a GPU does")
    values = torch.arange(-(2**15), 2**15, 5, dtype=torch.int16, device=device).view(dtype)
    values = values[values.isfinite()]
    parameter = torch.nn.Parameter(values.clone())
    parameter.grad = values.clone()
    fastcl.SI(optim.SGD([parameter], lr=0.375, maximize=True)).step()
    assert torch.equal(parameter, (values.double() * 1.375).to(dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["sgd", "rmsprop"])
def test_a_non_finite_term_adds_nothing_to_the_path(device, name):
    parameter = torch.nn.Parameter(torch.zeros(3, device=device))
    optimizer = fastcl.SI(OPTIMIZERS[name]([parameter]))
    parameter.grad = torch.tensor([torch.nan, torch.inf, 1], device=device)
    optimizer.step()
    path = optimizer.state_dict()["state"][0]["fastcl"]["path"]
    assert path.tolist() == [0, 0, -parameter[2].item()]


def test_clipped_equals_clipping_then_stepping(device):
    ours, plain = (torch.nn.Parameter(torch.ones(50, device=device)) for _ in range(2))
    wrapped, bare = fastcl.Clipped(optim.Adam([ours]), 2.0), optim.Adam([plain])
    for scale in (0.1, 10, 1):
        ours.grad = scale * torch.randn_like(ours)
        plain.grad = ours.grad.clone()
        torch.nn.utils.clip_grad_norm_(plain, 2.0)
        wrapped.step()
        bare.step()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(wrapped.state_dict()["state"], bare.state_dict()["state"])


def test_a_step_invalidates_graphs_that_saved_the_parameter(device):
    parameter = torch.nn.Parameter(torch.ones(3, device=device))
    loss = parameter.square().sum()
    loss.backward(retain_graph=True)
    fastcl.SI(optim.Adam([parameter])).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_adam_and_sgd_never_reach_torch_s_own_step(monkeypatch):
    for kind in (optim.Adam, optim.AdamW, optim.SGD):
        parameter = torch.nn.Parameter(torch.ones(3))
        parameter.grad = torch.ones(3)
        optimizer = fastcl.SI(kind([parameter]))
        monkeypatch.setattr(kind, "step", None)
        optimizer.step()
        monkeypatch.undo()
        assert (parameter < 1).all()
