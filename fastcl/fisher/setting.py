"""Puts a model in the state that a Fisher pass needs, and back."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastcl.ops import recurrence


class _ObservableRecurrences(TorchFunctionMode):
    """Sends LSTMs and GRUs to our kernels: oneDNN and cuDNN keep gate gradients to themselves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            return func(*args, **(kwargs or {}))
        if func in (torch.lstm, torch.gru) and not isinstance(args[3], list | tuple):  # Not packed.
            input, first, weights, biased, layers, _, _, bidirectional, batch_first = args
            lstm = func is torch.lstm
            first = first if lstm else (first,)
            projected = len(weights) != layers * (1 + bidirectional) * (4 if biased else 2)
            if not projected and recurrence.covers(input, first, weights):
                settings = (lstm, layers, bidirectional, 0.0, batch_first)
                return recurrence.stack(input, first, weights, *settings)
        with torch.backends.cudnn.flags(enabled=False):  # It has no backward pass in eval mode.
            return func(*args)


@contextmanager
def measuring(model: nn.Module) -> Iterator[None]:
    """Eval mode, gradients on, nothing compiled. Modes and buffers are put back afterwards."""
    modules = list(model.modules())
    modes = [module.training for module in modules]
    buffers = [
        (module, name, buffer, buffer._version, buffer.clone())
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and not buffer.is_inference()
    ]
    mode = _ObservableRecurrences()
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if any(
            "_orig_mod" in m._modules or getattr(m, "_compiled_call_impl", None) for m in modules
        ):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in modules:
            if isinstance(module, nn.RNNBase) and not isinstance(module, torch.jit.ScriptModule):
                enter = module.register_forward_pre_hook(
                    lambda *_: mode.__enter__() and None, prepend=True
                )
                leave = module.register_forward_hook(
                    lambda *_: mode.__exit__(*sys.exc_info()), always_call=True
                )
                stack.callback(enter.remove)
                stack.callback(leave.remove)
        try:
            model.eval()
            yield
        finally:
            model.train(modes[0])
            for module, training in zip(modules, modes, strict=True):
                if module.training != training:
                    module.train(training)
            with torch.no_grad():
                for module, name, buffer, version, values in buffers:
                    module._buffers[name] = buffer
                    if buffer._version != version:
                        buffer.copy_(values)
