"""Wireless channel prediction across cells, built on fastcl's core.

Channels are complex64 ``[user, time, block, tx, rx]``, in the file's own units.
"""

from fastcl.channel.files import load
from fastcl.channel.options import Options
from fastcl.channel.predictor import Predictor
from fastcl.channel.scoring import score
from fastcl.channel.trace import Trace
from fastcl.channel.training import run
from fastcl.channel.windows import Windows

__all__ = ["Options", "Predictor", "Trace", "Windows", "load", "run", "score"]
