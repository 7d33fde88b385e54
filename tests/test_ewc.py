import pytest
import torch
from oracles import fisher_by_loop

import fastcl


@pytest.mark.parametrize("decay", [1.0, 0.5, 0.0])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_one_quadratic_equals_a_bank_of_snapshots(device, kind, decay):
    ours, plain = torch.nn.Linear(4, 3).to(device), torch.nn.Linear(4, 3).double()
    plain.load_state_dict(ours.state_dict())
    optimizer = fastcl.EWC(kind(ours.parameters(), 0.02), strength=30, decay=decay)
    bare, bank = kind(plain.parameters(), 0.02), []

    def bank_penalty():
        terms = (
            f[n] * (p - anchor[n]) ** 2 for f, anchor in bank for n, p in plain.named_parameters()
        )
        return 30 / 2 * sum((term.sum() for term in terms), torch.zeros(()).double())

    for task in range(4):
        inputs, target = torch.randn(6, 4), torch.randn(6, 3)
        inputs[:, task] = inputs[:, 0] = 0  # Some weights have no Fisher, in one task or in all.
        for _ in range(3):
            optimizer.zero_grad()
            fastcl.nmse(ours(inputs.to(device)), target.to(device)).backward()
            optimizer.step()
            bare.zero_grad()
            (fastcl.nmse(plain(inputs.double()), target.double()) + bank_penalty()).backward()
            bare.step()
        assert optimizer.penalty().item() == pytest.approx(bank_penalty().item(), rel=1e-4)
        optimizer.consolidate(ours, [(inputs.to(device), target.to(device))])
        bank = [({n: decay * f[n] for n in f}, anchor) for f, anchor in bank]
        snapshot = {name: p.detach().clone() for name, p in plain.named_parameters()}
        bank.append((fisher_by_loop(plain, [(inputs, target)]), snapshot))
    torch.testing.assert_close(ours.weight.cpu(), plain.weight.float())
    expected = sum(fisher["weight"] for fisher, _ in bank).float()
    torch.testing.assert_close(optimizer.importance(ours.weight).cpu(), expected)


def test_state_is_two_values_per_weight_however_many_tasks():
    model = torch.nn.Linear(50, 20, bias=False)
    optimizer = fastcl.EWC(torch.optim.SGD(model.parameters()))
    for _ in range(20):
        optimizer.consolidate(model, [(torch.randn(2, 50), torch.randn(2, 20))])
    entry = optimizer.state_dict()["state"][0]["fastcl"]
    assert sum(v.nbytes for v in entry.values() if isinstance(v, torch.Tensor)) == 8 * 1000 + 4


def test_a_model_that_the_optimizer_does_not_train_is_refused():
    optimizer = fastcl.EWC(torch.optim.SGD(torch.nn.Linear(2, 2).parameters()))
    with pytest.raises(ValueError, match="in this optimizer"):
        optimizer.consolidate(torch.nn.Linear(2, 2), [(torch.ones(1, 2), torch.ones(1, 2))])
