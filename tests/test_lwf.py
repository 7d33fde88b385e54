import copy

import pytest
import torch

import fastcl


def plain_nmse(prediction, target):
    return ((prediction - target).square().sum(1) / target.square().sum(1)).mean()


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())


def test_the_teacher_is_a_frozen_eval_copy_from_the_last_hand_over(device):
    model = network().to(device)
    lwf = fastcl.LwF(model, mix=0.3)
    inputs, target = torch.randn(8, 4, device=device), torch.randn(8, 3, device=device)
    prediction = model(inputs)
    torch.testing.assert_close(lwf.loss(inputs, prediction, target), plain_nmse(prediction, target))
    for _ in range(2):
        lwf.consolidate()
        taught = copy.deepcopy(model).eval()(inputs).detach()
        torch.nn.init.normal_(model[0].weight)
        prediction = model(inputs)
        found = lwf.loss((inputs,), prediction, target)
        expected = 0.3 * plain_nmse(prediction, target) + 0.7 * plain_nmse(prediction, taught)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(v, prediction) for v in (found, expected)))
    assert model.training
    assert all(p.requires_grad for p in model.parameters())


def test_it_resumes_and_refuses_another_model(tmp_path):
    original, resumed = fastcl.LwF(network(), 0.2), fastcl.LwF(network())
    original.consolidate()
    torch.save(original.state_dict(), tmp_path / "state")
    state = torch.load(tmp_path / "state", weights_only=True)
    resumed.load_state_dict(state)
    batch = torch.randn(5, 4), torch.randn(5, 3), torch.randn(5, 3)
    assert resumed.loss(*batch) == original.loss(*batch)
    with pytest.raises(ValueError, match="another model"):
        fastcl.LwF(torch.nn.Linear(4, 3)).load_state_dict(state)
    with pytest.raises(ValueError, match="mix"):
        fastcl.LwF(network(), 1.5)
