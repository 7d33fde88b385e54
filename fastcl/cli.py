"""The ``fastcl`` command: each subcommand calls the function of its name in ``fastcl.channel``."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import fastcl
from fastcl import channel


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def parser() -> Parser:
    root = Parser(prog="fastcl", description="Continual learning for wireless channel prediction.")
    root.add_argument("--version", action="version", version=fastcl.__version__)
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> Any:
        return commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )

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
    return root


def _add_training(command: Any, out: str, as_lists: bool) -> None:
    command.add_argument("files", nargs="*", help="one per cell; with none, cells are simulated")
    command.add_argument("--out", metavar="DIR", help=f"where to save (default: {out})")
    command.add_argument("--quiet", action="store_true", help="print only errors")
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
    except (ValueError, TypeError, OSError, MemoryError) as error:
        sys.exit(f"fastcl: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
