"""Fused layers, with the values of their ``torch.nn`` counterparts."""

from fastcl.nn.recurrent import GRU, LSTM
from fastcl.nn.transformer import LastStepTransformer

__all__ = ["GRU", "LSTM", "LastStepTransformer"]
