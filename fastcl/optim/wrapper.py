"""Everything that lets a wrapper stand wherever its inner optimizer stood."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastcl import checks
from fastcl.optim import checkpoint
from fastcl.optim.memory import Memory
from fastcl.optim.stepper import Closure, Stepper


class Setting:
    """A checked option that may be changed between steps, and is saved with the state."""

    def __init__(self, check: Callable[[str, Any], float | None]) -> None:
        self.check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, wrapper: Any, owner: type) -> Any:
        return self if wrapper is None else wrapper._stepper.settings[self.name]

    def __set__(self, wrapper: Any, value: float | None) -> None:
        wrapper._stepper.settings[self.name] = self.check(self.name, value)


def _of_inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.inner, name), lambda self, value: setattr(self.inner, name, value)
    )


class Wrapper(Optimizer):
    """An optimizer that steps another one, through the fused kernels where it can."""

    max_grad_norm = Setting(
        lambda name, value: None if value is None else checks.number(name, value, above=True)
    )
    param_groups = _of_inner("param_groups")
    defaults = _of_inner("defaults")

    def __init__(
        self, inner: Optimizer, remembers: tuple[str, ...], pull_per_strength: float
    ) -> None:
        _check_inner(inner)
        # This sets up hooks as Optimizer.__init__ does, without taking over the parameters.
        self.__setstate__({"_stepper": Stepper(inner, Memory(remembers), pull_per_strength)})

    _stepper: Stepper

    @property
    def inner(self) -> Optimizer:
        """The wrapped optimizer. Replacing it between tasks keeps the importances."""
        return self._stepper.inner

    @inner.setter
    def inner(self, optimizer: Optimizer) -> None:
        _check_inner(optimizer)
        self._stepper.attach(optimizer)

    @property
    def state(self) -> Any:
        state = self.inner.state
        # From a flattened checkpoint, torch restores only the keys that it finds here.
        if sys._getframe(1).f_code.co_name == "_unflatten_optim_state_dict":
            return {p: [*state.get(p, ()), checkpoint.KEY] for p in self._stepper.parameters()}
        return state

    @state.setter
    def state(self, value: Any) -> None:
        self.inner.state = value

    @torch._disable_dynamo
    def step(self, closure: Closure | None = None) -> Any:
        """One step on the data gradient plus the penalty's. ``.grad`` is left as it was."""
        inner: Any = self._stepper.inner
        args, kwargs = (inner,), {"closure": closure}
        for hook in inner._optimizer_step_pre_hooks.values():
            args, kwargs = hook(inner, args, kwargs) or (args, kwargs)
        loss = self._stepper.step(*args[1:], **kwargs)
        inner._opt_called = True  # A scheduler built before wrapping warns without it.
        for hook in inner._optimizer_step_post_hooks.values():
            hook(inner, args, kwargs)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    def state_dict(self) -> checkpoint.StateDict:
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        packed = checkpoint.save(self._stepper)
        for rewrite in self._optimizer_state_dict_post_hooks.values():
            packed = rewrite(self, packed) or packed
        return packed

    def load_state_dict(self, state_dict: checkpoint.StateDict) -> None:
        """Restores the inner optimizer, the importances and the settings, or else nothing."""
        for rewrite in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = dict(state_dict)
            state_dict = rewrite(self, state_dict) or state_dict
        saved = checkpoint.saved_settings(state_dict, self._stepper)
        settings = {name: getattr(type(self), name).check(name, saved[name]) for name in saved}
        checkpoint.load(state_dict, self._stepper)
        self._stepper.settings.update(settings)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getattr__(self, name: str) -> Any:
        # Private names stay ours: GradScaler must not see the inner's _step_supports_amp_scaling.
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._stepper.inner, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"_stepper": self._stepper}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._stepper.settings.items())
        return f"{type(self).__name__}({self.inner!r}, {settings})"


class Regulariser(Wrapper):
    """A wrapper with a quadratic penalty."""

    strength = Setting(checks.number)

    def importance(self, parameter: Tensor) -> Tensor:
        """A copy of the parameter's consolidated importance, in its shape.

        For a complex parameter, the real and imaginary parts are those of its two components.
        """
        if not isinstance(parameter, Tensor):
            raise TypeError(f"parameter must be a tensor, got {type(parameter).__name__}")
        memory = self._stepper.memory
        if parameter not in memory.synapses and parameter not in set(self._stepper.parameters()):
            raise ValueError(
                f"parameter must be one of this optimizer's, got one of shape "
                f"{list(parameter.shape)} that is not"
            )
        return memory.importance(parameter)

    def penalty(self) -> Tensor:
        """The penalty's value, for logging. ``step`` applies it, so do not add it to the loss."""
        return self._stepper.penalty()


def _check_inner(optimizer: Any) -> None:
    kind = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"the optimizer to wrap must be a torch.optim.Optimizer, got {kind}")
    if isinstance(optimizer, Wrapper) or "_optimizer_step_pre_hooks" not in vars(optimizer):
        raise TypeError(
            f"the optimizer to wrap must be a plain one, got {kind}, which is itself a wrapper; "
            "wrap with fastcl first, and hand the result to the framework"
        )
    for group in optimizer.param_groups:
        if group.get("differentiable"):
            raise ValueError("the optimizer to wrap must have differentiable=False, got True")
        for parameter in group["params"]:
            if parameter.layout != torch.strided:
                raise TypeError(f"parameters must be dense tensors, got {parameter.layout}")
