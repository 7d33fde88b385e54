"""Networks from ``[batch, window, inputs]`` to ``[batch, outputs]``."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastcl

HEADS = 4


class Sizes(NamedTuple):
    """What a backbone's factory is given."""

    inputs: int
    outputs: int
    window: int
    width: int
    depth: int


Factory = Callable[[Sizes], nn.Module]


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.LSTM | nn.GRU], sizes: Sizes) -> None:
        super().__init__()
        self.layers = kind(sizes.inputs, sizes.width, sizes.depth, batch_first=True)
        self.output = nn.Linear(sizes.width, sizes.outputs)
        self.inference = fastcl.nn.Inference([self.layers, self.output])

    def forward(self, sequence: Tensor) -> Tensor:
        if sequence.is_cuda and torch.is_autocast_enabled("cuda"):
            # Autocast would run cuDNN's layers in float16, whatever type was asked for.
            with torch.autocast("cuda", enabled=False):
                return self(sequence.float())
        last = self.layers(sequence)[1]
        hidden = last[0] if isinstance(last, tuple) else last
        # Under torch 2.11's export, an LSTM's state has one more axis of size 1.
        return self.output(hidden[-1].flatten(0, -2))


class Transformer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.input = nn.Linear(sizes.inputs, sizes.width)
        self.position = nn.Parameter(0.5 * torch.randn(sizes.window, sizes.width))
        self.core = fastcl.nn.LastStepTransformer(sizes.width, HEADS, sizes.depth)
        self.output = nn.Linear(sizes.width, sizes.outputs)
        stages = self.input, (self, "position"), self.core, self.output
        self.inference = fastcl.nn.Inference(stages)

    def forward(self, sequence: Tensor) -> Tensor:
        return self.output(self.core(self.input(sequence) + self.position))


BACKBONES: dict[str, Factory] = {
    "lstm": functools.partial(Recurrent, fastcl.nn.LSTM),
    "gru": functools.partial(Recurrent, fastcl.nn.GRU),
    "transformer": Transformer,
}
