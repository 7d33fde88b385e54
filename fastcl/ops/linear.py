"""Linear layers on the packed product. On a GPU, cuBLAS is the kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fastcl.ops.backend import address, cpp
from fastcl.ops.layout import dense
from fastcl.ops.outer import outer_sum


def linear(input: Tensor, *layers: Tensor) -> Tensor:
    """Layers, each a weight and a bias, with a ReLU between them.

    For non-empty float32 tensors on the C++ backend.
    """
    width = input.shape[-1]
    for weight, bias in zip(layers[::2], layers[1::2], strict=True):
        if weight.shape != (*bias.shape, width):
            raise ValueError(
                f"an input of width {width} needs a weight [outputs, {width}] and a bias "
                f"[outputs], got {list(weight.shape)} and {list(bias.shape)}"
            )
        width = weight.shape[0]
    return _apply(dense(input), *map(dense, layers))


def reference(input: Tensor, *layers: Tensor) -> Tensor:
    for index in range(0, len(layers), 2):
        input = functional.linear(input.relu() if index else input, *layers[index : index + 2])
    return input


def _product(
    input: Tensor,
    weight: Tensor,
    transposed: bool,
    bias: Tensor | None = None,
    relu: bool = False,
    gate: Tensor | None = None,
) -> Tensor:
    depth, columns = input.shape[-1], weight.shape[0 if transposed else 1]
    output = input.new_empty((*input.shape[:-1], columns))
    workspace = input.new_empty(depth * (columns + 16) + 16)
    cpp().linear(
        input.data_ptr(),
        weight.data_ptr(),
        transposed,
        address(bias),
        relu,
        address(gate),
        input.numel() // depth,
        depth,
        columns,
        output.data_ptr(),
        workspace.data_ptr(),
        torch.get_num_threads(),
    )
    return output


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, *layers: Tensor) -> Tensor:
        saved = []
        for index in range(0, len(layers), 2):
            saved += [input, layers[index]]
            input = _product(input, layers[index], True, layers[index + 1], index + 2 < len(layers))
        ctx.save_for_backward(*saved)
        return input

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Any) -> tuple[Tensor | None, ...]:
        saved, upstream = list(map(dense, ctx.saved_tensors)), dense(upstream)
        grads: list[Tensor | None] = []
        while saved:
            weight, input = saved.pop(), saved.pop()
            grads[:0] = outer_sum(upstream, input, True)
            wanted = saved or ctx.needs_input_grad[0]
            upstream = (
                _product(upstream, weight, False, gate=input if saved else None) if wanted else None
            )
        return upstream, *grads


_apply = super(torch.autograd.Function, _Linear).apply
