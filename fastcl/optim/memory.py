"""What a wrapper remembers about each parameter."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastcl.ops import step as ops
from fastcl.ops.backend import Backend, forced
from fastcl.ops.layout import (
    all_local,
    components,
    is_flat,
    is_sharded,
    lies_like,
    local,
    sharding,
    sum_over_shards,
    zeros_like,
)
from fastcl.ops.table import Column, Table, kernels_for, state_dtype

Tables = list[tuple[Tensor, Table]]  # Each with one of its parameters.
_MARKS = (Tensor.data_ptr, Tensor.stride, attrgetter("dtype", "shape"))


@dataclass
class Synapses:
    """One parameter's penalty, ``Σ importance·(θ − anchor)² + offset``, and SI's path integral.

    The tensors are shaped and sharded like the parameter. For a complex one, real and imaginary
    parts are separate weights.
    """

    tensors: dict[str, Tensor]
    anchored: bool = False

    def values(self, name: str) -> Tensor:
        """A real view of this process's part of one tensor."""
        return components(local(self.tensors[name]))


class Memory:
    """It lives outside the inner optimizer's state, which torch casts to the parameters' dtype."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.tracks_path = "path" in names
        self.synapses: dict[Tensor, Synapses] = {}
        self.consolidated = False
        self._flags: dict[torch.device, Tensor] = {}
        self._tables: tuple[Any, Tables] = None, []

    def of(self, parameter: Tensor) -> Synapses:
        """The parameter's synapses, new or moved to wherever the parameter now is."""
        synapses = self.synapses.get(parameter)
        if synapses is None:
            if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("take one step() before capturing one in a CUDA graph")
            synapses = Synapses({name: _zeros(name, parameter) for name in self.names})
            self.synapses[parameter] = synapses
        for name, tensor in synapses.tensors.items():
            if not _follows(name, tensor, parameter):
                synapses.tensors[name] = _zeros(name, parameter).copy_(tensor.detach())
        return synapses

    def importance(self, parameter: Tensor) -> Tensor:
        if parameter in self.synapses:
            return self.of(parameter).tensors["importance"].clone()
        return _zeros("importance", parameter)

    def flag(self, device: torch.device) -> Tensor:
        """``consolidated`` on the device, where a captured CUDA graph sees it change."""
        if device not in self._flags:
            with torch.inference_mode(False):
                self._flags[device] = torch.full(
                    (), self.consolidated, dtype=torch.int32, device=device
                )
        return self._flags[device]

    def set_consolidated(self, consolidated: bool) -> None:
        self.consolidated = consolidated
        for flag in self._flags.values():
            flag.fill_(consolidated)

    def quadratic(self, parameters: Iterable[Tensor], device: torch.device) -> Tensor:
        """The sum of these parameters' penalties, before any strength."""
        known = [parameter for parameter in parameters if parameter in self.synapses]
        tables = self._tables_of(known)
        total = _sum_over_tables(ops.quadratic, tables)
        if known and "offset" in self.names:
            offsets = [self.synapses[p].tensors["offset"].to(device) for p in known]
            total = total + torch.stack(offsets).sum()
        wide = any(table.dtype == torch.float64 for _, table in tables)
        dtype = torch.float64 if wide else torch.float32
        if isinstance(total, Tensor):
            return total.to(device, dtype)
        return torch.scalar_tensor(total, dtype=torch.float64, device=device).to(dtype)

    def consolidate_paths(self, damping: float) -> None:
        """Turns every path integral into importance or, if that would not be finite, none."""
        stepped = [p for p, synapses in self.synapses.items() if synapses.anchored]
        tables = self._tables_of(stepped)
        if _sum_over_tables(lambda table: ops.consolidate(table, damping, False), tables) != 0:
            require_finite(((p, components(local(p.detach()))) for p in stepped), "weights")
            raise ValueError("consolidate() found non-finite importances, and kept the old ones")
        for _, table in tables:
            ops.consolidate(table, damping, True)
        self.set_consolidated(self.consolidated or bool(stepped))

    def table(self, parameters: list[Tensor], kernels: Backend, others: dict[Column, Any]) -> Table:
        """Parameters that are alike, with their synapses and the ``others``."""
        synapses = [self.of(parameter).tensors for parameter in parameters]
        columns = {Column.PARAMETER: all_local(parameters), **others}
        for name in {"importance", "anchor", "path"}.intersection(self.names):
            columns[Column[name.upper()]] = all_local([tensors[name] for tensors in synapses])
        return Table(columns, kernels)

    def _tables_of(self, parameters: list[Tensor]) -> Tables:
        """They are kept, since a penalty may be logged at every step."""
        values = all_local(parameters)
        values = values + all_local([self.synapses[p].tensors["anchor"] for p in parameters])
        marks = [forced(), *(list(map(read, values)) for read in _MARKS)]
        if marks != self._tables[0]:
            groups = sorted_by_kind(parameters, parameters).items()
            tables = [
                (next(iter(alike)), self.table(list(alike), key[0], {})) for key, alike in groups
            ]
            self._tables = marks, tables
        return self._tables[1]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_tables": (None, [])}  # Their addresses mean nothing in a copy.


def sorted_by_kind(
    parameters: list[Tensor], grads: list[Any]
) -> dict[tuple[Any, ...], dict[Tensor, int]]:
    """Those that can share a table, with their places. Each key starts with their kernels."""
    alike: dict[tuple[Any, ...], dict[Tensor, int]] = {}
    for i, (p, grad) in enumerate(zip(parameters, grads, strict=True)):
        kernels = kernels_for(local(p), local(grad))
        alike.setdefault((kernels, p.device, p.dtype.to_real(), sharding(p)), {})[p] = i
    return alike


def _sum_over_tables(run: Callable[[Table], Any], tables: Tables) -> Tensor | float:
    total: Any = 0.0
    for parameter, table in tables:
        part = run(table)
        if is_sharded(parameter):
            part = torch.as_tensor(part, dtype=torch.float64, device=table.device)
            part = sum_over_shards(part, parameter)
        both = isinstance(total, Tensor) and isinstance(part, Tensor)
        total = total + (part.to(total.device) if both else part)
    return total


def shape_of(name: str, parameter: Tensor) -> torch.Size:
    return torch.Size() if name == "offset" else parameter.shape


def _zeros(name: str, parameter: Tensor) -> Tensor:
    dtype = state_dtype(parameter)
    with torch.inference_mode(False):
        if name == "offset":
            return torch.zeros((), dtype=dtype.to_real(), device=parameter.device)
        return zeros_like(parameter, dtype)


def _follows(name: str, tensor: Tensor, parameter: Tensor) -> bool:
    if tensor.shape != shape_of(name, parameter):
        raise ValueError(
            f"a parameter changed shape from {list(tensor.shape)} to {list(parameter.shape)}, "
            "so its importances no longer apply; replace it with a new nn.Parameter"
        )
    if name == "offset" or tensor.device != parameter.device:
        return tensor.device == parameter.device
    tensor, parameter = local(tensor), local(parameter)
    return tensor.dtype == state_dtype(parameter) and (
        lies_like(tensor, parameter) or not is_flat(parameter)
    )


def require_finite(pairs: Iterable[tuple[Tensor, Tensor]], what: str) -> None:
    """Raises on every process unless the values that go with each parameter are all finite."""
    for parameter, values in pairs:
        extremes = torch.stack(values.aminmax()) if values.numel() else values
        if not sum_over_shards((extremes * 0).sum().float(), parameter) == 0:
            raise ValueError(
                f"consolidate() found non-finite {what} for a parameter of shape "
                f"{list(parameter.shape)}; the importances are as they were"
            )
