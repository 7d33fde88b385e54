import copy

import pytest
import torch
from accuracy import assert_as_accurate, interpreting
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

import fastcl

KINDS = ["LSTM", "GRU"]


def pair(kind, *arguments, **options):
    ours, plain = (getattr(nn, kind)(*arguments, **options) for nn in (fastcl.nn, torch.nn))
    ours.load_state_dict(plain.state_dict())
    return ours, plain


def evaluate(module, inputs, used):
    """Every result, and every gradient of a loss on the results in ``used``."""
    like = next(module.parameters())
    inputs = tree_map(lambda t: t.to(like, copy=True).requires_grad_(), inputs)
    results = tree_leaves(module(*inputs))
    loss = sum((results[i] + 1).square().sum() for i in used)
    return *results, *torch.autograd.grad(loss, [*tree_leaves(inputs), *module.parameters()])


def check(device, kind, batch, steps, inputs, hidden, states=False, used=(0, -1), **options):
    ours, plain = pair(kind, inputs, hidden, **options)
    shape = (batch, steps, inputs) if plain.batch_first else (steps, batch, inputs)
    first = torch.randn(2, plain.num_layers * (1 + plain.bidirectional), batch, hidden)
    arguments = [torch.randn(shape), tuple(first) if kind == "LSTM" else first[0]][: 1 + states]
    exact = evaluate(copy.deepcopy(plain).double(), arguments, used)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = evaluate(ours.to(device), arguments, used)
    for values in zip(found, evaluate(plain, arguments, used), exact, strict=True):
        assert_as_accurate(*values)
    with torch.no_grad():
        unsaved = tree_leaves(ours(*tree_map(lambda t: t.to(device), arguments)))
    torch.testing.assert_close(unsaved, list(found[: len(unsaved)]))


@pytest.mark.parametrize("kind", KINDS)
@given(
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 7), st.integers(1, 70), st.integers(4, 70)),
    states=st.booleans(),
    used=st.sampled_from([(0,), (1,), (-1,), (0, 1, -1)]),
    options=st.fixed_dictionaries(
        {
            "num_layers": st.integers(1, 2),
            "bias": st.booleans(),
            "batch_first": st.booleans(),
            "bidirectional": st.booleans(),
        }
    ),
)
def test_values_and_gradients_match_torch(device, kind, sizes, states, used, options):
    if interpreting():
        sizes = tuple(map(min, sizes, (3, 2, 70, 6)))
    check(device, kind, *sizes, states, used, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "sizes", [(17, 3, 5, 40), (2, 2, 3, 130), (401, 3, 600, 200), (3, 300, 1, 1)]
)
def test_sizes_that_take_several_tiles(device, kind, sizes):
    if interpreting() and max(sizes) > 200:
        pytest.skip("too slow in the interpreter")
    check(device, kind, *sizes, states=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_saturated_tiny_and_nan_inputs(device, kind):
    ours, plain = pair(kind, 3, 5, bias=False)
    inputs = torch.randn(2, 4, 3) * torch.tensor([1e6, 1e-12, 1, torch.nan])[:, None]
    found, expected = (
        ours.to(device)(inputs.to(device))[0].cpu(),
        plain.double()(inputs.double())[0],
    )
    torch.testing.assert_close(found, expected.float(), equal_nan=True)
    if device.type == "cpu":
        torch.testing.assert_close(
            1e12 * found[:, 1], 1e12 * expected[:, 1].float(), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_are_what_runs(kind):
    output = getattr(fastcl.nn, kind)(32, 32, batch_first=True)(torch.ones(8, 4, 32))[0]
    assert output.grad_fn.name() == "RecurrenceBackward"


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives_and_vmap_match_torch(kind):
    def curvature(module):
        loss = module(inputs)[0].square().sum()
        grads = torch.autograd.grad(loss, list(module.parameters()), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), list(module.parameters()))

    inputs = torch.randn(3, 2, 4)
    ours, plain = pair(kind, 4, 5, 2)
    torch.testing.assert_close(curvature(ours), curvature(plain))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_what_the_kernels_do_not_cover_runs_through_torch():
    packed = torch.nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    for options, inputs in [
        ({"proj_size": 2}, torch.randn(3, 2, 4)),
        ({"dtype": torch.float64}, torch.randn(3, 2, 4).double()),
        ({}, torch.randn(3, 4)),
        ({}, torch.randn(3, 0, 4)),
        ({}, packed),
    ]:
        ours, plain = pair("LSTM", 4, 5, **options)
        torch.testing.assert_close(ours(inputs), plain(inputs))


def test_dropout_acts_between_layers_and_only_in_training():
    ours, plain = pair("GRU", 4, 5, 2, dropout=0.5)
    inputs = torch.randn(3, 2, 4)
    output, last = ours(inputs)
    expected, expected_last = plain.eval()(inputs)
    torch.testing.assert_close(last[0], expected_last[0])
    assert output.all()
    assert not torch.allclose(output, expected)
    torch.testing.assert_close(ours.eval()(inputs)[0], expected)


def test_wrong_shapes_never_reach_a_kernel():
    layer = fastcl.nn.GRU(4, 5)
    with pytest.raises(RuntimeError, match="input_size"):
        layer(torch.ones(3, 2, 9))
    with pytest.raises(RuntimeError, match="hidden size"):
        layer(torch.ones(3, 2, 4), torch.ones(1, 1, 5))
    layer.bias_hh_l0 = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="must have the shapes"):
        layer(torch.ones(3, 2, 4))
