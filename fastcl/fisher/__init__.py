"""The exact per-sample Fisher diagonal."""

from fastcl.fisher.diagonal import Batches, LossFunction, fisher_diagonal

__all__ = ["Batches", "LossFunction", "fisher_diagonal"]
