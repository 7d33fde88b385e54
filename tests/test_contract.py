"""``fastcl.SI`` and ``fastcl.EWC`` go wherever their inner optimizer went."""

import copy
import io
import pickle
import warnings
from functools import partial

import pytest
import torch
from loops import WRAPPERS, assert_same, consolidate, data, network, state_of, step, two_tasks
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import fastcl

pytestmark = pytest.mark.parametrize("wrap", WRAPPERS)
both_paths = pytest.mark.parametrize("kind", [optim.Adam, optim.RMSprop])


def started(wrap, kind=optim.Adam, model=None, **options):
    """A model and its optimizer, some steps into their second task."""
    model = model or network()
    optimizer = wrap(kind(model.parameters(), 0.01), **options)
    two_tasks(model, optimizer)
    assert optimizer.penalty() > 0
    return model, optimizer


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_its_attributes_are_the_inner_optimizer_s(wrap):
    _, optimizer = started(wrap)
    assert isinstance(optimizer, optim.Optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    for name in ("param_groups", "state", "defaults"):
        assert getattr(optimizer, name) is getattr(optimizer.inner, name)
        replacement = copy.copy(getattr(optimizer, name))
        setattr(optimizer, name, replacement)
        assert getattr(optimizer.inner, name) is replacement
    assert all(s.keys() == {"step", "exp_avg", "exp_avg_sq"} for s in optimizer.state.values())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("built_first", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.CosineAnnealingLR, T_max=5),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9),
        partial(lr_scheduler.ReduceLROnPlateau, patience=0),
    ],
)
def test_schedulers_work_with_no_warning(wrap, schedule, built_first):
    def train(wrap):
        model = network()
        inner = optim.Adam(model.parameters(), 0.01)
        scheduler = schedule(inner) if built_first else None
        optimizer = wrap(inner)
        scheduler = scheduler or schedule(optimizer)
        for index in range(5):
            step(model, optimizer, index)
            scheduler.step(*[1.0][: isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)])
        return model.state_dict(), inner.param_groups[0]["lr"]

    torch.testing.assert_close(train(wrap), train(lambda inner: inner))


@both_paths
def test_each_hook_fires_once(wrap, kind):
    model, optimizer = started(wrap, kind)
    calls = []
    registrars = [register_optimizer_step_pre_hook, register_optimizer_step_post_hook]
    for owner in (optimizer, optimizer.inner):
        registrars += [getattr(owner, n) for n in dir(optim.Optimizer) if n.startswith("register_")]
    handles = [add(lambda *_, i=i: calls.append(i)) for i, add in enumerate(registrars)]
    try:
        step(model, optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
    finally:
        for handle in handles:
            handle.remove()
    assert sorted(calls) == list(range(14))


@both_paths
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_goes_on_alone(wrap, kind, clone):
    original = started(wrap, kind)
    duplicate, before = clone(original), state_of(*original)
    two_tasks(*duplicate)
    assert_same(state_of(*original), before)
    two_tasks(*original)
    assert_same(state_of(*original), state_of(*duplicate))


def test_groups_can_be_added_and_keep_their_own_settings(wrap):
    def train(kind):
        model = network()
        optimizer = wrap(kind(model[0].parameters(), 0.01))
        two_tasks(model, optimizer)
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.1, "maximize": True})
        two_tasks(model, optimizer)
        assert optimizer.importance(model[2].weight).any()
        assert "strength" in repr(optimizer)
        optimizer.zero_grad()
        assert all(p.grad is None for p in model.parameters())
        return state_of(model, optimizer)

    torch.testing.assert_close(train(optim.Adam), train(type("Subclass", (optim.Adam,), {})))


@pytest.mark.parametrize("kind", [optim.Adam, optim.RMSprop, type("Subclass", (optim.SGD,), {})])
def test_a_closure_equals_the_plain_loop(wrap, kind):
    plain, closed = started(wrap, kind), started(wrap, kind)
    expected = step(*plain)

    def closure():
        closed[1].zero_grad()
        loss = fastcl.nmse(closed[0](data(0)[0]), data(0)[1])
        loss.backward()
        return loss

    with torch.no_grad():
        assert closed[1].step(closure) == expected
    assert_same(state_of(*closed), state_of(*plain))


def test_lbfgs_finds_the_minimum_of_loss_plus_penalty(wrap):
    model, optimizer = started(wrap, model=nn.Linear(4, 3).double(), strength=5)
    optimizer.inner = optim.LBFGS(
        model.parameters(), max_iter=200, line_search_fn="strong_wolfe", tolerance_change=1e-15
    )
    inputs, target = (t.double() for t in data(7))

    def closure():
        optimizer.zero_grad(set_to_none=False)
        loss = fastcl.nmse(model(inputs), target)
        loss.backward()
        return loss

    closure()
    entry = copy.deepcopy(optimizer.state_dict()["state"][0]["fastcl"])
    start, first_grad = model.weight.detach().clone(), model.weight.grad.clone()
    optimizer.step(closure)
    closure()
    pull = (10 if wrap is fastcl.SI else 5) * entry["importance"] * (model.weight - entry["anchor"])
    assert pull.abs().max() > 1e-3
    assert (model.weight.grad + pull).abs().max() < 1e-6
    if wrap is fastcl.SI:
        path = optimizer.state_dict()["state"][0]["fastcl"]["path"]
        torch.testing.assert_close(path, entry["path"] - first_grad * (model.weight - start))


@pytest.mark.parametrize(
    "kind",
    [
        optim.RMSprop,
        optim.Adagrad,
        optim.Adafactor,
        optim.Muon,
        partial(type("Subclass", (optim.SGD,), {}), momentum=0.9, nesterov=True, foreach=True),
    ],
)
def test_with_no_penalty_the_general_path_is_bit_for_bit(wrap, kind):
    bare_model, model = network(bias=False), network(bias=False)
    bare, optimizer = kind(bare_model.parameters(), 0.01), wrap(kind(model.parameters(), 0.01))
    for index in range(6):
        if index == 3:
            consolidate(model, optimizer)
            optimizer.strength = 0
        step(bare_model, bare, index)
        step(model, optimizer, index)
    assert_same(model.state_dict(), bare_model.state_dict())
    assert optimizer.importance(model[0].weight).any()


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, partial(optim.SGD, momentum=0.9)])
def test_the_inner_optimizer_can_go_on_alone(wrap, kind):
    bare_model, model = network(), network()
    bare, optimizer = kind(bare_model.parameters(), 0.01), wrap(kind(model.parameters(), 0.01))
    for index in range(6):
        step(bare_model, bare, index)
        step(model, optimizer.inner if index in (2, 5) else optimizer, index)
    torch.testing.assert_close(model.state_dict(), bare_model.state_dict())
    torch.testing.assert_close(optimizer.inner.state_dict()["state"], bare.state_dict()["state"])


def test_replacing_the_inner_optimizer_keeps_the_importances(wrap):
    model, optimizer = started(wrap)
    before = optimizer.penalty()
    optimizer.inner = optim.SGD(list(model.parameters())[::-1], 0.01)
    torch.testing.assert_close(optimizer.penalty(), before)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert optimizer.penalty() < before


def test_a_bare_checkpoint_loads_with_a_warning(wrap):
    model, optimizer = started(wrap)
    bare = reloaded(optimizer.inner.state_dict())
    with pytest.warns(UserWarning, match="importances start at zero"):
        optimizer.load_state_dict(bare)
    assert optimizer.penalty() == 0
    assert_same(optimizer.inner.state_dict()["state"], bare["state"])
    two_tasks(model, optimizer)
    assert optimizer.penalty() > 0


@pytest.mark.filterwarnings("error")
@both_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_it_resumes_bit_for_bit_with_its_state_in_full_precision(wrap, kind, dtype):
    model, optimizer = started(wrap, kind, network().to(dtype), strength=3, max_grad_norm=0.5)
    resumed_model = copy.deepcopy(model)
    resumed = wrap(kind(resumed_model.parameters()))
    resumed.load_state_dict(reloaded(optimizer.state_dict()))
    two_tasks(model, optimizer)
    two_tasks(resumed_model, resumed)
    assert_same(state_of(resumed_model, resumed), state_of(model, optimizer))
    assert resumed.importance(resumed_model[0].weight).dtype == torch.promote_types(
        dtype, torch.float32
    )


def test_loading_and_consolidating_write_in_place(wrap):
    def addresses():
        entry = optimizer.state_dict()["state"][0]["fastcl"]
        return [value.data_ptr() for value in entry.values() if isinstance(value, torch.Tensor)]

    model, optimizer = started(wrap)
    before = addresses()
    consolidate(model, optimizer)
    optimizer.load_state_dict(reloaded(optimizer.state_dict()))
    assert addresses() == before


@both_paths
def test_parameters_with_no_gradient_are_skipped(wrap, kind):
    model, optimizer = started(wrap, kind, max_grad_norm=1)
    model[0].requires_grad_(False)
    before = copy.deepcopy(model[0].state_dict())
    two_tasks(model, optimizer)
    assert_same(model[0].state_dict(), before)
    optimizer.zero_grad()
    state = state_of(model, optimizer)
    optimizer.step()
    assert_same(state_of(model, optimizer), state)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.SparseAdam])
@pytest.mark.parametrize("clip", [None, 0.1])
def test_a_sparse_gradient_is_penalised_on_its_own_rows(wrap, kind, clip):
    def train(strength):
        torch.manual_seed(0)
        model = nn.Embedding(5, 3, sparse=True)
        optimizer = wrap(kind(model.parameters(), 0.1), strength=strength, max_grad_norm=clip)
        for index, rows in enumerate(([0, 1, 1, 2], [0, 1], [1, 1, 3])):
            batch = torch.tensor(rows), torch.ones(len(rows), 3)
            before = model.weight.detach().clone()
            optimizer.zero_grad()
            fastcl.nmse(model(batch[0]), batch[1]).backward()
            optimizer.step()
            if index == 0:
                optimizer.consolidate(*([model, [batch]] if wrap is fastcl.EWC else []))
        assert (model.weight != before).any(1).tolist() == [False, True, False, True, False]
        return model.weight[1], optimizer.importance(model.weight)

    (free, importance), (held, _) = train(0), train(50)
    assert importance.any(1).tolist() == [True, True, True, False, False]
    assert not torch.allclose(free, held)


@both_paths
def test_a_lazily_conjugated_gradient_is_read_as_it_shows(wrap, kind):
    def train(resolve):
        torch.manual_seed(0)
        parameter = nn.Parameter(torch.randn(5, dtype=torch.cfloat))
        optimizer = wrap(kind([parameter]))
        for grad in torch.randn(2, 5, dtype=torch.cfloat).conj():
            parameter.grad = grad.resolve_conj() if resolve else grad
            optimizer.step()
        return parameter, optimizer.state_dict()["state"]

    assert_same(train(False), train(True))


def test_a_parameter_that_is_listed_twice_is_stepped_as_torch_steps_it(wrap):
    def train(wrap):
        model = network()
        with warnings.catch_warnings(action="ignore"):
            optimizer = wrap(optim.SGD([*model.parameters(), model[0].weight], 0.1))
        step(model, optimizer)
        return model.state_dict()

    assert_same(train(wrap), train(lambda inner: inner))


@both_paths
def test_storage_may_move_between_steps(wrap, kind):
    still, (model, optimizer) = started(wrap, kind), started(wrap, kind)
    abandoned = model[0].weight.data
    kept = abandoned.clone()
    model[0].weight.data = kept.T.contiguous().T
    for state in optimizer.state.values():
        state.update(copy.deepcopy(state))
    two_tasks(*still)
    two_tasks(model, optimizer)
    torch.testing.assert_close(state_of(model, optimizer), state_of(*still))
    assert torch.equal(abandoned, kept)


def test_importances_follow_a_change_of_dtype_and_swapped_parameters(wrap):
    model, optimizer = started(wrap, optim.SGD)
    before = optimizer.penalty()
    model = copy.deepcopy(model.double())
    optimizer.param_groups[0]["params"] = list(model.parameters())
    torch.testing.assert_close(optimizer.penalty(), before.double())
    two_tasks(model, optimizer)
    assert optimizer.importance(model[0].weight).dtype == torch.float64


def test_an_optimizer_that_rebinds_data_is_followed(wrap):
    class Rebinding(optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data = parameter.data - 0.01 * parameter.grad

    found, expected = started(wrap, Rebinding), started(wrap, optim.SGD)
    torch.testing.assert_close(found[1].state_dict()["state"], expected[1].state_dict()["state"])


@pytest.mark.parametrize("kind", [optim.Adam, partial(optim.Adam, fused=True), optim.RMSprop])
def test_a_grad_scaler_unscales_and_skips(wrap, kind):
    plain, (model, optimizer) = started(wrap, kind), started(wrap, kind)
    scaler = torch.amp.GradScaler("cpu")
    for poison in (1.0, torch.inf, torch.nan, 1.0):
        optimizer.zero_grad()
        scaler.scale(poison * fastcl.nmse(model(data(0)[0]), data(0)[1])).backward()
        scaler.step(optimizer)
        scaler.update()
        if poison == 1:
            step(*plain)
        assert_same(state_of(model, optimizer), state_of(*plain))


@both_paths
def test_with_accumulation_the_penalty_counts_once(wrap, kind):
    whole, (model, optimizer) = started(wrap, kind), started(wrap, kind)
    step(*whole)
    optimizer.zero_grad()
    for inputs, target in zip(*(t.chunk(2) for t in data(0)), strict=True):
        (fastcl.nmse(model(inputs), target) / 2).backward()
    optimizer.step()
    torch.testing.assert_close(state_of(model, optimizer), state_of(*whole))


def test_consolidating_before_any_step_or_twice_is_harmless(wrap):
    model = network()
    optimizer = wrap(optim.Adam(model.parameters(), 0.01))
    consolidate(model, optimizer)
    two_tasks(model, optimizer)
    consolidate(model, optimizer)
    once = optimizer.importance(model[0].weight)
    consolidate(model, optimizer)
    assert wrap is fastcl.EWC or torch.equal(optimizer.importance(model[0].weight), once)
    two_tasks(model, optimizer)
    assert 0 < optimizer.penalty() < torch.inf


@pytest.mark.parametrize("fault", ["weights", "importances", "exception"])
def test_a_failed_consolidation_changes_nothing(wrap, fault):
    def broken():
        yield data(0)
        raise OSError("the disk went away")

    model, optimizer = started(wrap)
    if fault == "weights":
        model[2].bias.data[0] = torch.inf
    elif wrap is fastcl.SI:
        optimizer.state_dict()["state"][3]["fastcl"]["path"].fill_(3e38)
    batches = broken() if fault == "exception" else [(data(0)[0] * torch.nan, data(0)[1])]
    before = state_of(model, optimizer)
    with pytest.raises((ValueError, OSError), match=r"non-finite|disk"):
        optimizer.consolidate(*([model, batches] if wrap is fastcl.EWC else []))
    assert_same(state_of(model, optimizer), before)
    assert model.training


def test_a_step_that_raises_gives_the_gradients_back(wrap):
    model, optimizer = started(wrap, optim.RMSprop)
    grads = [p.grad for p in model.parameters()]
    optimizer.param_groups[0]["alpha"] = None
    with pytest.raises(TypeError):
        optimizer.step()
    assert all(p.grad is grad for p, grad in zip(model.parameters(), grads, strict=True))


def test_a_state_dict_that_does_not_fit_is_refused_whole(wrap):
    model, optimizer = started(wrap)
    before = state_of(model, optimizer)
    other = started(
        wrap,
        model=nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3, bias=False), nn.PReLU()),
    )[1]
    wider = started(wrap, model=nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 3)))[1]
    newer = copy.deepcopy(optimizer.state_dict())
    newer["state"][3]["fastcl"]["format"] = 2
    for state, message in [
        (other.state_dict(), "another model"),
        (wider.inner.state_dict(), "another model"),
        (started(wrap, model=nn.Linear(4, 3))[1].state_dict(), "another model"),
        (started(next(w for w in WRAPPERS if w is not wrap))[1].state_dict(), "this method"),
        (newer, "format 2"),
        (model.state_dict(), "from an optimizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
        assert_same(state_of(model, optimizer), before)
