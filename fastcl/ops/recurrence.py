"""LSTM and GRU layers whose gate gradients can be observed. ``torch.nn``'s are the reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastcl.ops.backend import address, backend_for, cpp, forced, triton
from fastcl.ops.layout import dense, kernel_can_differentiate
from fastcl.ops.outer import outer_sum

MAX_WEIGHTS = 2**31 - 1
# Up to this many inputs and units, each thread sums the weights' gradients in its own cache.
CACHED_WIDTH = 200


def covers(input: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Whether the kernels can take these tensors, whose shapes the caller has checked."""
    device = input.device
    return (
        backend_for(input, *states, *weights) != "torch"
        and input.numel() > 0
        and input.layout == torch.strided
        and not torch.is_autocast_enabled(device.type)
        and all(t.dtype == torch.float32 and t.device == device for t in (input, *states, *weights))
        and all(weight.numel() <= MAX_WEIGHTS for weight in weights)
    )


def beats_torch(lstm: bool, batch: int, hidden: int, on_cpu: bool) -> bool:
    """Whether to run the kernels at this size, or hand over to oneDNN or cuDNN."""
    if forced() is not None:
        return True
    if not on_cpu:
        return hidden <= triton("recurrence").WIDEST_IN_ONE_LAUNCH
    # Each thread streams all the weights at each step, which only enough rows pay for. Torch has
    # no fused GRU on the CPU.
    return not lstm or hidden <= 256 or batch >= 32 * torch.get_num_threads()


def stack(
    input: Tensor,
    first: Sequence[Tensor] | None,
    weights: Sequence[Tensor],
    lstm: bool,
    layers: int,
    bidirectional: bool,
    dropout: float,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """The output and the last states. Everything is laid out as in ``torch.nn``."""
    input = input if batch_first else input.transpose(0, 1)
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    lasts = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            states = [dense(state[index]) for state in first or ()]
            own = list(map(dense, weights[index * each : (index + 1) * each]))
            sequence = dense(input.flip(1) if direction else input)
            _check_shapes(lstm, sequence, states, own)
            arguments = (sequence, *(*states, None, None)[:2], *(*own, None, None)[:4])
            keep = torch.is_grad_enabled() and any(
                t.requires_grad for t in (sequence, *states, *own)
            )
            output, *last = (
                _apply(lstm, *arguments) if keep else _forward(lstm, arguments, False)[0]
            )
            outputs.append(output.flip(1) if direction else output)
            lasts.append(last)
        input = torch.cat(outputs, 2) if bidirectional else outputs[0]
        if dropout and layer < layers - 1:
            input = torch.dropout(input, dropout, True)
    output = input if batch_first else input.transpose(0, 1).contiguous()
    return output, *map(torch.stack, zip(*lasts, strict=True))


def _check_shapes(lstm: bool, input: Tensor, states: list[Tensor], weights: list[Tensor]) -> None:
    hidden = weights[1].shape[-1]
    gates = (4 if lstm else 3) * hidden
    needed = [(gates, input.shape[2]), (gates, hidden), (gates,), (gates,)][: len(weights)]
    needed += [(input.shape[0], hidden)] * len(states)
    found = [tensor.shape for tensor in (*weights, *states)]
    if found != needed:
        raise ValueError(
            f"for an input of shape {list(input.shape)}, a layer's weights and states must have "
            f"the shapes {list(map(list, needed))}, got {list(map(list, found))}"
        )


def _layer(
    lstm: bool, input: Tensor, weight_ih: Tensor, weight_hh: Tensor, weight_gradients: bool = False
) -> tuple[Any, Tensor]:
    """The C++ kernels' first argument, and their working memory."""
    addresses = (weight_ih.data_ptr(), weight_hh.data_ptr())
    layer = (lstm, *input.shape, weight_hh.shape[1], *addresses, torch.get_num_threads())
    return layer, input.new_empty(cpp().recurrence_workspace(layer, weight_gradients))


def _forward(lstm: bool, arguments: Any, keep: bool) -> tuple[tuple[Tensor, ...], Tensor | None]:
    input, first_hidden, first_cell, weight_ih, weight_hh, *biases = arguments
    batch, steps, _ = input.shape
    hidden = weight_hh.shape[1]
    output, last_hidden = input.new_empty((batch, steps, hidden)), input.new_empty((batch, hidden))
    last_cell = input.new_empty((batch, hidden)) if lstm else None
    saved = input.new_empty((batch, steps, 5 if lstm else 4, hidden)) if keep else None
    results: tuple[Any, ...] = (output, last_hidden, last_cell, saved)
    if backend_for(input) == "triton":
        triton("recurrence").forward(*arguments, *results)
    else:
        layer, workspace = _layer(lstm, input, weight_ih, weight_hh)
        buffers = (input, *biases, first_hidden, first_cell, *results, workspace)
        cpp().recurrence_forward(layer, *map(address, buffers))
    return results[: 3 if lstm else 2], saved


class Recurrence(torch.autograd.Function):
    """One direction of one layer.

    If its node has an ``observer``, the backward pass calls that with each product's gradient and
    input, ``(delta_ih, input, delta_hh, previous)``, in place of forming the weights' gradients.
    """

    @staticmethod
    def forward(ctx: Any, lstm: bool, *arguments: Tensor | None) -> tuple[Tensor, ...]:
        results, saved = _forward(lstm, arguments, True)
        ctx.save_for_backward(*arguments, results[0], saved)
        ctx.set_materialize_grads(False)
        ctx.lstm, ctx.observer, ctx.kernels = lstm, None, backend_for(results[0])
        ctx.sequence_inputs = sum(tensor is not None for tensor in arguments[:3])
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        *arguments, output, saved = ctx.saved_tensors
        if not all(grad is None or kernel_can_differentiate(grad) for grad in upstream):
            return None, *_reference_gradients(ctx.lstm, arguments, upstream)
        tensors = [t if t is None else dense(t) for t in (*arguments, output, saved, upstream[0])]
        needed = ctx.needs_input_grad[1:]
        grads = _backward(ctx, tensors, upstream[1:], needed)
        return None, *(grad if need else None for grad, need in zip(grads, needed, strict=True))


def _backward(
    ctx: Any, tensors: list[Any], grad_last: tuple[Tensor | None, ...], needed: tuple[bool, ...]
) -> list[Tensor | None]:
    input, first_hidden, first_cell, *weights, output, saved, grad_output = tensors
    batch, steps, hidden = output.shape
    grad_states = [
        input.new_zeros((batch, hidden))
        if grad is None
        else input.new_empty(grad.shape).copy_(grad)
        for grad in grad_last
    ]
    grad_hidden, grad_cell = (*grad_states, None)[:2]
    grad_input = torch.empty_like(input) if needed[0] else None
    wants_weights = ctx.observer is None and any(needed[3:])
    in_cache = wants_weights and ctx.kernels == "cpp" and input.shape[2] + hidden <= CACHED_WIDTH
    grads = [torch.empty_like(w) if in_cache and w is not None else None for w in weights]
    products: list[Any] = [None] * 3
    if not in_cache:
        delta = input.new_empty((batch, steps, weights[0].shape[0]))
        products = [delta, delta if ctx.lstm else torch.empty_like(delta), torch.empty_like(output)]
    buffers = (
        first_hidden,
        first_cell,
        output,
        saved,
        grad_output,
        grad_hidden,
        grad_cell,
        grad_input,
        *products,
    )
    if ctx.kernels == "triton":
        triton("recurrence").backward(*weights[:2], *buffers)
    else:
        layer, workspace = _layer(ctx.lstm, input, weights[0], weights[1], in_cache)
        addresses = map(address, (input, *buffers, workspace))
        cpp().recurrence_backward(layer, *addresses, list(map(address, grads)))
        del workspace
    delta_ih, delta_hh, previous = products
    if ctx.observer is not None:
        ctx.observer((delta_ih, input, delta_hh, previous))
    elif wants_weights and not in_cache:
        grads[0::2] = outer_sum(delta_ih, input, weights[2] is not None)
        grads[1::2] = outer_sum(delta_hh, previous, weights[2] is not None)
    return [grad_input, grad_hidden, grad_cell, *grads]


_apply = super(torch.autograd.Function, Recurrence).apply


def _reference_gradients(
    lstm: bool, arguments: list[Any], upstream: tuple[Tensor | None, ...]
) -> list[Tensor | None]:
    """Differentiates torch's own layer, whose backward pass is itself differentiable."""
    with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        # Views keep apart the gradients of a tensor that is passed twice.
        tensors = [None if tensor is None else tensor.view_as(tensor) for tensor in arguments]
        input, weights = tensors[0], [t for t in tensors[3:] if t is not None]
        assert input is not None
        zeros = input.new_zeros((len(input), weights[1].shape[1]))
        first = [(zeros if state is None else state)[None] for state in tensors[1:3]]
        layer: Any = torch.lstm if lstm else torch.gru
        settings = (len(weights) == 4, 1, 0.0, True, False, True)
        output, *last = layer(input, first if lstm else first[0], weights, *settings)
        results = [output, *(state[0] for state in last)]
    pairs = [pair for pair in zip(results, upstream, strict=True) if pair[1] is not None]
    wanted = [t for t in tensors if t is not None and t.requires_grad]
    outputs, grads = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, wanted, grads, create_graph=torch.is_grad_enabled())
    by_tensor = dict(zip(wanted, found, strict=True))
    return [None if tensor is None else by_tensor.get(tensor) for tensor in tensors]
