"""One optimizer step after a first task."""

import functools
import importlib.util
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import fastcl
from bench.harness import OURS, Call, Case

Make = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
FUSED_ADAM = functools.partial(torch.optim.Adam, fused=True)
STRENGTH = 0.6


class ForeachSI:
    """SI as an expert would write it with no kernels: six ``_foreach`` passes."""

    def __init__(self, inner: torch.optim.Optimizer, clip: float | None = None) -> None:
        self.inner, self.clip = inner, clip
        self.parameters = inner.param_groups[0]["params"]
        self.anchor, self.data, self.scratch, self.path = (
            [p.detach().to(torch.float32, copy=True) for p in self.parameters] for _ in range(4)
        )
        self.importance = [1e-3 * torch.rand_like(t) for t in self.anchor]

    @torch.no_grad()
    def step(self) -> None:
        grads = [p.grad for p in self.parameters]
        torch._foreach_copy_(self.data, grads)
        torch._foreach_copy_(self.scratch, self.parameters)
        distance = torch._foreach_sub(self.scratch, self.anchor)
        torch._foreach_addcmul_(grads, self.importance, distance, 2 * STRENGTH)
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.clip, foreach=True)
        self.inner.step()
        torch._foreach_sub_(self.scratch, self.parameters)
        torch._foreach_addcmul_(self.path, self.data, self.scratch)

    @torch.no_grad()
    def penalty(self) -> Tensor:
        terms = torch._foreach_sub(self.parameters, self.anchor)
        torch._foreach_mul_(terms, terms)
        torch._foreach_mul_(terms, self.importance)
        return STRENGTH * torch.stack([term.sum() for term in terms]).sum()

    @torch.no_grad()
    def consolidate(self) -> None:
        """With no check for values that are not finite."""
        spread = torch._foreach_sub(self.parameters, self.anchor)
        torch._foreach_mul_(spread, spread)
        torch._foreach_add_(spread, 0.1)
        torch._foreach_clamp_min_(self.path, 0)
        torch._foreach_addcdiv_(self.importance, self.path, spread)
        torch._foreach_copy_(self.anchor, self.parameters)
        torch._foreach_zero_(self.path)


def lstm_shapes(width: int, depth: int) -> list[torch.Size]:
    layers = nn.LSTM(32, width, depth, device="meta"), nn.Linear(width, 32, device="meta")
    return [p.shape for layer in layers for p in layer.parameters()]


def _parameters(shapes: list[Any], dtype: torch.dtype, device: torch.device) -> list[nn.Parameter]:
    parameters = [nn.Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def _si(parameters: list[nn.Parameter], make: Make) -> Call:
    optimizer = fastcl.SI(make(parameters), STRENGTH)
    optimizer.step()
    optimizer.consolidate()
    return optimizer.step


def _ewc(parameters: list[nn.Parameter], make: Make) -> Call:
    model = _Scaled(parameters)
    optimizer = fastcl.EWC(make(parameters))
    one = parameters[0].new_ones(1, 1)
    optimizer.consolidate(model, [(one, 2 * one)])
    return optimizer.step


class _Scaled(nn.ParameterList):
    """Gives every parameter a Fisher."""

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs * sum(parameter.mean() for parameter in self)


def _foreach(parameters: list[nn.Parameter], make: Make) -> Call:
    return ForeachSI(make(parameters)).step


def _bare(parameters: list[nn.Parameter], make: Make) -> Call:
    return make(parameters).step


def _compiled(parameters: list[nn.Parameter], make: Make) -> Call:
    def update(rows: list[list[Tensor]], count: Tensor) -> None:
        count += 1
        step_size, unbias = 1e-3 / (1 - 0.9**count), (1 - 0.999**count).rsqrt()
        for weight, data, mean, power, importance, anchor, path in rows:
            gradient = data + 2 * STRENGTH * importance * (weight - anchor)
            mean.lerp_(gradient, 0.1)
            power.lerp_(gradient * gradient, 0.001)
            move = step_size * mean / (power.sqrt() * unbias + 1e-8)
            weight -= move
            path += data * move

    rows = [[p.detach(), p.grad, *(torch.rand_like(p) for _ in range(5))] for p in parameters]
    torch.compiler.reset()
    count = torch.zeros((), device=parameters[0].device)
    return functools.partial(torch.compile(update, dynamic=False), rows, count)  # type: ignore[arg-type]


def _avalanche(parameters: list[nn.Parameter], make: Make) -> Call:
    from avalanche.training.plugins import SynapticIntelligencePlugin

    plugin, optimizer = SynapticIntelligencePlugin(STRENGTH), make(parameters)
    strategy = types.SimpleNamespace(
        model=nn.ParameterList(parameters),
        device=parameters[0].device,
        clock=types.SimpleNamespace(train_exp_counter=0),
    )

    def call() -> None:
        plugin.before_training_iteration(strategy)
        strategy.loss = torch.zeros((), device=strategy.device)
        plugin.before_backward(strategy)
        strategy.loss.backward()  # Avalanche's penalty reaches the gradient through autograd.
        optimizer.step()
        plugin.after_training_iteration(strategy)

    plugin.before_training_exp(strategy)
    call()
    plugin.after_training_exp(strategy)
    strategy.clock.train_exp_counter = 1
    plugin.before_training_exp(strategy)
    return call


def cases(device: torch.device) -> Iterator[Case]:
    def case(
        name: str,
        shapes: list[Any],
        contenders: dict[str, Any],
        bytes_each: int,
        make: Make = FUSED_ADAM,
        dtype: torch.dtype = torch.float32,
        default: bool = True,
    ) -> Case:
        size = sum(torch.Size(shape).numel() for shape in shapes)

        def setup(build: Any) -> Call:
            return build(_parameters(shapes, dtype, device), make)

        builds = {label: functools.partial(setup, build) for label, build in contenders.items()}
        title = f"{name}, {size:,} parameters"
        return Case(title, builds, size, "parameters", size * bytes_each, in_default_run=default)

    usual = {OURS: _si, "bare optimizer": _bare, "_foreach": _foreach}
    every = usual | {"torch.compile": _compiled}
    if importlib.util.find_spec("avalanche"):
        every["Avalanche"] = _avalanche
    small, large = lstm_shapes(32, 3), lstm_shapes(1110, 2)
    yield case("SI, Adam", small, every, 44)
    yield case("SI, Adam", large, every, 44)
    yield case("EWC, Adam", large, {OURS: _ewc, "bare optimizer": _bare}, 36)
    yield case("SI, Adam, 1,000 tensors", [(10, 10)] * 1000, usual, 44)
    yield case("SI, Adam, bfloat16", large, usual, 30, dtype=torch.bfloat16)
    for name in ("RMSprop", "Adafactor"):
        make = functools.partial(getattr(torch.optim, name), foreach=True)
        yield case(f"SI, {name}", large, usual, 0, make)
        yield case(f"SI, {name}", small, usual, 0, make, default=False)
    yield case("SI, Adam", lstm_shapes(200, 3), usual, 44, default=False)
    yield case("SI, Adam", large * 10, usual, 44, default=False)
