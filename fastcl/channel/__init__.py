"""Wireless channel prediction across cells, built on fastcl's core.

Channels are complex64 ``[user, time, block, tx, rx]``, in the file's own units.
"""

from fastcl.channel.backbones import Sizes
from fastcl.channel.baselines import CellWiener, LastSnapshot, LeastSquares, ModeWiseWiener
from fastcl.channel.commands import predict, simulate
from fastcl.channel.deployment import export
from fastcl.channel.experiment import study
from fastcl.channel.files import load
from fastcl.channel.inspection import inspect
from fastcl.channel.methods import Method, Naive
from fastcl.channel.online import OnlinePredictor
from fastcl.channel.options import Options
from fastcl.channel.predictor import Predictor
from fastcl.channel.scoring import metrics, score
from fastcl.channel.simulation import Cell
from fastcl.channel.trace import Trace
from fastcl.channel.training import run
from fastcl.channel.windows import Windows

__all__ = [
    "Cell",
    "CellWiener",
    "LastSnapshot",
    "LeastSquares",
    "Method",
    "ModeWiseWiener",
    "Naive",
    "OnlinePredictor",
    "Options",
    "Predictor",
    "Sizes",
    "Trace",
    "Windows",
    "export",
    "inspect",
    "load",
    "metrics",
    "predict",
    "run",
    "score",
    "simulate",
    "study",
]
