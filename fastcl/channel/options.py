"""The options of a run, once for the command and for Python."""

from dataclasses import dataclass, field, fields
from typing import Any

import torch

from fastcl import checks
from fastcl.channel.plugins import name_of

# Width and depth. The "paper" preset also has the paper's batch and learning rate.
SIZES = {
    "default": {"lstm": (64, 2), "gru": (64, 2), "transformer": (64, 1)},
    "paper": {"lstm": (32, 3), "gru": (32, 3), "transformer": (128, 1)},
    "large": {"lstm": (1110, 2), "gru": (1280, 2), "transformer": (736, 1)},
}
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {"head": "direct", "batch": 2048, "lr": 1e-3},
    "large": {"head": "direct", "lr": 3e-4},
}
HEADS: dict[str, dict[str, Any]] = {
    "direct": {"method": "si", "steps": 1000, "batch": 128, "lr": 5e-3},
    "guided": {"method": "reservoir", "steps": 400, "batch": 12, "lr": 5e-3},
}


def option(kind: Any, description: str, default: Any = None) -> Any:
    return field(default=default, metadata={"type": kind, "help": description})


@dataclass
class Options:
    """One left as ``None`` takes its value from the preset, or else from the head and the model."""

    model: Any = option(str, "the backbone: lstm, gru, transformer or module:name", "lstm")
    head: str = option(str, "guided (the default) steers Wiener filters; direct is the paper's")
    method: Any = option(str, "naive, joint, reservoir, lars, ewc, si, lwf or module:name")
    preset: str = option(str, "default, paper (its sizes) or large (15 M parameters)", "default")
    steps: int = option(int, "optimizer steps per cell")
    batch: int = option(int, "current samples per step; replay adds half as many again")
    lr: float = option(float, "Adam's learning rate, with cosine decay over each cell")
    clip: float = option(float, "largest gradient norm, or 0 for no clipping", 1.0)
    width: int = option(int, "the backbone's width")
    depth: int = option(int, "the backbone's layers")
    window: int = option(int, "snapshots of history", 16)
    horizon: int = option(int, "snapshots to predict", 1)
    snr: float = option(float, "SNR in dB at which cells are scored after each one", 20.0)
    seed: int = option(int, "fixes the weights, the draws and the noise", 0)
    strength: float = option(float, "weight of the penalty (default: 0.6 for si, 0.4 for ewc)")
    damping: float = option(float, "SI's damping", 0.1)
    mix: float = option(float, "weight of the current cell's loss, for replay and lwf", 0.5)
    buffer: int = option(int, "replay slots", 5000)
    priority: str = option(str, "LARS's loss: nmse, or relative to least squares' error", "nmse")
    test_windows: int = option(int, "windows scored for each cell and SNR", 256)
    precision: str = option(str, "fp32 or bf16", "fp32")
    device: str = option(str, "cpu, cuda, cuda:1, ...; auto takes a GPU if there is one", "auto")
    memory_budget: float = option(float, "in GB (default: 24, or what the device has if less)")
    axes: str | None = option(str, "the files' axes, as in user,time,block,tx,rx")
    variable: str | None = option(str, "the array to read, if a file holds several")

    def __post_init__(self) -> None:
        preset = PRESETS[checks.choice("preset", self.preset, PRESETS)]
        self.head = checks.choice("head", self.head or preset.get("head", "guided"), HEADS)
        sizes = SIZES[self.preset]
        width, depth = sizes.get(name_of(self.model), sizes["lstm"])
        defaults = {
            "width": width,
            "depth": depth,
            "strength": 0.4 if self.method == "ewc" else 0.6,
        }
        for name, value in (defaults | HEADS[self.head] | preset).items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        for name in (
            "steps",
            "batch",
            "buffer",
            "width",
            "depth",
            "window",
            "horizon",
            "seed",
            "test_windows",
        ):
            low, high = (
                (0, 2**32 - 1) if name == "seed" else (1, 1000 if name == "depth" else 2**31 - 1)
            )
            setattr(self, name, checks.integer(name, getattr(self, name), low, high))
        for name in ("lr", "damping", "clip", "strength"):
            setattr(
                self,
                name,
                checks.number(name, getattr(self, name), above=name in ("lr", "damping")),
            )
        self.mix = checks.number("mix", self.mix, high=1)
        self.snr = checks.number("snr", self.snr, -100, 200)
        if self.head == "guided":
            checks.integer("window (with the guided head)", self.window, 2, 256)
        checks.choice("priority", self.priority, ("nmse", "relative"))
        checks.choice("precision", self.precision, ("fp32", "bf16"))
        if self.memory_budget is not None:
            self.memory_budget = checks.number("memory_budget", self.memory_budget, above=True)

    def record(self) -> dict[str, Any]:
        """As plain values, for files."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        names = {name: name_of(values[name]) for name in ("model", "method")}
        return values | names | {"device": str(self.device)}


def device_named(name: str | torch.device, precision: str = "fp32") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"device must be like cpu, cuda or cuda:1, got {name!r}") from error
    on_gpu = checks.choice("device", device.type, ("cpu", "cuda")) == "cuda"
    if on_gpu and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name}, but this machine has {torch.cuda.device_count()} GPUs")
    if precision == "bf16" and not (
        torch.cuda.get_device_capability(device) >= (8, 0)
        if on_gpu
        else torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        raise ValueError(f"precision is bf16, but {device} has no bfloat16 arithmetic; use fp32")
    return device
