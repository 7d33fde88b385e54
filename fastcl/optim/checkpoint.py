"""A wrapper's ``state_dict``: the inner optimizer's, with our entry under each ``state[i]``.

They are nested there because ``torch.distributed.checkpoint`` drops unknown top-level keys.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from fastcl import checks
from fastcl.ops.layout import distribute_like
from fastcl.optim.memory import Memory, shape_of
from fastcl.optim.stepper import Stepper

FORMAT = 1
KEY = "fastcl"

StateDict = dict[str, Any]


def save(stepper: Stepper) -> StateDict:
    packed = stepper.inner.state_dict()
    state, memory = dict(packed["state"]), stepper.memory
    for index, parameter in zip(_indices(packed), stepper.parameters(), strict=True):
        if memory.names and parameter in memory.synapses:
            synapses = memory.of(parameter)
            flags = {"anchored": synapses.anchored, "consolidated": memory.consolidated}
            entry = {"format": FORMAT, **flags, **synapses.tensors}
            state[index] = {**state.get(index, {}), KEY: entry}
    return {**packed, "state": state, KEY: {"format": FORMAT, **stepper.settings}}


def saved_settings(packed: StateDict, stepper: Stepper) -> dict[str, Any]:
    if not isinstance(packed, dict) or not {"state", "param_groups"} <= packed.keys():
        raise ValueError("state_dict must come from an optimizer: it needs state and param_groups")
    if KEY not in packed:
        return {}
    checks.stored(packed[KEY], "this method", FORMAT, stepper.settings)
    return {name: packed[KEY][name] for name in stepper.settings}


@torch.no_grad()
def load(packed: StateDict, stepper: Stepper) -> None:
    """Checks everything first, and then writes in place."""
    inner, memory = stepper.inner, stepper.memory
    sizes = [[len(g["params"]) for g in gs] for gs in (packed["param_groups"], inner.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"state_dict is from another model: its groups hold {sizes[0]} parameters, "
            f"and this optimizer's hold {sizes[1]}"
        )
    bare, entries = dict(packed["state"]), {}
    for index, parameter in zip(_indices(packed), stepper.parameters(), strict=True):
        own = dict(packed["state"].get(index, {}))
        if entry := own.pop(KEY, None):
            _check_entry(entry, index, parameter, memory)
            entries[parameter] = entry
        _check_moments(own, index, parameter, inner)
        bare.pop(index, None)
        if own:
            bare[index] = own
    if memory.names and not entries and KEY not in packed:
        warnings.warn(
            "this state_dict is a bare optimizer's, so importances start at zero", stacklevel=4
        )
    _load_inner(inner, {k: v for k, v in packed.items() if k != KEY} | {"state": bare})
    for parameter in [*memory.synapses, *entries]:
        synapses, entry = memory.of(parameter), entries.get(parameter, {})
        synapses.anchored = bool(entry.get("anchored"))
        for name, tensor in synapses.tensors.items():
            if entry:
                tensor.copy_(distribute_like(entry[name], tensor))
            else:
                tensor.zero_()
    memory.set_consolidated(any(entry["consolidated"] for entry in entries.values()))
    stepper.plan.fingerprint = None


def _indices(packed: StateDict) -> list[Any]:
    return [index for group in packed["param_groups"] for index in group["params"]]


def _check_entry(entry: StateDict, index: Any, parameter: Tensor, memory: Memory) -> None:
    checks.stored(entry, "this method", FORMAT, ("anchored", "consolidated", *memory.names))
    for name in memory.names:
        if not isinstance(entry[name], Tensor) or entry[name].shape != shape_of(name, parameter):
            raise _other_model(index, name, entry[name], parameter)
    if memory.names and entry["anchor"].is_complex() != parameter.is_complex():
        raise _other_model(index, "anchor", entry["anchor"], parameter)


def _check_moments(state: StateDict, index: Any, parameter: Tensor, inner: Optimizer) -> None:
    """torch loads moments of any shape. Those of its own optimizers broadcast to the parameter."""
    if isinstance(inner, LBFGS) or not type(inner).__module__.startswith("torch.optim"):
        return
    for name, value in state.items():
        if isinstance(value, Tensor) and value.numel() > 1:
            sizes = zip(value.shape, parameter.shape, strict=False)
            if value.ndim != parameter.ndim or any(size not in (1, full) for size, full in sizes):
                raise _other_model(index, name, value, parameter)


def _other_model(index: Any, name: str, value: Any, parameter: Tensor) -> ValueError:
    found = f"{list(value.shape)} {value.dtype}" if isinstance(value, Tensor) else repr(value)
    return ValueError(
        f"state_dict is from another model: parameter {index} is {list(parameter.shape)} "
        f"{parameter.dtype}, and its saved {name} is {found}"
    )


def _load_inner(inner: Optimizer, packed: StateDict) -> None:
    """torch replaces the state's tensors, but a captured CUDA graph still points at the old."""
    state, groups = inner.state, inner.param_groups
    try:
        inner.load_state_dict(packed)
    except Exception:
        inner.state, inner.param_groups = state, groups
        raise
    for old, new in zip(groups, inner.param_groups, strict=True):
        if old.get("capturable") or any(p.is_cuda for p in old["params"]):
            _keep_tensors(old, new)
            for parameter in old["params"]:
                _keep_tensors(state.get(parameter, {}), inner.state.get(parameter, {}))


def _keep_tensors(old: dict[str, Any], new: dict[str, Any]) -> None:
    for name in old.keys() & new.keys():
        pair = old[name], new[name]
        if all(isinstance(t, Tensor) for t in pair) and pair[0].shape == pair[1].shape:
            new[name] = pair[0].copy_(pair[1])
