"""``LearnedWiener``'s forward pass as one C++ call. That module's own is the reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastcl.ops.backend import address, cpp
from fastcl.ops.layout import dense, runs_without_a_graph

STATISTICS, SHARES = 10, 12


def predict(
    series: Tensor,
    log_spectrum: Tensor,
    log_noise: Tensor,
    context: Tensor,
    matrices: Sequence[Tensor],
    weights: Sequence[Tensor],
    horizon: int,
) -> Tensor | None:
    """None where the kernel cannot take these tensors.

    ``matrices`` are the module's three fixed ones, and ``weights`` eight for each round.
    """
    reals = (log_spectrum, log_noise, context, *matrices, *weights)
    if not (series.dtype == torch.complex64 and series.is_cpu and runs_without_a_graph(*reals)):
        return None
    batch, blocks, antennas, window = series.shape
    bins, width, hidden = log_spectrum.shape[-1], context.shape[-1], weights[0].shape[0]
    layers = ((hidden, STATISTICS), (hidden, width), (hidden, hidden), (SHARES, hidden))
    needed = [(batch, blocks, antennas, bins), (batch, 1, 1, 1), (batch, width)]
    needed += [(bins, 2 * (window + horizon)), (2, 2 * window, bins), (bins, bins)]
    needed += [shape for layer in layers for shape in (layer, layer[:1])] * (len(weights) // 8)
    if [tensor.shape for tensor in reals] != needed or series.numel() == 0 or bins < 2 * window:
        return None
    tensors = [dense(tensor) for tensor in (series, *reals)]
    addresses = list(map(address, tensors))
    sizes = (*series.shape, horizon, bins, width, hidden, *addresses[4:7], torch.get_num_threads())
    future = series.new_empty((batch, blocks, antennas, horizon))
    workspace = context.new_empty(cpp().wiener_workspace(sizes))
    cpp().wiener_predict(sizes, *addresses[:4], addresses[7:], *map(address, (future, workspace)))
    return future
