"""A small network's forward pass without the cost of calling each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastcl.nn.transformer import LastStepTransformer
from fastcl.ops import recurrence
from fastcl.ops.inference import Program, Value
from fastcl.ops.layout import is_flat, suits_cpp_float32

Stage = nn.Linear | nn.LSTM | nn.GRU | LastStepTransformer | tuple[nn.Module, str]


class Inference:
    """Runs ``stages`` in one C++ call, from ``[batch, steps, inputs]`` to ``[batch, outputs]``.

    A stage is an ``nn.Linear`` with a bias; a one-way ``nn.LSTM`` or ``nn.GRU``, which passes on
    its last output; a :class:`LastStepTransformer`; or a module and the name of its
    ``[steps, width]`` parameter, which is added. They run as in eval mode, with no hooks, on their
    weights of the moment.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        if not stages:
            raise ValueError("stages must not be empty")
        self._stages = tuple(stages)
        self._places: list[tuple[dict[str, Any], str]] = []
        for stage in self._stages:
            if isinstance(stage, tuple):
                self._places.append((stage[0]._parameters, stage[1]))
            elif _is_covered(stage):
                modules = stage.modules()
                self._places += [(m._parameters, n) for m in modules for n in _own_parameters(m)]
            else:
                raise TypeError(f"stages must be layers that Inference covers, got {stage}")
        self._lstm_width = max((s.hidden_size for s in stages if isinstance(s, nn.LSTM)), default=0)
        self._recorded: tuple[Any, Program | None] = None, None

    def __call__(self, input: Tensor, rescale: bool = False) -> Tensor | None:
        """The result, or None where the caller should run the layers itself.

        That is with gradients enabled, on other devices and dtypes, and at sizes where torch is
        faster.

        Args:
            rescale: Divide each sample by the RMS of its complex pairs, and multiply its result by
                that. A sample that is not finite then also gives None.
        """
        if not (
            not torch.is_grad_enabled()
            and suits_cpp_float32(input)
            and input.ndim == 3
            and input.numel() > 0
            and recurrence.beats_torch(True, input.shape[0], self._lstm_width, True)
        ):
            return None
        key = input.shape[1:], [owner[name].data_ptr() for owner, name in self._places]
        recorded_for, program = self._recorded
        if key != recorded_for:
            self._recorded = _, program = key, self._record(*key[0])
        return None if program is None else program(input, rescale)

    def _record(self, steps: int, inputs: int) -> Program | None:
        weights = [owner[name] for owner, name in self._places]
        if not suits_cpp_float32(*weights) or not all(
            is_flat(weight) and weight.is_contiguous() for weight in weights
        ):
            return None
        program = Program(steps, inputs)
        x = program.input
        for stage in self._stages:
            x = _record_stage(program, stage, x)
        program.finish()
        return program


def _own_parameters(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]


def _is_covered(stage: object) -> bool:
    if isinstance(stage, nn.LSTM | nn.GRU):
        plain = _own_parameters(stage) == stage._flat_weights_names
        return plain and not stage.bidirectional and not stage.proj_size
    if isinstance(stage, nn.Linear):
        return _own_parameters(stage) == ["weight", "bias"]
    return isinstance(stage, LastStepTransformer)


def _record_stage(program: Program, stage: Stage, x: Value) -> Value:
    if isinstance(stage, tuple):
        return program.offset(x, getattr(*stage))
    if isinstance(stage, nn.Linear):
        return program.linear(x, stage.weight, stage.bias)
    if isinstance(stage, LastStepTransformer):
        return stage.record(program, x)
    for weights in stage.all_weights:
        x = program.recurrence(x, isinstance(stage, nn.LSTM), *weights)
    return program.last(x)
