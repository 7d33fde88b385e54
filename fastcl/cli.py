"""The ``fastcl`` command: each subcommand calls the function of its name in ``fastcl.channel``."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

import fastcl
from fastcl import channel
from fastcl.channel.simulation import CELLS, SCENARIOS


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def parser() -> Parser:
    root = Parser(prog="fastcl", description="Continual learning for wireless channel prediction.")
    root.add_argument("--version", action="version", version=fastcl.__version__)
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> Any:
        added = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        added.add_argument("--quiet", action="store_true", help="print only errors")
        return added

    run = command("run", "Train a predictor on one cell after another.")
    _add_training(run, "run", as_lists=False)
    run.add_argument("--resume", action="store_true", help="go on with the run in DIR")
    run.add_argument("--from", dest="from_", metavar="OLD_DIR", help="start from a finished run")
    run.add_argument("--overwrite", action="store_true", help="replace an earlier run in DIR")
    run.add_argument("--no-report", dest="report", action="store_false", help="skip the report")

    study = command("study", "Compare backbones and methods; sweep options given as a,b,c.")
    _add_training(study, "study", as_lists=True)
    study.add_argument("--preset", help="quick (the default), or full for the paper's sizes")
    study.add_argument("--sequence", help="paper (the default), return or shift")

    simulate = command("simulate", "Write a cell simulated with Sionna.")
    simulate.add_argument("preset", nargs="?", default=None, help=", ".join(CELLS))
    _add_output(simulate, "--out", ".npz, .mat or .npy", required=True)
    simulate.add_argument("--scenario", help=", ".join(SCENARIOS))
    for name, unit in (("carrier", "Hz"), ("bandwidth", "Hz"), ("speed", "m/s"), ("interval", "s")):
        simulate.add_argument(f"--{name}", type=float, help=f"in {unit}")
    simulate.add_argument("--array", type=pair, help="rows and columns of the panel, as in 2x4")
    for name in ("blocks", "users", "snapshots", "seed"):
        simulate.add_argument(f"--{name}", type=int)

    inspect = command("inspect", "Describe a file's channels, and whether they can be predicted.")
    _add_file(inspect)
    _add_output(inspect, "--plot", "a PNG file to draw them in")

    predict = command("predict", "Predict from every window of a file, and score that.")
    _add_run(predict)
    _add_file(predict)
    _add_output(
        predict, "--out", ".npy, .mat or .npz (default: predictions.npy)", default="predictions.npy"
    )
    predict.add_argument("--device", help="cpu, cuda, ...; by default a GPU if there is one")

    export = command("export", "Write a predictor as ONNX, or with torch.export.")
    _add_run(export)
    _add_output(export, "--out", "by default, predictor.onnx or predictor.pt2 in the run")
    export.add_argument("--blocks", type=int, help="blocks in a history (default: as trained)")
    export.add_argument("--antennas", type=pair, help="tx and rx, as in 8x2 (default: as trained)")
    return root


def pair(text: str) -> tuple[int, int]:
    one, other = map(int, re.split("[xX×,]", text))
    return one, other


def _add_run(command: Any) -> None:
    command.add_argument("run", help="a run's directory")
    command.add_argument("--model", help="module:name, if the run has your own backbone")


def _add_file(command: Any) -> None:
    command.add_argument("file", help=".mat, .npy, .npz, .pt or HDF5")
    command.add_argument("--axes", help="the file's axes, as in user,time,block,tx,rx")
    command.add_argument("--variable", help="the array to read, if the file holds several")


def _add_output(command: Any, flag: str, text: str, **options: Any) -> None:
    command.add_argument(flag, metavar="FILE", help=text, **options)
    command.add_argument("--overwrite", action="store_true", help="replace that file if it exists")


def _add_training(command: Any, out: str, as_lists: bool) -> None:
    command.add_argument("files", nargs="*", help="one per cell; with none, cells are simulated")
    command.add_argument("--out", metavar="DIR", help=f"where to save (default: {out})")
    for option in dataclasses.fields(channel.Options):
        kind, text = option.metadata["type"], option.metadata["help"]
        if as_lists and option.name == "preset":
            continue
        if as_lists and option.name not in ("axes", "variable"):
            kind = _list_of(kind)
        elif option.default is not None:
            text += f" (default: {option.default})"
        command.add_argument(f"--{option.name.replace('_', '-')}", type=kind, help=text)


def _list_of(kind: type) -> Any:
    def values(text: str) -> list[Any]:
        return [kind(part.strip()) for part in text.split(",")]

    values.__name__ = f"list of {kind.__name__}"  # argparse names the type in its errors.
    return values


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(parser().parse_args(arguments))
    try:
        getattr(channel, options.pop("command"))(**options)
    except (ValueError, TypeError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit(f"fastcl: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
