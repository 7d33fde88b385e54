"""The kernel that runs a whole backbone, with no gradients."""

import copy
import pickle

import pytest
import torch
from accuracy import assert_as_accurate
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import fastcl
from fastcl.channel import Predictor, Sizes
from fastcl.channel.backbones import BACKBONES
from fastcl.channel.heads import Architecture
from fastcl.ops import backend

on_each_instruction_set = pytest.mark.parametrize(
    "instruction_set", backend.cpp().instruction_sets()
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def disturbed(module, size=0.1):
    for parameter in module.parameters():
        parameter += size * torch.randn_like(parameter)
    return module.eval()


def in_torch_nn(network, x):
    if hasattr(network, "core"):
        tokens = network.input(x) + network.position
        return network.output(network.core.layers(tokens, tokens[:, -1:])[:, 0])
    with backend.force("torch"):
        return network.output(network.layers(x)[0][:, -1])


@on_each_instruction_set
@pytest.mark.parametrize("model", BACKBONES)
@given(
    batch=st.integers(1, 60),
    sizes=st.builds(
        Sizes,
        st.integers(1, 40),
        st.integers(1, 70),
        st.integers(1, 20),
        st.integers(1, 20).map(lambda quarter: 4 * quarter),
        st.integers(1, 3),
    ),
)
@example(batch=1, sizes=Sizes(3, 5, 70, 280, 1))
@example(batch=53, sizes=Sizes(32, 32, 3, 132, 2))
def test_a_backbone_in_one_call_matches_float64(instruction_set, model, batch, sizes):
    network = disturbed(BACKBONES[model](sizes), 0.03)
    x = torch.randn(sizes.window, batch, sizes.inputs).transpose(0, 1)
    with backend.force(instruction_set):
        found = network.inference(x)
    exact = in_torch_nn(copy.deepcopy(network).double(), x.double())
    assert_as_accurate(found, in_torch_nn(network, x), exact, ulps=16)


@pytest.mark.parametrize("model", BACKBONES)
def test_it_follows_every_change_of_the_weights(model):
    network, x = BACKBONES[model](Sizes(6, 4, 5, 8, 2)), torch.randn(3, 5, 6)
    network.inference(x)
    copies = [copy.deepcopy(network), pickle.loads(pickle.dumps(network))]
    for changed in (network, *copies):
        torch.testing.assert_close(disturbed(changed).inference(x), in_torch_nn(changed, x))
        changed.output.weight.data = torch.randn(4, 8)
        changed.output.bias = nn.Parameter(torch.randn(4))
        torch.testing.assert_close(changed.inference(x), in_torch_nn(changed, x))
    network.output.weight.data = torch.randn(8, 4).T
    assert network.inference(x) is None
    network.output.weight.data = torch.randn(4, 9)
    with pytest.raises(ValueError, match=r"shapes \[\(4, 8\)"):
        network.inference(x)


def test_it_declines_what_its_kernels_cannot_do():
    layer, x = nn.Linear(3, 2), torch.randn(4, 1, 3)
    inference = fastcl.nn.Inference([layer])
    torch.testing.assert_close(inference(x), layer(x)[:, 0])
    assert inference(x.double()) is inference(x[:0]) is inference(x / 0, rescale=True) is None
    with torch.enable_grad():
        assert inference(x) is None
    layer.double()
    assert inference(x) is None
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    for stage in (nn.ReLU(), nn.LSTM(3, 2, bidirectional=True), nn.Linear(3, 2, False), normed):
        with pytest.raises(TypeError, match="stages"):
            fastcl.nn.Inference([stage])


@pytest.mark.parametrize("head", ["direct", "guided"])
@pytest.mark.parametrize("model", BACKBONES)
@pytest.mark.parametrize("blocks", [1, 3])
def test_predictions_are_those_of_plain_torch_at_any_gain(head, model, blocks):
    architecture = Architecture(model, head, 16, 2, 8, 2, 1, 3, 2)
    predictor = Predictor(architecture, disturbed(architecture.build(BACKBONES[model]), 0.02))
    gains = torch.tensor([1e-25, 1e-12, 1, 1e20, 0]).view(-1, 1, 1, 1, 1)
    history = (gains * torch.randn(5, 11, blocks, 3, 2, dtype=torch.complex64)).conj()
    found = predictor.predict(history)
    with backend.force("torch"):
        assert fastcl.nmse(found, predictor.predict(history), "none").max() < 1e-9
    assert not found[-1].any()
    history[3, -1, 0, 0, 0] = torch.inf
    with pytest.raises(ValueError, match="item 3"):
        predictor.predict(history)
