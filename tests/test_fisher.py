import copy

import pytest
import torch
from accuracy import interpreting
from hypothesis import given
from hypothesis import strategies as st
from oracles import fisher_by_loop
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fastcl
from fastcl.fisher import fast, general


class Model(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def recurrent(kind, **options):
    def forward(m, x):
        output = m.layers(x if m.layers.batch_first else x.transpose(0, 1))[0]
        return m.out(output[:, -1] if m.layers.batch_first else output.mean(0))

    width = options.get("proj_size", 5) * (1 + options.get("bidirectional", False))
    return Model(forward, layers=kind(6, 5, **options), out=nn.Linear(width, 3))


def transformer(batch_first):
    def forward(m, x):
        x = x + m.position[:, : x.shape[1]]
        x = x if batch_first else x.transpose(0, 1)
        y = m.layers(x, x[:, -2:] if batch_first else x[-2:])
        return y if batch_first else y.transpose(0, 1)

    layers = nn.Transformer(6, 2, 1, 1, 8, batch_first=batch_first)
    return Model(forward, layers=layers, position=torch.randn(1, 9, 6))


def language_model():
    def forward(m, tokens):
        x = m.words(tokens) + m.places(torch.arange(tokens.shape[1], device=tokens.device))
        return functional.linear(m.norm(x), m.words.weight)

    words = nn.Embedding(7, 6, padding_idx=2)
    return Model(forward, words=words, places=nn.Embedding(9, 6), norm=nn.RMSNorm(6))


def images():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
        norm,
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 8, 3, padding="same", groups=4),
        nn.GroupNorm(2, 8),
        nn.ConvTranspose2d(8, 2, 3, stride=2, padding=1, output_padding=1),
        nn.MaxPool2d(2),
        nn.Dropout(),
    )


def with_class_token(m, x):
    x = torch.cat([m.token.expand(len(x), -1, -1), x], 1)
    return m.attention(x, x, x)[0][:, 0]


def with_cached_weight(m, x):
    m.weight = m.w.exp()
    return x * m.weight


def cell_loop(m, x):
    state = None
    for step in x.unbind(1):
        state = m.cell(step, state)
    return state


def learned_start(m, x):
    return m.layers(x, m.start.expand(-1, len(x), -1).contiguous())[1][0]


def complex_network():
    def forward(m, x):
        z = m.a(torch.complex(x, x.cos())).tanh()
        z = torch.add(m.gain * m.a(z.conj()), m.a.bias, alpha=2j)
        return (m.out @ z.mean(1).T).T

    weights = {
        "gain": torch.randn(6, dtype=torch.cfloat),
        "out": torch.randn(3, 6, dtype=torch.cfloat),
    }
    return Model(forward, a=nn.Linear(6, 6, dtype=torch.cfloat), **weights)


def floats(*shape):
    return lambda batch: torch.randn(batch, *shape)


def tokens(batch):
    return torch.randint(7, (batch, 4))


def linear():
    return nn.Linear(6, 6)


SEQUENCE = floats(4, 6)
# The batch is 4 as well, so that no shape gives the sample axis away.
PROVED = {
    "mlp": (lambda: nn.Sequential(linear(), nn.GELU(), nn.LayerNorm(6), linear()), floats(6)),
    "sequence": (lambda: nn.Sequential(linear(), nn.LayerNorm((4, 6)), linear()), SEQUENCE),
    "lstm": (lambda: recurrent(nn.LSTM, num_layers=2, batch_first=True, dropout=0.5), SEQUENCE),
    "gru": (lambda: recurrent(nn.GRU, num_layers=2, bidirectional=True), SEQUENCE),
    "fused": (lambda: recurrent(fastcl.nn.LSTM, bias=False), SEQUENCE),
    "start": (
        lambda: Model(
            learned_start, layers=nn.GRU(6, 5, batch_first=True), start=torch.randn(1, 1, 5)
        ),
        SEQUENCE,
    ),
    "transformer": (lambda: transformer(True), SEQUENCE),
    "time_first": (lambda: transformer(False), SEQUENCE),
    "token": (
        lambda: Model(
            with_class_token,
            attention=nn.MultiheadAttention(6, 3, batch_first=True),
            token=torch.randn(1, 1, 6),
        ),
        SEQUENCE,
    ),
    "tied": (language_model, tokens),
    "embedding": (lambda: nn.Embedding(7, 6, sparse=True), tokens),
    "twice": (
        lambda: Model(lambda m, x: m.a(m.a(x).tanh().mean(1)) - m.a.bias, a=linear()),
        SEQUENCE,
    ),
    "folded": (
        lambda: Model(
            lambda m, x: m.a(x.transpose(0, 1).flatten(0, 1)).view(4, -1, 6).sum(0), a=linear()
        ),
        SEQUENCE,
    ),
    "columns": (lambda: Model(lambda m, x: (m.w @ x.T).T, w=torch.randn(4, 6)), floats(6)),
    "complex": (complex_network, SEQUENCE),
    "conv2d": (images, floats(2, 7, 6)),
    "conv1d": (lambda: nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"), SEQUENCE),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), floats(2, 3, 4, 3)),
}
PROBED = {
    "unknown_operation": (
        lambda: Model(lambda m, x: m.a(x).erf().roll(1, 1), a=linear()),
        SEQUENCE,
    ),
    "unknown_time_first": (
        lambda: Model(lambda m, x: m.a(x.transpose(0, 1)).erf().transpose(0, 1), a=linear()),
        SEQUENCE,
    ),
    "cell": (lambda: Model(cell_loop, cell=nn.GRUCell(6, 5)), SEQUENCE),
    "rnn": (lambda: recurrent(nn.RNN), SEQUENCE),
    "projected": (lambda: recurrent(nn.LSTM, proj_size=2), SEQUENCE),
    "checkpointed": (
        lambda: Model(lambda m, x: checkpoint(m.a, x, use_reentrant=False), a=recurrent(nn.LSTM)),
        SEQUENCE,
    ),
}
GENERAL = {
    "nonlinear": (
        lambda: Model(lambda m, x: m.a(x) * m.w.exp(), a=linear(), w=torch.randn(6)),
        SEQUENCE,
    ),
    "one_hidden_use": (
        lambda: Model(lambda m, x: m.a(x) * m.a.weight.norm(), a=linear()),
        SEQUENCE,
    ),
    "transposed_twice": (lambda: Model(lambda m, x: m.a(x) @ m.a.weight, a=linear()), SEQUENCE),
    "overlapping": (
        lambda: Model(lambda m, x: x @ m.w[:, :4] + x.sin() @ m.w[:, 2:], w=torch.randn(6, 6)),
        SEQUENCE,
    ),
    "shared_by_samples": (
        lambda: Model(lambda m, x: x * m.a(m.query), a=linear(), query=torch.randn(4, 6)),
        SEQUENCE,
    ),
    "shuffled": (
        lambda: Model(lambda m, x: m.a(x.flip(0)).flip(0) + m.a(x.sin()), a=linear()),
        SEQUENCE,
    ),
    "prelu": (
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(linear()), nn.PReLU()),
        SEQUENCE,
    ),
    "conjugated": (
        lambda: Model(lambda m, x: (1j + x) @ m.w.conj(), w=torch.randn(6, 3, dtype=torch.cfloat)),
        SEQUENCE,
    ),
    "caching": (lambda: Model(with_cached_weight, w=torch.randn(6)), SEQUENCE),
    "branching": (
        lambda: Model(lambda m, x: x * m.w.exp() if x.isfinite().all() else x, w=torch.randn(6)),
        SEQUENCE,
    ),
    "reentrant": (
        lambda: Model(
            lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True), a=linear(), b=linear()
        ),
        SEQUENCE,
    ),
}
MODELS = PROVED | PROBED | GENERAL


def batches_for(model, make_inputs, sizes):
    inputs = [make_inputs(size) for size in sizes]
    with torch.no_grad():
        return [(x, torch.randn_like(copy.deepcopy(model).eval()(x))) for x in inputs]


def assert_matches(found, expected, tolerance=2e-5):
    assert list(found) == list(expected)
    # Some Fishers, such as that of attention's key bias, are nothing but rounding.
    floor = 1e-10 * max(value.abs().max() for value in expected.values())
    for name, value in expected.items():
        assert found[name].shape == value.shape
        assert (found[name].cpu() - value).abs().max() <= tolerance * value.abs().max() + floor, (
            name
        )


@pytest.fixture
def paths(monkeypatch):
    """Records which of the slower means a pass has needed."""
    used = set()
    for module, name in ((fast, "probe_weights"), (general, "add_batch")):
        function = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *a, function=function, name=name: used.add(name) or function(*a)
        )
    return used


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MODELS)
def test_it_equals_a_float64_loop_over_samples(device, name):
    build, make_inputs = MODELS[name]
    model = build()
    batches = batches_for(
        model, make_inputs, (4,) if interpreting() else (4, 1, 0, 3)[: 4 if name == "mlp" else 2]
    )
    expected = fisher_by_loop(model, batches)
    moved = [(x.to(device), y.to(device)) for x, y in batches]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches(fastcl.fisher_diagonal(model.to(device), moved), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MODELS)
def test_usual_layers_take_the_fast_path(name, paths):
    build, make_inputs = MODELS[name]
    model = build()
    fastcl.fisher_diagonal(model, batches_for(model, make_inputs, (4, 7)))
    assert ("add_batch" in paths) == (name in GENERAL)
    assert not paths or name not in PROVED


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["prelu", "caching", "conjugated"])
def test_the_general_path_takes_many_samples_at_once_and_leaves_the_model_usable(monkeypatch, name):
    monkeypatch.setattr(general, "_alone", None)
    monkeypatch.setattr(general, "GRADIENT_VALUES_AT_ONCE", 150)
    model = GENERAL[name][0]()
    batches = batches_for(model, SEQUENCE, (11,))
    expected = fisher_by_loop(model, batches)
    assert_matches(fastcl.fisher_diagonal(model, batches), expected)
    held = [x for m in model.modules() for x in vars(m).values() if isinstance(x, torch.Tensor)]
    assert all(tensor.tolist() for tensor in [*held, *model.parameters()])


def test_a_weight_that_the_loss_holds_by_reference_counts_in_full():
    model, (inputs, target) = nn.PReLU(), torch.randn(2, 5, 3)
    slope = model.weight

    def loss_fn(prediction, target):
        return (prediction * slope.exp() - target).square().sum(1)

    grads = [torch.autograd.grad(loss_fn(model(inputs), target)[i], slope)[0] for i in range(5)]
    found = fastcl.fisher_diagonal(model, [(inputs, target)], loss_fn)
    torch.testing.assert_close(found["weight"], torch.stack(grads).square().mean(0))


STEPS = [
    lambda m, x: m.a(x),
    lambda m, x: m.b(x),
    lambda m, x: m.norm(x),
    lambda m, x: x.transpose(0, 1),
    lambda m, x: x.transpose(1, 2),
    lambda m, x: x.permute(2, 0, 1),
    lambda m, x: x.reshape(2, 8, 4).tanh().reshape(4, 4, 4),
    lambda m, x: x.softmax(0),
    lambda m, x: x.softmax(-2),
    lambda m, x: x + x.mean(1),
    lambda m, x: x * x[0].sin(),
    lambda m, x: x + x.sum(0, keepdim=True),
    lambda m, x: x.flip(0),
    lambda m, x: x.roll(1, 1),
    lambda m, x: torch.cat(x.split(2)[::-1]),
    lambda m, x: torch.stack(x.unbind(1)),
    lambda m, x: functional.pad(x, (0, 0, 1, -1)),
    lambda m, x: (x @ x).asinh(),
    lambda m, x: x + m.a.bias,
    lambda m, x: x * m.b.weight,
    lambda m, x: m.layers(x)[0],
    lambda m, x: m.conv(x),
]


@pytest.mark.parametrize("seed", range(8))
@given(data=st.data())
def test_random_programs_on_a_cube(monkeypatch, seed, data):
    """Every axis has the batch's size and samples may mix, so a wrong proof has nowhere to hide."""
    steps = data.draw(
        st.lists(st.sampled_from(STEPS[seed:] + STEPS[:seed]), min_size=2, max_size=5)
    )

    torch.manual_seed(seed)
    monkeypatch.setattr(general, "_agree", lambda *_: False)  # The oracle keeps the batch whole.

    def forward(m, x):
        x = m.a(x)
        for step in steps:
            x = step(m, x)
        return x

    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "norm": nn.LayerNorm(4)}
    model = Model(forward, **parts, layers=nn.GRU(4, 4), conv=nn.Conv1d(4, 4, 1))
    inputs, target = torch.randn(2, 4, 4, 4)
    losses = fastcl.nmse(model(inputs), target, "none")
    expected = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    for loss in losses:
        grads = torch.autograd.grad(
            loss, list(model.parameters()), retain_graph=True, materialize_grads=True
        )
        for total, grad in zip(expected.values(), grads, strict=True):
            total += grad.square() / 4
    assert_matches(fastcl.fisher_diagonal(model, [(inputs, target)]), expected, 1e-3)


def test_fisher_does_not_depend_on_batch_size():
    model = recurrent(nn.LSTM)
    inputs, target = torch.randn(120, 4, 6), torch.randn(120, 3)
    whole = fastcl.fisher_diagonal(model, [(inputs, target)])
    assert_matches(
        fastcl.fisher_diagonal(model, zip(inputs.split(7), target.split(7), strict=True)), whole
    )


def test_time_first_inputs_on_the_general_path():
    model = Model(lambda m, x: m.act(m.layers(x)[0][-1]), layers=nn.GRU(6, 3), act=nn.PReLU())
    inputs, target = torch.randn(4, 4, 6), torch.randn(4, 3)
    batch_first = Model(lambda m, x: m.inner(x.transpose(0, 1)), inner=model)
    expected = fisher_by_loop(batch_first, [(inputs.transpose(0, 1), target)])
    expected = {name.removeprefix("inner."): value for name, value in expected.items()}
    assert_matches(fastcl.fisher_diagonal(model, [(inputs, target)]), expected)


def test_packed_sequences_and_several_inputs():
    def forward(m, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return m.layers(packed)[1][0]

    model = Model(forward, layers=nn.GRU(6, 3))
    batches = [((torch.randn(3, 5, 6), torch.tensor([2, 5, 3])), torch.randn(3, 3))]
    assert_matches(fastcl.fisher_diagonal(model, batches), fisher_by_loop(model, batches))


def test_a_custom_loss_frozen_and_unused_parameters(paths):
    model = Model(
        lambda m, x: m.b(m.a(x)), a=linear().requires_grad_(False), b=linear(), unused=linear()
    )
    batches = [(torch.randn(5, 6), torch.randint(6, (5,)))]
    loss = nn.CrossEntropyLoss(reduction="none")
    with torch.inference_mode():
        found = fastcl.fisher_diagonal(model, batches, loss)
    assert list(found) == ["b.weight", "b.bias", "unused.weight", "unused.bias"]
    assert_matches(found, fisher_by_loop(model, batches, loss))
    assert not paths


def test_all_zero_targets_are_not_counted():
    model, inputs, target = linear(), torch.randn(5, 6), torch.randn(5, 6)
    target[3:] = 0
    expected = fisher_by_loop(model, [(inputs[:3], target[:3])])
    assert_matches(fastcl.fisher_diagonal(model, [(inputs, target)]), expected)


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="aot_eager"), lambda m: m])
def test_compiled_and_autocast_models_take_the_fast_path(wrap, paths):
    model = nn.Sequential(linear(), nn.Tanh(), linear())
    batches = batches_for(model, SEQUENCE, (5,))
    with torch.autocast("cpu"):
        found = fastcl.fisher_diagonal(wrap(model), batches)
    found = {name.removeprefix("_orig_mod."): value for name, value in found.items()}
    assert_matches(found, fisher_by_loop(model, batches), 0.03)
    assert {value.dtype for value in found.values()} == {torch.float32}
    assert not paths


@pytest.mark.parametrize("fail", [False, True])
def test_the_model_is_left_as_it_was(fail):
    def forward(m, x):
        m.calls += 1
        return m.a(m.norm(m.layers(x)[0]))

    model = Model(forward, layers=nn.GRU(6, 6), norm=nn.BatchNorm1d(4), a=linear().eval())
    model.register_buffer("calls", torch.zeros(()))
    model.a.weight.grad = torch.ones(6, 6)
    before = copy.deepcopy(model.state_dict())
    batches = [(torch.randn(3, 4, 6), torch.randn(3, 4, 6))]
    if fail:
        with pytest.raises(RuntimeError, match="input_size"):
            fastcl.fisher_diagonal(model, [*batches, (torch.randn(3, 4, 2), None)])
    else:
        fastcl.fisher_diagonal(model, batches)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [True, True, True, False]
    assert [p.grad is None for p in model.parameters()].count(False) == 1
    assert model.a.weight.grad.eq(1).all()
    assert not model.layers._forward_hooks
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize(
    ("batches", "loss", "error", "message"),
    [
        ([], None, ValueError, "at least one sample"),
        ([(torch.ones(2, 6), torch.zeros(2, 6))], None, ValueError, "at least one sample"),
        ([torch.ones(2, 6)], None, TypeError, r"\(inputs, target\)"),
        (
            [torch.ones(2, 2, 6).unbind()],
            functional.mse_loss,
            ValueError,
            "one real loss per sample",
        ),
        ([torch.ones(2, 2, 6).unbind()], lambda p, t: t[:, 0], ValueError, "no gradient"),
    ],
)
def test_bad_input_is_named(batches, loss, error, message):
    with pytest.raises(error, match=message):
        fastcl.fisher_diagonal(linear(), batches, loss)
