"""Records a network's stages, and runs them in one C++ call. The network is its own reference."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from fastcl.ops.backend import cpp
from fastcl.ops.layout import dense

KINDS = ("linear", "linear_relu", "offset", "norm", "attention", "last", "lstm", "gru")
STAGE = struct.Struct("9q4Qd")


class Value(NamedTuple):
    """A sample's ``[rows, width]`` after some stage. The input's ``number`` is 0."""

    number: int
    rows: int
    width: int


class _Stage(NamedTuple):
    kind: str
    result: Value
    operands: tuple[Value, ...]
    weights: list[Tensor]
    setting: float


class Program:
    """It reads the weights where they lie, and so follows changes made in place.

    Weights must be contiguous float32 tensors on the CPU.
    """

    def __init__(self, steps: int, inputs: int) -> None:
        self.input = Value(0, steps, inputs)
        self._stages: list[_Stage] = []

    def linear(self, x: Value, *layers: Tensor) -> Value:
        """Layers, each a weight and a bias, with a ReLU between them."""
        for index in range(0, len(layers), 2):
            kind, width = "linear_relu" if index + 2 < len(layers) else "linear", len(layers[index])
            shapes = [(width, x.width), (width,)]
            x = self._add(kind, x.rows, width, (x,), layers[index : index + 2], shapes)
        return x

    def offset(self, x: Value, offset: Tensor) -> Value:
        return self._add("offset", x.rows, x.width, (x,), (offset,), [(x.rows, x.width)])

    def norm(self, terms: tuple[Value, ...], weight: Tensor, bias: Tensor, eps: float) -> Value:
        """Layer normalisation of one value, or of the sum of two."""
        (size,) = {term[1:] for term in terms}
        return self._add("norm", *size, terms, (weight, bias), [size[1:]] * 2, eps)

    def attention(self, query: Value, key: Value, value: Value, heads: int) -> Value:
        if key[1:] != value[1:] or key.width != query.width or query.width % heads:
            raise ValueError(f"{heads} heads cannot attend from {query} to {key} and {value}")
        return self._add("attention", *query[1:], (query, key, value), (), [], heads)

    def last(self, x: Value) -> Value:
        return self._add("last", 1, x.width, (x,), (), [])

    def recurrence(self, x: Value, lstm: bool, *weights: Tensor) -> Value:
        width = weights[1].shape[-1]
        gates = (4 if lstm else 3) * width
        shapes = [(gates, x.width), (gates, width), (gates,), (gates,)][: len(weights)]
        return self._add("lstm" if lstm else "gru", x.rows, width, (x,), weights, shapes)

    def _add(
        self,
        kind: str,
        rows: int,
        width: int,
        operands: tuple[Value, ...],
        weights: tuple[Tensor, ...],
        shapes: list,
        setting: float = 0,
    ) -> Value:
        if (found := [tuple(weight.shape) for weight in weights]) != shapes or rows * width == 0:
            raise ValueError(
                f"a {kind} stage on {list(operands[0][1:])} needs weights of the shapes {shapes}, "
                f"none empty, got {found}"
            )
        result = Value(len(self._stages) + 1, rows, width)
        # The aliases keep the memory alive if a parameter is given new data.
        self._stages.append(_Stage(kind, result, operands, [w.detach() for w in weights], setting))
        return result

    def finish(self) -> None:
        """Gives each value a slot that nothing still to be read is in."""
        last_reader = {x: stage.result for stage in self._stages for x in stage.operands}
        slots, packed = {self.input: 0}, []
        for kind, result, operands, weights, setting in self._stages:
            taken = {slot for x, slot in slots.items() if last_reader.get(x, x) >= result}
            slots[result] = min(set(range(len(taken) + 1)) - taken)
            sources = (*(slots[x] for x in operands), -1, -1)[:3]
            addresses = (*(weight.data_ptr() for weight in weights), 0, 0, 0, 0)[:4]
            sizes = (*result[1:], *operands[-1][1:], slots[result])
            packed.append(STAGE.pack(KINDS.index(kind), *sizes, *sources, *addresses, setting))
        largest = max(x.rows * x.width for x in slots)
        inputs = self.input.rows * self.input.width
        self._fields = (b"".join(packed), max(slots.values()) + 1, largest, inputs)
        self._outputs = result.rows * result.width

    def __call__(self, input: Tensor, rescale: bool) -> Tensor | None:
        """``input`` is a non-empty float32 batch of the recorded shape, on the CPU."""
        input, kernels, batch = dense(input), cpp(), input.shape[0]
        program = (*self._fields, batch, torch.get_num_threads())
        output = input.new_empty((batch, self._outputs))
        workspace = input.new_empty(kernels.inference_workspace(program))
        addresses = input.data_ptr(), output.data_ptr(), workspace.data_ptr()
        return output if kernels.infer(program, *addresses, rescale) else None
