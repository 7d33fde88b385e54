"""Networks from a scaled history to its future, both ``[batch, time, block, tx, rx, 2]``."""

from dataclasses import dataclass

from torch import Tensor, nn

from fastcl import checks
from fastcl.channel.backbones import BACKBONES


@dataclass(frozen=True)
class Architecture:
    """All that is needed to rebuild a network."""

    model: str
    head: str
    width: int
    depth: int
    window: int
    horizon: int
    tx: int
    rx: int

    def build(self) -> nn.Module:
        factory = BACKBONES[checks.choice("model", self.model, BACKBONES)]
        features = 2 * self.tx * self.rx
        return Direct(factory(features, self.horizon * features, self.width, self.depth))


class Direct(nn.Module):
    """The paper's head: the backbone reads one block's matrices and emits the next ones."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, history: Tensor) -> Tensor:
        return self.backbone(history.flatten(2)).view(history.shape[0], -1, *history.shape[2:])
