"""The options of a run, once for the command and for Python."""

from dataclasses import dataclass, field
from typing import Any

import torch

from fastcl import checks
from fastcl.channel.backbones import BACKBONES


def option(default: Any, kind: Any, description: str) -> Any:
    return field(default=default, metadata={"type": kind, "help": description})


@dataclass(frozen=True)
class Options:
    model: Any = option("lstm", str, "the backbone: lstm")
    head: str = option("direct", str, "direct: the backbone emits the next matrix, as in the paper")
    method: Any = option("si", str, "naive, joint or si")
    steps: int = option(1000, int, "optimizer steps per cell")
    batch: int = option(128, int, "current samples per step")
    lr: float = option(5e-3, float, "Adam's learning rate, with cosine decay over each cell")
    clip: float = option(1.0, float, "largest gradient norm, or 0 for no clipping")
    width: int = option(64, int, "the backbone's width")
    depth: int = option(2, int, "the backbone's layers")
    window: int = option(16, int, "snapshots of history")
    horizon: int = option(1, int, "snapshots to predict")
    snr: float = option(20.0, float, "SNR in dB at which cells are scored")
    seed: int = option(0, int, "fixes the weights, the draws and the noise")
    device: str = option("auto", str, "cpu, cuda, cuda:1, ...; auto takes a GPU if there is one")
    strength: float = option(0.6, float, "weight of the penalty")
    damping: float = option(0.1, float, "SI's damping")
    axes: str | None = option(None, str, "the files' axes, as in user,time,block,tx,rx")
    variable: str | None = option(None, str, "the array to read, if a file holds several")

    def __post_init__(self) -> None:
        checks.choice("model", self.model, BACKBONES)
        checks.choice("head", self.head, ("direct",))
        for name in ("steps", "batch", "width", "depth", "window", "horizon"):
            checks.integer(name, getattr(self, name), 1, 2**31 - 1)
        checks.integer("seed", self.seed, 0, 2**32 - 1)
        for name in ("lr", "damping"):
            checks.number(name, getattr(self, name), above=True)
        for name in ("clip", "strength"):
            checks.number(name, getattr(self, name))
        checks.number("snr", self.snr, -100, 200)


def device_named(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"device must be like cpu, cuda or cuda:1, got {name!r}") from error
    checks.choice("device", device.type, ("cpu", "cuda"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name}, but this machine has {torch.cuda.device_count()} GPUs")
    return device
