"""A run's directory: what is in it, and what a later run takes from it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastcl.channel import predictor, storage
from fastcl.channel.options import Options
from fastcl.channel.plugins import name_of

FORMAT = 1
CHECKPOINT, RESULTS = "checkpoint.pt", "results.json"
PRODUCTS = (predictor.FILE, RESULTS, "results.csv", "report.html")

# These may change from one invocation to the next without changing the result.
LOCAL = ("device", "memory_budget", "axes", "variable")
# A continued run's stored state depends on these.
STRUCTURAL = ("model", "head", "method", "width", "depth", "window", "horizon", "buffer")


@dataclass
class Checkpoint:
    """``step`` steps into the first cell that has no row in ``results["nmse_db"]``."""

    results: dict[str, Any]
    paths: list[str | None]
    step: int
    learner: dict[str, Any]
    samplers: list[dict[str, Any]]
    generators: list[Any]

    @classmethod
    def load(cls, directory: Path) -> "Checkpoint":
        names = cls.__dataclass_fields__
        saved = storage.restore(directory / CHECKPOINT, "a checkpoint", FORMAT, names)
        return cls(**{name: saved[name] for name in names})

    def save(self, directory: Path) -> None:
        storage.save(directory / CHECKPOINT, {"format": FORMAT, **vars(self)})

    def options(self, settings: dict[str, Any], resuming: bool) -> Options:
        """The saved options, under those that are given now."""
        saved = self.results["options"]
        settings = {name: value for name, value in settings.items() if value is not None}
        for name in ("model", "method"):
            if (
                ":" in saved[name] and name not in settings
            ):  # A file never decides what is imported.
                raise ValueError(f"the earlier run has the {name} {saved[name]}; give it again")
        fixed = [name for name in saved if name not in LOCAL] if resuming else STRUCTURAL
        for name in settings.keys() & fixed:
            given = name_of(settings[name]) if name in ("model", "method") else settings[name]
            if given != saved[name]:
                raise ValueError(
                    f"{name} must stay {saved[name]}, as in the earlier run, got {given}"
                )
        dropped = LOCAL[:2] if resuming else LOCAL
        return Options(
            **{name: value for name, value in saved.items() if name not in dropped} | settings
        )


def require_unused(directory: Path, remedy: str) -> None:
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"out must be a directory, but {directory} is a file")
    if any((directory / name).exists() for name in (CHECKPOINT, *PRODUCTS)):
        raise FileExistsError(f"{directory} holds an earlier run; {remedy}")


def write_results(directory: Path, results: dict[str, Any]) -> None:
    storage.write_text(directory / RESULTS, json.dumps(results, indent=1))
