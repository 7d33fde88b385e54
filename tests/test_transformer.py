import copy

import pytest
import torch
from accuracy import assert_as_accurate
from hypothesis import example, given
from hypothesis import strategies as st

import fastcl
from fastcl.ops import backend, linear


def evaluate(function, tensors):
    tensors = [t.detach().requires_grad_() for t in tensors]
    output = function(*tensors)
    return output, *torch.autograd.grad(output.sin().sum(), tensors)


@pytest.mark.parametrize("instruction_set", backend.cpp().instruction_sets())
@given(rows=st.integers(1, 70), widths=st.lists(st.integers(1, 150), min_size=2, max_size=3))
@example(rows=5, widths=[700, 300])
@example(rows=500, widths=[600, 250, 3])
def test_linear_layers_match_float64(instruction_set, rows, widths):
    tensors = [torch.randn(rows, widths[0])]
    for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        tensors += [torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)]
    with backend.force(instruction_set):
        found = evaluate(linear.linear, tensors)
    exact = evaluate(linear.reference, [t.double() for t in tensors])
    for values in zip(found, evaluate(linear.reference, tensors), exact, strict=True):
        assert_as_accurate(*values)


@pytest.mark.parametrize(
    ("batch", "steps", "width", "depth"), [(5, 7, 12, 2), (1, 1, 4, 1), (9, 16, 100, 1)]
)
def test_it_equals_torch_s_transformer_at_the_last_step(device, batch, steps, width, depth):
    ours = fastcl.nn.LastStepTransformer(width, 4, depth)
    for parameter in ours.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    plain, tokens = copy.deepcopy(ours.layers).double(), torch.randn(batch, steps, width)
    expected = plain(tokens.double(), tokens.double()[:, -1:])[:, 0]
    found = ours.to(device)(tokens.to(device))
    torch.testing.assert_close(found.cpu(), expected.float())
    found.sin().sum().backward()
    expected.sin().sum().backward()
    grads = (
        torch.cat([p.grad.flatten().cpu().float() for p in m.parameters()]) for m in (ours, plain)
    )
    torch.testing.assert_close(*grads, rtol=1e-4, atol=2e-5)
