import pytest
import torch
from accuracy import assert_as_accurate, interpreting
from hypothesis import example, given
from hypothesis import strategies as st

from fastcl.ops.outer import add_squared_outer, outer_sum

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 20), st.integers(1, 110), st.integers(1, 140))


def operands(sizes, device):
    samples, steps, rows, columns = map(min, sizes, (5, 18, 70, 70)) if interpreting() else sizes
    return (torch.randn(samples, steps, size, device=device) for size in (rows, columns))


@pytest.mark.parametrize("layout", ["dense", "transposed", "sliced"])
@given(sizes=SIZES)
@example(sizes=(3, 700, 50, 70))
@example(sizes=(40, 16, 403, 601))
@example(sizes=(600, 1, 7, 9))
def test_squared_per_sample_gradients(device, layout, sizes):
    def formula(left, right):
        return 1 + torch.einsum("ntr,ntc->nrc", left, right).square().sum(0)

    left, right = operands(sizes, device)
    result = torch.ones(left.shape[2], right.shape[2], device=device)
    if layout == "transposed":
        result, left = result.T.contiguous().T, left.mT.contiguous().mT
    elif layout == "sliced":
        result = result.repeat(1, 2)[:, ::2]
    add_squared_outer(result, left, right)
    assert_as_accurate(result, formula(left, right), formula(left.double(), right.double()))


@given(sizes=SIZES)
@example(sizes=(40, 16, 403, 601))
def test_ordinary_gradients(device, sizes):
    def formula(left, right):
        return torch.einsum("ntr,ntc->rc", left, right), left.sum((0, 1))

    left, right = operands(sizes, device)
    found = (
        outer_sum(left, right, True),
        formula(left, right),
        formula(left.double(), right.double()),
    )
    for values in zip(*found, strict=True):
        assert_as_accurate(*values)
