import numpy as np
import pytest
import scipy.linalg
import torch
from accuracy import interpreting
from hypothesis import given
from hypothesis import strategies as st

from fastcl import toeplitz_solve


def systems(count, sides, size, noise=0.1):
    waves = torch.exp(2j * torch.pi * torch.rand(count, 3, 1) * torch.arange(size))
    column = waves.mean(1)
    column[:, 0] += noise
    return column, torch.randn(count, sides, size, dtype=torch.complex64)


@given(
    count=st.integers(1, 40),
    sides=st.integers(1, 3),
    size=st.integers(1, 33),
    noise=st.sampled_from([1, 1e-4]),
)
def test_it_matches_scipy(device, count, sides, size, noise):
    column, b = systems(
        *((min(count, 3), 1, min(size, 6)) if interpreting() else (count, sides, size)), noise
    )
    matrices = scipy.linalg.toeplitz(column.cdouble().numpy()[0]), b[0].numpy().T
    expected = torch.from_numpy(np.linalg.solve(*matrices).T)
    found = toeplitz_solve(column.flip(0).to(device), b.flip(0).to(device))[-1].cpu()
    assert (found - expected).abs().max() <= 2e-7 * expected.abs().max()


def test_gradients_match_float64(device):
    def gradients(column, b):
        column, b = column.requires_grad_(), b.requires_grad_()
        loss = (toeplitz_solve(column, b.conj()) * (1 + 2j)).real.sin().sum()
        return [grad.cpu().cfloat() for grad in torch.autograd.grad(loss, (column, b))]

    column, b = systems(11, 2, 5, noise=1)
    expected = gradients(column.cdouble(), b.cdouble())
    torch.testing.assert_close(gradients(column.to(device), b.to(device)), expected)


def test_bad_input_is_named():
    column, b = systems(2, 1, 4)
    with pytest.raises(ValueError, match=r"\[2, 4\] and \[2, 4\]"):
        toeplitz_solve(column, b[:, 0])
    with pytest.raises(TypeError, match="b must be a dense complex"):
        toeplitz_solve(column, b.real)
