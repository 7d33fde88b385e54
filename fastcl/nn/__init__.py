"""Fused layers that stand in for their ``torch.nn`` namesakes."""

from fastcl.nn.recurrent import GRU, LSTM

__all__ = ["GRU", "LSTM"]
