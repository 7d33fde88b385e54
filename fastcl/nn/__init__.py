"""Fused layers. Those with a ``torch.nn`` counterpart give its values."""

from fastcl.nn.inference import Inference
from fastcl.nn.recurrent import GRU, LSTM
from fastcl.nn.transformer import LastStepTransformer
from fastcl.nn.wiener import LearnedWiener

__all__ = ["GRU", "LSTM", "Inference", "LastStepTransformer", "LearnedWiener"]
