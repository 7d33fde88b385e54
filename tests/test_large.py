"""Tensors of more than 2**31 elements. They need 14 GB, so they run only with ``-m large``."""

import pytest
import torch

import fastcl

pytestmark = pytest.mark.large
SIZE = 2**31 + 4096


@pytest.mark.parametrize(("samples", "side_by_side"), [(1, False), (4096, False), (4096, True)])
def test_nmse_reaches_the_last_element(samples, side_by_side):
    def ones():
        flat = torch.ones(SIZE, dtype=torch.bfloat16)
        return flat.view(-1, samples).T if side_by_side else flat.view(samples, -1)

    prediction, target, width = ones(), ones(), SIZE // samples
    prediction[-1, -1] = 3
    loss = fastcl.nmse(prediction.requires_grad_(), target, "sum")
    (grad,) = torch.autograd.grad(loss, prediction)
    assert loss.item() == pytest.approx(4 / width, rel=1e-6)
    assert grad[-1, -1].item() == pytest.approx(4 / width, rel=2**-8)
    assert grad[-1, -2] == grad[0, 0] == 0


def test_a_clipped_step_reaches_the_last_element():
    parameter = torch.nn.Parameter(torch.ones(SIZE, dtype=torch.bfloat16))
    parameter.grad = torch.zeros_like(parameter)
    parameter.grad[0], parameter.grad[-1] = 3, 4
    fastcl.Clipped(torch.optim.SGD([parameter], 1.25), max_grad_norm=1).step()
    assert parameter[[0, 1, -2, -1]].tolist() == pytest.approx([0.25, 1, 1, 0], abs=1e-6)


def test_a_buffer_keeps_rows_past_two_gigabytes():
    buffer = fastcl.ReplayBuffer(4, "reservoir", seed=0)
    buffer.add(torch.arange(4, dtype=torch.uint8)[:, None].expand(-1, SIZE // 3))
    drawn = set()
    for _ in range(3):
        (rows,), slots = buffer.sample(4)
        assert rows[:, -1].tolist() == slots.tolist()
        drawn.update(slots.tolist())
    assert 3 in drawn  # The slot that lies past 2**31.


def test_windows_come_from_the_end_of_a_long_series():
    series = torch.empty(SIZE // 128, 4, 16, dtype=torch.complex64)
    series[-3:] = torch.tensor([1, 1j, 2]).view(3, 1, 1)
    history, future = fastcl.WindowSampler(series, torch.tensor([len(series) - 3]), 2, 1).draw(1)
    assert torch.cat([history, future], 1)[0, :, 0].tolist() == [[1, 0], [0, 1], [2, 0]]
