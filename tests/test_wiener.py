"""The learned Wiener filters' kernels, against their module's own code in float64."""

import copy

import pytest
import torch
from accuracy import assert_as_accurate
from hypothesis import given
from hypothesis import strategies as st

import fastcl
from fastcl.ops import backend, wiener

pytestmark = pytest.mark.parametrize("instruction_set", backend.cpp().instruction_sets())
any_size = given(
    grid=st.tuples(st.integers(1, 4), st.integers(1, 7), st.integers(1, 9)),
    window=st.integers(2, 21),
    horizon=st.integers(1, 4),
    context=st.integers(1, 40),
)


@torch.no_grad()
def problem(grid, window, horizon, context):
    layer = fastcl.nn.LearnedWiener(window, horizon, context)
    for parameter in layer.parameters():
        parameter += 0.03 * torch.randn_like(parameter)
    tones = torch.exp(1j * torch.randn(*grid, 1) * torch.arange(window))
    series = tones * torch.rand(*grid, 1) + 0.2 * torch.randn_like(tones)
    guesses = torch.randn(*grid, layer.bins), -3 * torch.rand(grid[0], 1, 1, 1)
    return layer, [series, *guesses, torch.randn(grid[0], context)]


def in_float64(layer, inputs):
    return copy.deepcopy(layer).double(), [inputs[0].cdouble(), *(x.double() for x in inputs[1:])]


def gradients(layer, inputs, upstream):
    leaves = [x.detach().requires_grad_() for x in inputs[1:]]
    future = layer(inputs[0], *leaves)
    assert (future.grad_fn.name() == "RoundsBackward") == (backend.forced() != "torch")
    spectra, noise, *rest = torch.autograd.grad(
        future, [*leaves, *layer.parameters()], upstream.to(future.dtype)
    )
    # The noise's is one sum that can cancel to nothing, so it is judged on the spectra's scale.
    return torch.cat([spectra.flatten(), noise.flatten()]), *rest


@any_size
@torch.no_grad()
def test_values_match_float64(instruction_set, grid, window, horizon, context):
    layer, inputs = problem(grid, window, horizon, context)
    matrices = layer.to_lags, layer.to_bins, layer.blur
    with backend.force(instruction_set):
        found = wiener.predict(*inputs, matrices, list(layer.parameters()), horizon)
        assert torch.equal(found, layer(*inputs))
    with backend.force("torch"):
        wide, wide_inputs = in_float64(layer, inputs)
        # A filter's rounding errors grow with its covariance's condition number, of up to 1000.
        assert_as_accurate(found, layer(*inputs), wide(*wide_inputs), ulps=64)


def check_gradients(instruction_set, layer, inputs):
    upstream = torch.randn(layer.horizon, *inputs[0].shape[:3], dtype=torch.cfloat).movedim(0, 3)
    with backend.force(instruction_set):
        found = gradients(layer, inputs, upstream)
    with backend.force("torch"):
        plain = gradients(layer, inputs, upstream)
        exact = gradients(*in_float64(layer, inputs), upstream)
    for triple in zip(found, plain, exact, strict=True):
        assert_as_accurate(*triple, ulps=256)  # They pass through each solve twice.


@any_size
def test_gradients_match_float64(instruction_set, grid, window, horizon, context):
    check_gradients(instruction_set, *problem(grid, window, horizon, context))


def test_clamped_estimates_pass_no_gradient(instruction_set):
    layer, inputs = problem((2, 3, 4), 8, 1, 5)
    inputs[1][..., ::3] = -60
    inputs[2][0] = 9
    check_gradients(instruction_set, layer, inputs)


def test_the_series_gets_its_gradient_too(instruction_set):
    layer, inputs = problem((2, 2, 3), 6, 2, 4)
    series = inputs[0].requires_grad_()
    found = []
    for name in (instruction_set, "torch"):
        with backend.force(name):
            found += torch.autograd.grad(layer(*inputs).abs().sum(), series)
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
