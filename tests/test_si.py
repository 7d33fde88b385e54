import pytest
import torch

import fastcl


def test_the_path_integral_adds_up_to_the_drop_in_loss():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    inputs, target = torch.randn(64, 4), torch.randn(64, 2) + 1
    optimizer = fastcl.SI(torch.optim.Adam(model.parameters(), 2e-4))
    losses = []
    for _ in range(500):
        optimizer.zero_grad()
        loss = (model(inputs) - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    path = sum(s["fastcl"]["path"].sum() for s in optimizer.state_dict()["state"].values())
    drop = losses[0] - (model(inputs) - target).square().mean().item()
    assert drop > 0.3
    assert path.item() == pytest.approx(drop, rel=2e-3)


def test_a_case_worked_by_hand():
    weight = torch.nn.Parameter(torch.tensor([1.0]))
    optimizer = fastcl.SI(torch.optim.SGD([weight], lr=0.5), strength=0.25, damping=1.0)
    weight.grad = torch.tensor([2.0])
    optimizer.step()  # θ: 1 → 0, so w = 2 and Ω = 2 / (1 + 1).
    optimizer.consolidate()
    assert optimizer.importance(weight) == 1
    optimizer.step()  # θ: 0 → −1, with no pull yet.
    assert optimizer.penalty() == 0.25
    optimizer.step()  # The pull is −0.5, so θ moves by −0.75 and w = 2 + 1.5.
    assert weight == -1.75
    assert weight.grad == 2
    optimizer.consolidate()
    assert optimizer.importance(weight).item() == pytest.approx(1 + 3.5 / (1.75**2 + 1))
    assert optimizer.penalty() == 0


def test_the_first_anchor_is_taken_at_the_first_step():
    weight = torch.nn.Parameter(torch.tensor([100.0]))
    optimizer = fastcl.SI(torch.optim.SGD([weight], lr=0.5), damping=1.0)
    weight.data.fill_(1.0)
    weight.grad = torch.tensor([2.0])
    optimizer.step()
    optimizer.consolidate()
    assert optimizer.importance(weight) == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"strength": -1}, ValueError),
        ({"strength": float("nan")}, ValueError),
        ({"strength": "1"}, TypeError),
        ({"damping": 0}, ValueError),
        ({"max_grad_norm": 0}, ValueError),
    ],
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        fastcl.SI(torch.optim.SGD(torch.nn.Linear(1, 1).parameters()), **options)


def test_only_an_optimizer_can_be_wrapped():
    with pytest.raises(TypeError, match="Optimizer, got Linear"):
        fastcl.SI(torch.nn.Linear(1, 1))
