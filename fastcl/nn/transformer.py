"""A Transformer that does only the work that its last position needs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastcl.ops import linear as ops
from fastcl.ops.backend import backend_for
from fastcl.ops.inference import Program, Value


class LastStepTransformer(nn.Module):
    """Encodes ``[batch, steps, width]`` and decodes its last step, giving ``[batch, width]``.

    It holds a ``torch.nn.Transformer`` with no dropout and a feed-forward width of four times
    ``width``, and equals ``layers(tokens, tokens[:, -1:])[:, 0]``. It has no second derivative in
    training mode.
    """

    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(
                f"width must be a multiple of the {heads} attention heads, got {width}"
            )
        self.layers = nn.Transformer(width, heads, depth, depth, 4 * width, 0.0, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.training and torch.is_grad_enabled():
            # The Fisher's fast path reads torch's own operations.
            return self.layers(tokens, tokens[:, -1:])[:, 0]
        fused = (
            backend_for(tokens) == "cpp"
            and tokens.numel() > 0
            and not torch.is_autocast_enabled("cpu")
            and all(t.dtype == torch.float32 and t.is_cpu for t in (tokens, *self.parameters()))
        )
        return _Eager(ops.linear if fused else ops.reference)(self.layers, tokens)

    def record(self, program: Program, tokens: Value) -> Value:
        """Adds this layer's stages to an :class:`Inference` program."""
        return _Recording(program)(self.layers, tokens)


class _Pass:
    """The layers' order, for values that are computed now or recorded for later."""

    linear: Any
    last: Any
    norm: Any
    attend: Any
    attend_to_memory: Any

    def __call__(self, layers: nn.Transformer, tokens: Any) -> Any:
        memory, last = tokens, self.last(tokens)
        for layer in layers.encoder.layers:
            memory = self.norm(layer.norm1, memory, self.attend(layer.self_attn, memory))
            memory = self.norm(layer.norm2, memory, self.feed_forward(layer, memory))
        memory = self.norm(layers.encoder.norm, memory)
        for layer in layers.decoder.layers:
            last = self.norm(layer.norm1, last, self.attend_to_itself(layer.self_attn, last))
            attended = self.attend_to_memory(layer.multihead_attn, last, memory)
            last = self.norm(layer.norm2, last, attended)
            last = self.norm(layer.norm3, last, self.feed_forward(layer, last))
        return self.norm(layers.decoder.norm, last)

    def feed_forward(self, layer: nn.TransformerEncoderLayer, x: Any) -> Any:
        one, other = layer.linear1, layer.linear2
        return self.linear(x, one.weight, one.bias, other.weight, other.bias)

    def project_out(self, attention: nn.MultiheadAttention, x: Any) -> Any:
        return self.linear(x, attention.out_proj.weight, attention.out_proj.bias)

    def attend_to_itself(self, attention: nn.MultiheadAttention, x: Any) -> Any:
        """A softmax over one position is 1, whatever the query and the key."""
        start = 2 * attention.embed_dim
        value = self.linear(x, attention.in_proj_weight[start:], attention.in_proj_bias[start:])
        return self.project_out(attention, value)


class _Recording(_Pass):
    def __init__(self, program: Program) -> None:
        self.program, self.linear, self.last = program, program.linear, program.last

    def norm(self, norm: nn.LayerNorm, *terms: Value) -> Value:
        return self.program.norm(terms, norm.weight, norm.bias, norm.eps)

    def attend(self, attention: nn.MultiheadAttention, x: Value) -> Value:
        return self.attend_to_memory(attention, x, x)

    def attend_to_memory(self, attention: nn.MultiheadAttention, x: Value, memory: Value) -> Value:
        weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        query, key, value = map(self.linear, (x, memory, memory), weights, biases)
        mixed = self.program.attention(query, key, value, attention.num_heads)
        return self.project_out(attention, mixed)


class _Eager(_Pass):
    def __init__(self, linear: Any) -> None:
        self.linear = linear

    def last(self, tokens: Tensor) -> Tensor:
        return tokens[:, -1]

    def norm(self, norm: nn.LayerNorm, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return norm(x if residual is None else x + residual)

    def attend(self, attention: nn.MultiheadAttention, x: Tensor) -> Tensor:
        packed = self.linear(x, attention.in_proj_weight, attention.in_proj_bias)
        query, key, value = packed.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return self.project_out(attention, mixed.transpose(1, 2).flatten(2))

    def attend_to_memory(
        self, attention: nn.MultiheadAttention, x: Tensor, memory: Tensor
    ) -> Tensor:
        """With one query, the key and value weights apply once to it, and not to every position."""
        heads, width = attention.num_heads, attention.embed_dim
        to_query, to_key, to_value = attention.in_proj_weight.chunk(3)
        query_bias, _, value_bias = attention.in_proj_bias.chunk(3)  # Softmax ignores the keys'.
        query = self.linear(x, to_query, query_bias).unflatten(1, (heads, -1)).transpose(0, 1)
        probe = torch.bmm(query * attention.head_dim**-0.5, to_key.view(heads, -1, width))
        weights = torch.bmm(probe.transpose(0, 1), memory.mT).softmax(2)
        pooled = torch.bmm(weights, memory).transpose(0, 1)
        mixed = torch.bmm(pooled, to_value.view(heads, -1, width).mT)
        return self.project_out(attention, mixed.transpose(0, 1).flatten(1) + value_bias)
