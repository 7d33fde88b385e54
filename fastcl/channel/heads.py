"""Networks from a scaled history to its future, both ``[batch, time, block, tx, rx, 2]``."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fastcl.channel import guided
from fastcl.channel.backbones import Factory, Recurrent, Sizes, Transformer


@dataclass(frozen=True)
class Architecture:
    """All that is needed to rebuild a network, beside its backbone's factory.

    The channel's sizes are the first cell's. Only the direct head's antennas are bound to them.
    """

    model: str
    head: str
    width: int
    depth: int
    window: int
    horizon: int
    blocks: int
    tx: int
    rx: int

    def build(self, factory: Factory) -> nn.Module:
        if self.head == "guided":
            sizes = Sizes(guided.FEATURES, guided.CONTEXT, self.window, self.width, self.depth)
            return guided.Guided(Backbone(factory, sizes), self.window, self.horizon)
        features = 2 * self.tx * self.rx
        sizes = Sizes(features, self.horizon * features, self.window, self.width, self.depth)
        return Direct(Backbone(factory, sizes))


class Backbone(nn.Module):
    """Holds a factory's network to the sizes that it was given."""

    def __init__(self, factory: Factory, sizes: Sizes) -> None:
        super().__init__()
        self.outputs = sizes.outputs
        if isinstance(factory, nn.Module) or not callable(factory):
            raise TypeError(f"model must be a name or a factory, got {type(factory).__name__}")
        self.network = factory(sizes)
        if not isinstance(self.network, nn.Module):
            raise TypeError(f"model must build an nn.Module, got {type(self.network).__name__}")
        built_in = type(self.network) in (Recurrent, Transformer)
        self.inference: Any = self.network.inference if built_in else None

    def forward(self, sequence: Tensor) -> Tensor:
        if self.inference and (output := self.inference(sequence)) is not None:
            return output
        output = self.network(sequence)
        if not isinstance(output, Tensor) or output.shape != (sequence.shape[0], self.outputs):
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(
                f"model must map {list(sequence.shape)} to {[len(sequence), self.outputs]}, "
                f"got {found}"
            )
        return output.float()


class Direct(nn.Module):
    """The paper's head: the backbone reads one block's matrices and emits the next ones."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, history: Tensor) -> Tensor:
        future = self.backbone(history.flatten(2))
        return future.view(history.shape[0], -1, *history.shape[2:])
