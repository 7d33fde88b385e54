import sys

import pytest
import torch
from accuracy import assert_as_accurate, widened
from hypothesis import example, given
from hypothesis import strategies as st

import fastcl

DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.complex64,
    torch.complex128,
]


@pytest.fixture
def never_copied(monkeypatch):
    monkeypatch.setattr(sys.modules["fastcl.ops.nmse"], "CHEAP_TO_COPY", 0)


def formula(prediction, target, reduction):
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    prediction, target = (t.to(dtype).reshape(len(t), -1) for t in (prediction, target))
    losses = (prediction - target).abs().square().sum(1) / target.abs().square().sum(1)
    return losses if reduction == "none" else getattr(losses, reduction)()


def evaluate(function, prediction, target, reduction="mean", weight=1.0, wrt=(True, True)):
    inputs = [t.detach().requires_grad_(w) for t, w in zip((prediction, target), wrt, strict=True)]
    loss = function(*inputs, reduction)
    upstream = torch.arange(1, loss.numel() + 1).view_as(loss).to(loss) * weight
    return loss, *torch.autograd.grad(loss, [t for t in inputs if t.requires_grad], upstream)


def check(prediction, target, *options):
    results = (
        evaluate(fastcl.nmse, prediction, target, *options),
        evaluate(formula, prediction, target, *options),
        evaluate(formula, widened(prediction), widened(target), *options),
    )
    for ours, plain, exact in zip(*results, strict=True):
        assert_as_accurate(ours, plain, exact)


@given(
    batch=st.integers(1, 40),
    trailing=st.lists(st.integers(1, 19), max_size=2),
    dtype=st.sampled_from(DTYPES),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    weight=st.sampled_from([1.0, -0.25]),
    wrt=st.sampled_from([(True, False), (False, True), (True, True)]),
)
def test_values_and_gradients_match_float64(device, batch, trailing, dtype, reduction, weight, wrt):
    prediction, target = torch.randn(2, batch, *trailing, dtype=dtype, device=device)
    check(prediction, target + 4, reduction, weight, wrt)


@pytest.mark.parametrize(
    "shape",
    [(1, 70_001), (3, 40_000), (70, 1000), (2100, 32), (100, 1), (100, 2), (100, 4), (99, 8)],
)
@pytest.mark.parametrize("wrt", [(True, False), (True, True)])
def test_long_short_and_many_samples(device, shape, wrt):
    prediction, target = torch.randn(2, *shape, device=device)
    check(prediction, target + 4, "mean", 1.0, wrt)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(0, 2),
        lambda t: t[:, ::2, 1:],
        lambda t: t[:1].expand(5, -1, -1),
        lambda t: t.conj(),
        lambda t: t.conj().imag,
        lambda t: t.flatten()[1:-5].view(-1, 6).real,
    ],
)
def test_strides_and_lazy_signs_are_honoured(device, view):
    prediction = view(torch.randn(6, 7, 8, dtype=torch.complex64, device=device))
    target = torch.randn(prediction.shape, dtype=prediction.dtype, device=device)
    check(prediction, target)
    check(target, prediction)


@pytest.mark.parametrize("width", [5, 300, 20_000])
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(torch.float32, e) for e in (-110, -70, -40, 70, 120)]
    + [(torch.float64, e) for e in (-900, 900)],
)
def test_scale_does_not_matter(device, width, dtype, exponent):
    prediction, target = torch.randn(2, 3, width, dtype=dtype, device=device)
    gains = torch.tensor([[1], [2.0**exponent], [1]], dtype=dtype, device=device)
    loss, grad, _ = evaluate(fastcl.nmse, prediction * gains, target * gains, "none")
    expected, expected_grad, _ = evaluate(formula, prediction, target, "none")
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(grad * gains, expected_grad)


@pytest.mark.parametrize("width", [4, 700])
def test_all_zero_targets_are_left_out(device, width):
    prediction, target = torch.randn(2, 5, width, device=device)
    target[[1, 3]] = 0
    kept = [0, 2, 4]
    loss, grad = evaluate(fastcl.nmse, prediction, target, wrt=(True, False))
    expected, expected_grad, _ = evaluate(formula, prediction[kept], target[kept])
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(grad[kept], expected_grad)
    assert not grad[[1, 3]].any()
    assert not fastcl.nmse(prediction, target, "none")[[1, 3]].any()
    assert not any(t.any() for t in evaluate(fastcl.nmse, prediction, 0 * target))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_nothing_to_measure_gives_zero(device, shape):
    loss, grad, _ = evaluate(fastcl.nmse, *torch.ones(2, *shape, device=device))
    assert loss == 0
    assert grad.shape == shape


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("side", "value"), [(0, torch.nan), (1, torch.nan), (1, torch.inf)])
def test_nan_stays_in_its_sample(device, side, value):
    pair = torch.randn(2, 3, 20, device=device)
    pair[side, 1, 7] = value
    losses, grad, _ = evaluate(fastcl.nmse, *pair, "none")
    assert losses.isnan().tolist() == grad.isnan().any(1).tolist() == [False, True, False]
    assert fastcl.nmse(*pair).isnan()


def test_a_perfect_prediction_gives_exactly_zero(device):
    target = torch.randn(4, 33, device=device)
    assert not any(t.any() for t in evaluate(fastcl.nmse, target.clone(), target))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_is_read_exactly(device, dtype):
    values = torch.arange(-(2**15), 2**15, 3, dtype=torch.int16, device=device).view(dtype)
    values = values[(values.abs() > 1e-30) & (values.abs() < 1e30)]
    losses = fastcl.nmse(values * 0.5, values, "none")
    torch.testing.assert_close(
        losses, formula((values * 0.5).double(), values.double(), "none").float()
    )


def test_a_scaled_float16_loss_keeps_its_small_gradients(device):
    target = 100 * torch.randn(64, 500, device=device).half()
    check(target * 1.01, target, "mean", 65536.0, (True, False))


def test_mixed_precisions_are_promoted(device):
    check(torch.randn(4, 9, device=device).bfloat16().float(), torch.randn(4, 9, device=device))
    prediction, target = torch.randn(4, 9, device=device).bfloat16(), torch.randn(4, 9).to(device)
    assert fastcl.nmse(prediction, target) == fastcl.nmse(prediction.float(), target)


def test_a_retained_graph_gives_the_same_gradient_again(device):
    prediction = torch.randn(4, 9, device=device, requires_grad=True)
    loss = fastcl.nmse(prediction, torch.randn(4, 9, device=device))
    loss.backward(retain_graph=True)
    once = prediction.grad.clone()
    loss.backward()
    torch.testing.assert_close(prediction.grad, 2 * once)


def test_changing_the_result_in_place_does_not_change_the_gradient(device):
    prediction, target = torch.randn(2, 4, 9, device=device, requires_grad=True)
    losses = fastcl.nmse(prediction, target, "none").mul_(3)
    expected = torch.autograd.grad(3 * formula(prediction, target, "sum"), target)
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), target), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_higher_and_forward_derivatives(dtype):
    pair = [torch.randn(3, 4, dtype=dtype, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(
        fastcl.nmse, pair, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(fastcl.nmse, pair)


def test_it_works_under_vmap_and_compile():
    prediction, target = torch.randn(2, 3, 5, 7)
    expected = torch.func.vmap(torch.func.grad(lambda p, t: formula(p, t, "mean")))
    torch.testing.assert_close(
        torch.func.vmap(torch.func.grad(fastcl.nmse))(prediction, target),
        expected(prediction, target),
    )
    compiled = torch.compile(fastcl.nmse, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(
        evaluate(compiled, prediction, target), evaluate(formula, prediction, target)
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2, 3), torch.ones(2, 1)), ValueError, r"\[2, 3\] and \[2, 1\]"),
        ((torch.ones(()), torch.ones(())), ValueError, "batch"),
        ((torch.ones(2), [1.0, 2.0]), TypeError, "target must be a tensor"),
        ((torch.ones(2).long(), torch.ones(2)), TypeError, "prediction.*int64"),
        ((torch.ones(2).cfloat(), torch.ones(2)), TypeError, "both complex"),
        ((torch.ones(2), torch.ones(2).to_sparse()), TypeError, "dense"),
        ((torch.ones(2), torch.ones(2, device="meta")), ValueError, "one device"),
        ((torch.ones(2), torch.ones(2), "avg"), ValueError, "reduction.*'avg'"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        fastcl.nmse(*arguments)


@given(
    shape=st.tuples(st.sampled_from([3, 8, 37, 600]), st.integers(1, 9), st.integers(1, 20)),
    orders=st.lists(st.permutations(range(3)), min_size=1, max_size=2),
    dtype=st.sampled_from(DTYPES),
    gaps=st.booleans(),
)
@example(shape=(1100, 9, 15), orders=[[2, 1, 0]], dtype=torch.complex64, gaps=False)
@example(shape=(37, 3, 5), orders=[[1, 2, 0]], dtype=torch.bfloat16, gaps=True)
def test_any_order_in_memory_matches_float64(device, never_copied, shape, orders, dtype, gaps):
    def stored_as(order):
        sizes = (shape[0], shape[1], shape[2] + gaps)
        tensor = torch.empty_permuted(sizes, order, dtype=dtype, device=device)
        return tensor.normal_()[:, :, : shape[2]]

    check(stored_as(orders[0]), stored_as(orders[-1]).add_(4), "none")


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_samples_side_by_side_may_have_any_scale(device, never_copied, dtype):
    gains = torch.tensor([1, 1e-30, 1e30, 0, torch.nan, 1e-12, 1, 1, 1], device=device)
    prediction, target = (torch.randn(2, 70, 9, dtype=dtype, device=device) * gains).mT
    found = evaluate(fastcl.nmse, prediction, target, "none")
    expected = evaluate(fastcl.nmse, prediction.contiguous(), target.contiguous(), "none")
    for ours, dense in zip(found, expected, strict=True):
        scale = gains[:, None] if ours.ndim == 2 else 1
        torch.testing.assert_close(ours * scale, dense * scale, equal_nan=True)
