"""The channel backbones in plain ``torch.nn``, with no work wasted."""

import torch
from torch import Tensor, nn

FEATURES = 32


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.Module], width: int, depth: int) -> None:
        super().__init__()
        self.layers = kind(FEATURES, width, depth, batch_first=True)
        self.output = nn.Linear(width, FEATURES)

    def forward(self, sequence: Tensor) -> Tensor:
        return self.output(self.layers(sequence)[0][:, -1])


class Transformer(nn.Module):
    """Only the last position goes through the decoder."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.input, self.output = nn.Linear(FEATURES, width), nn.Linear(width, FEATURES)
        self.position = nn.Parameter(torch.randn(32, width))
        self.layers = nn.Transformer(width, 4, depth, depth, 4 * width, 0.0, batch_first=True)

    def forward(self, sequence: Tensor) -> Tensor:
        tokens = self.input(sequence) + self.position[: sequence.shape[1]]
        return self.output(self.layers(tokens, tokens[:, -1:])[:, 0])


def plain_backbone(name: str, width: int, depth: int) -> nn.Module:
    if name == "transformer":
        return Transformer(width, depth)
    return Recurrent(getattr(nn, name.upper()), width, depth)


def parameter_count(name: str, width: int, depth: int) -> int:
    with torch.device("meta"):
        return sum(p.numel() for p in plain_backbone(name, width, depth).parameters())
