"""Networks from ``[batch, window, inputs]`` to ``[batch, outputs]``."""

from collections.abc import Callable

from torch import Tensor, nn

Factory = Callable[[int, int, int, int], nn.Module]


class Recurrent(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.LSTM(inputs, width, depth, batch_first=True)
        self.output = nn.Linear(width, outputs)

    def forward(self, sequence: Tensor) -> Tensor:
        return self.output(self.layers(sequence)[0][:, -1])


BACKBONES: dict[str, Factory] = {"lstm": Recurrent}
