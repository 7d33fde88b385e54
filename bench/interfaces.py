"""Every public call on inputs that it was not tuned to, ranked by its gap to plain PyTorch."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastcl
from bench.harness import Call, interleaved, with_threads
from bench.step import FUSED_ADAM, ForeachSI
from fastcl.ops.toeplitz import reference as solve_dense

SIZES = {"tiny": (2, 4), "odd": (37, 100), "ten times": (1280, 128)}  # Samples, and their width.
FORMS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "complex": torch.complex64,
    "strided": torch.float32,
}
Pairs = Iterator[tuple[str, Call, Call]]  # An interface, fastcl's call, and the plain one.


class Inputs(NamedTuple):
    batch: int
    width: int
    form: str
    device: torch.device

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        order = list(range(len(shape)))[:: -1 if self.form == "strided" else 1]
        sizes = [shape[axis] for axis in order]
        return torch.randn(sizes, dtype=dtype or FORMS[self.form], device=self.device).permute(
            order
        )

    def network(self) -> nn.Module:
        kind: Any = {"dtype": FORMS[self.form], "device": self.device}
        layers = [nn.Linear(self.width, self.width, **kind) for _ in range(2)]
        return nn.Sequential(layers[0], nn.Tanh(), layers[1])


def plain_nmse(prediction: Tensor, target: Tensor) -> Tensor:
    if target.is_complex():
        prediction, target = torch.view_as_real(prediction), torch.view_as_real(target)
    axes = tuple(range(1, target.ndim))
    return ((prediction - target).square().sum(axes) / target.square().sum(axes)).mean()


def losses(inputs: Inputs) -> Pairs:
    prediction, target = (inputs.random(inputs.batch, 16, inputs.width) for _ in range(2))
    leaf = prediction.detach().requires_grad_()
    yield "nmse", lambda: fastcl.nmse(prediction, target), lambda: plain_nmse(prediction, target)
    yield (
        "nmse and its gradient",
        lambda: torch.autograd.grad(fastcl.nmse(leaf, target), leaf),
        lambda: torch.autograd.grad(plain_nmse(leaf, target), leaf),
    )
    teacher, x = inputs.network(), target[:, 0]
    lwf, guess = fastcl.LwF(teacher), prediction[:, 0].detach().requires_grad_()
    lwf.consolidate()

    def distil() -> Tensor:
        with torch.no_grad():
            taught = teacher(x)
        return 0.5 * plain_nmse(guess, x) + 0.5 * plain_nmse(guess, taught)

    yield "LwF.loss", lambda: lwf.loss(x, guess, x).backward(), lambda: distil().backward()
    yield "LwF.consolidate", lwf.consolidate, lambda: copy.deepcopy(teacher).eval()


def optimizers(inputs: Inputs) -> Pairs:
    def parameters() -> list[nn.Parameter]:
        made = [nn.Parameter(inputs.random(inputs.batch, inputs.width)) for _ in range(8)]
        for parameter in made:
            parameter.grad = torch.randn_like(parameter)
        return made

    def as_real(made: list[nn.Parameter]) -> list[nn.Parameter]:
        """Fused Adam takes no complex values."""
        views = [nn.Parameter(torch.view_as_real(p.data)) if p.is_complex() else p for p in made]
        for view in views:
            view.grad = torch.randn_like(view)
        return views

    si, plain = (
        fastcl.SI(torch.optim.Adam(parameters())),
        ForeachSI(FUSED_ADAM(as_real(parameters()))),
    )
    si.step()
    si.consolidate()
    yield "SI.step", si.step, plain.step
    yield "SI.penalty", si.penalty, plain.penalty
    yield "SI.consolidate", si.consolidate, plain.consolidate
    general = fastcl.SI(torch.optim.RMSprop(parameters(), foreach=True))
    general.step()
    general.consolidate()
    around = ForeachSI(torch.optim.RMSprop(as_real(parameters()), foreach=True))
    yield "SI.step, RMSprop", general.step, around.step
    clipped, adam = fastcl.Clipped(torch.optim.Adam(parameters()), 1), plain.inner
    yield (
        "Clipped.step",
        clipped.step,
        lambda: (nn.utils.clip_grad_norm_(plain.parameters, 1, foreach=True), adam.step()),
    )


def fishers(inputs: Inputs) -> Pairs:
    model = inputs.network()
    batch = inputs.random(inputs.batch, inputs.width), inputs.random(inputs.batch, inputs.width)
    weights = {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights: dict[str, Tensor], x: Tensor, target: Tensor) -> Tensor:
        return plain_nmse(torch.func.functional_call(model, weights, x[None]), target[None])

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))

    def plain() -> list[Tensor]:
        totals: list[Any] = [0] * len(weights)
        for part in zip(*(tensor.split(32) for tensor in batch), strict=True):
            for i, grad in enumerate(per_sample(weights, *part).values()):
                real = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
                totals[i] += real.square_().sum(0)
        return totals

    ewc = fastcl.EWC(torch.optim.Adam(model.parameters()))
    yield "fisher_diagonal", lambda: fastcl.fisher_diagonal(model, [batch]), plain
    yield "EWC.consolidate", lambda: ewc.consolidate(model, [batch]), plain


def buffers(inputs: Inputs) -> Pairs:
    count, slots, device = inputs.batch, 20 * inputs.batch, inputs.device
    rows, loss = inputs.random(count, 16, inputs.width // 4), torch.rand(count, device=device)
    buffer = fastcl.ReplayBuffer(slots)
    for _ in range(20):
        buffer.add(rows, loss=loss)
    stored, kept, seen = buffer.tensors[0].clone(), buffer.losses, itertools.count(slots, count)

    def add() -> None:
        admitted = (torch.rand(count) * next(seen) < slots).nonzero()[:, 0].to(device)
        if len(admitted):
            victims = torch.multinomial(1 / (kept + 1e-8), len(admitted))
            stored[victims], kept[victims] = rows[admitted], loss[admitted]

    def revisit() -> None:
        drawn = torch.randint(slots, (count,), device=device)
        stored.index_select(0, drawn)
        kept[drawn] = torch.where(loss.isfinite(), loss, kept[drawn])

    yield "ReplayBuffer.add", lambda: buffer.add(rows, loss=loss), add
    yield (
        "ReplayBuffer.sample, update",
        lambda: buffer.update(buffer.sample(count)[1], loss),
        revisit,
    )


def signals(inputs: Inputs) -> Pairs:
    if inputs.form not in ("complex", "strided"):
        return
    count, device = inputs.batch, inputs.device
    series = inputs.random(1000, 1, inputs.width, dtype=torch.complex64)
    sampler = fastcl.WindowSampler(series, torch.arange(900), 16, 1)
    values, steps = torch.view_as_real(series.contiguous()).flatten(1), torch.arange(17).to(device)

    def draw() -> Tensor:
        cut = values[torch.randint(900, (count, 1), device=device) + steps]
        history = cut[:, :16]
        history.addcmul_(torch.randn_like(history), history.square().mean((1, 2), True).sqrt())
        return cut.mul_(history.square().mean((1, 2), True).rsqrt())

    yield "WindowSampler.draw", lambda: sampler.draw(count, 0), draw
    size = inputs.width // 4
    column = (0.9 ** torch.arange(size, device=device) + 0j).expand(count, -1)
    b = inputs.random(count, 1, size, dtype=torch.complex64)
    yield "toeplitz_solve", lambda: fastcl.toeplitz_solve(column, b), lambda: solve_dense(column, b)


def layers(inputs: Inputs) -> Pairs:
    if inputs.form == "complex":
        return
    width, dtype = inputs.width, FORMS[inputs.form]
    x = inputs.random(inputs.batch, 5, width)
    transformer = fastcl.nn.LastStepTransformer(width, 4, 1).to(inputs.device, dtype)
    pairs: dict[str, tuple[Callable[[], Tensor], ...]] = {
        "LastStepTransformer": (lambda: transformer(x), lambda: transformer.layers(x, x[:, -1:]))
    }
    for name in ("LSTM", "GRU"):
        kinds = getattr(fastcl.nn, name), getattr(nn, name)
        both = (kind(width, width, batch_first=True).to(inputs.device, dtype) for kind in kinds)
        pairs[name] = tuple(lambda layer=layer: layer(x)[0] for layer in both)
    for name, (ours, plain) in pairs.items():
        yield f"nn.{name}, no gradients", torch.no_grad()(ours), torch.no_grad()(plain)
        yield f"nn.{name}", _with_backward(ours), _with_backward(plain)


def _with_backward(forward: Callable[[], Tensor]) -> Call:
    return lambda: forward().sum().backward()


SUBJECTS = (losses, optimizers, fishers, buffers, signals, layers)


def gaps(device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    """The worst first."""
    if not full:
        return
    rows: list[dict[str, Any]] = []
    for subject, size, form, threads in itertools.product(SUBJECTS, SIZES, FORMS, (1, 2)):
        with with_threads(threads):
            for name, ours, plain in subject(Inputs(*SIZES[size], form, device)):
                times = interleaved({"ours": ours, "plain": plain}, device, 0.06)
                rows.append(
                    {"interface": name, "size": size, "form": form, "threads": threads}
                    | {"µs": 1e6 * times["ours"], "plain / fastcl": times["plain"] / times["ours"]}
                )
    yield from sorted(rows, key=lambda row: row["plain / fastcl"])
