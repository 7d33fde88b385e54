"""LSTM and GRU with the whole recurrence in one kernel."""

from typing import Any

from torch import Tensor, nn

from fastcl.ops import recurrence


class LSTM(nn.LSTM):
    """``torch.nn.LSTM``: the same arguments, ``state_dict``, inputs and values.

    Projections, packed or unbatched input, dtypes other than float32 and sizes at which oneDNN or
    cuDNN is faster run through torch.
    """

    def forward(self, input: Any, hx: Any = None) -> Any:
        fused = _fused(self, input, hx)
        return super().forward(input, hx) if fused is None else (fused[0], fused[1:])


class GRU(nn.GRU):
    """``torch.nn.GRU``: the same arguments, ``state_dict``, inputs and values.

    Packed or unbatched input, dtypes other than float32 and sizes at which torch is faster run
    through torch.
    """

    def forward(self, input: Any, hx: Any = None) -> Any:
        return _fused(self, input, None if hx is None else (hx,)) or super().forward(input, hx)


def _fused(module: nn.RNNBase, input: Any, first: Any) -> tuple[Tensor, ...] | None:
    """The output and the last states, or None where torch is to compute them or raise its error."""
    if not isinstance(input, Tensor) or input.ndim != 3 or module.proj_size:
        return None
    lstm, batch = module.mode == "LSTM", input.shape[0 if module.batch_first else 1]
    state = (module.num_layers * (1 + module.bidirectional), batch, module.hidden_size)
    if first is not None and [getattr(s, "shape", None) for s in first] != [state] * (1 + lstm):
        return None
    weights = [getattr(module, name) for name in module._flat_weights_names]
    if not (
        input.shape[2] == module.input_size
        and recurrence.covers(input, first or (), weights)
        and recurrence.beats_torch(lstm, batch, module.hidden_size, input.is_cpu)
    ):
        return None
    return recurrence.stack(
        input,
        first,
        weights,
        lstm,
        module.num_layers,
        module.bidirectional,
        module.dropout if module.training else 0.0,
        module.batch_first,
    )
