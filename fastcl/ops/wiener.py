"""``LearnedWiener`` as one C++ call each way. That module's own is the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastcl.ops.backend import address, cpp
from fastcl.ops.layout import dense, suits_cpp_float32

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
    if not (series.dtype == torch.complex64 and series.is_cpu and suits_cpp_float32(*reals)):
        return None
    if torch.is_grad_enabled() and any(t.requires_grad for t in (series, *matrices)):
        return None
    batch, blocks, antennas, window = series.shape
    bins, width, hidden = log_spectrum.shape[-1], context.shape[-1], weights[0].shape[0]
    layers = ((hidden, STATISTICS), (hidden, width), (hidden, hidden), (SHARES, hidden))
    needed = [(batch, blocks, antennas, bins), (batch, 1, 1, 1), (batch, width)]
    needed += [(bins, 2 * (window + horizon)), (2, 2 * window, bins), (bins, bins)]
    needed += [shape for layer in layers for shape in (layer, layer[:1])] * (len(weights) // 8)
    if [tensor.shape for tensor in reals] != needed or series.numel() == 0 or bins < 2 * window:
        return None
    sizes = (*series.shape, horizon, bins, width, hidden, len(weights) // 8)
    if torch.is_grad_enabled():
        return Rounds.apply(sizes, series, *reals)
    return _forward(sizes, list(map(dense, (series, *reals))), None)


def _arguments(sizes: tuple[int, ...], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """What both kernels start with."""
    addresses = list(map(address, tensors))
    return (*sizes, *addresses[4:7], torch.get_num_threads()), *addresses[:4], addresses[7:]


def _forward(sizes: tuple[int, ...], tensors: Sequence[Tensor], stages: Tensor | None) -> Tensor:
    arguments = _arguments(sizes, tensors)
    future = tensors[0].new_empty((*sizes[:3], sizes[4]))
    workspace = tensors[1].new_empty(cpp().wiener_workspace(arguments[0]))
    cpp().wiener_predict(*arguments, *map(address, (stages, future, workspace)))
    return future


class Rounds(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: tuple[int, ...], *tensors: Tensor) -> Tensor:
        spectra = tensors[1]
        stages = spectra.new_empty((sizes[0], sizes[-1], spectra.shape[1:].numel() + 1))
        ctx.sizes = sizes
        ctx.save_for_backward(stages, *tensors)
        return _forward(sizes, list(map(dense, tensors)), stages)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        stages, *tensors = map(dense, ctx.saved_tensors)
        arguments, weights = _arguments(ctx.sizes, tensors), tensors[7:]
        grads = [tensor.new_empty(tensor.shape) for tensor in tensors[1:4]]
        counts = [weight.numel() for weight in weights]
        by_thread = stages.new_zeros((arguments[0][-1], sum(counts)))
        workspace = stages.new_empty(cpp().wiener_backward_workspace(arguments[0]))
        rest = (stages, dense(upstream), *grads, by_thread, workspace)
        cpp().wiener_backward(*arguments, *map(address, rest))
        of_weights = map(Tensor.view_as, by_thread.sum(0).split(counts), weights)
        return None, None, *grads, None, None, None, *of_weights
