"""Fused kernels for continual learning in PyTorch."""

import importlib
import pkgutil
from types import ModuleType

# Python started in the source folder finds this file, while `pip install .` put _C elsewhere.
__path__ = pkgutil.extend_path(__path__, __name__)

from fastcl import nn
from fastcl.clipped import Clipped
from fastcl.ewc import EWC
from fastcl.fisher import fisher_diagonal
from fastcl.lwf import LwF
from fastcl.ops.backend import backend
from fastcl.ops.nmse import nmse
from fastcl.ops.toeplitz import toeplitz_solve
from fastcl.replay import ReplayBuffer
from fastcl.sampler import WindowSampler
from fastcl.si import SI

__version__ = "0.1.0"
__all__ = [
    "EWC",
    "SI",
    "Clipped",
    "LwF",
    "ReplayBuffer",
    "WindowSampler",
    "backend",
    "fisher_diagonal",
    "nmse",
    "nn",
    "toeplitz_solve",
]


def __getattr__(name: str) -> ModuleType:
    if name == "channel":
        return importlib.import_module("fastcl.channel")
    raise AttributeError(f"module 'fastcl' has no attribute {name!r}")
