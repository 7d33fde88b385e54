"""What a wrapper remembers about each parameter."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fastcl.ops.layout import components, is_flat, lies_like, local, sum_over_shards, zeros_like
from fastcl.ops.table import state_dtype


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
        total = torch.zeros((), device=device)
        for parameter in parameters:
            if parameter in self.synapses:
                synapses = self.of(parameter)
                distance = components(local(parameter.detach())) - synapses.values("anchor")
                term = distance.square_().mul_(synapses.values("importance")).sum()
                term = sum_over_shards(term, parameter) + synapses.tensors.get("offset", 0)
                total = total + term.to(device)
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
