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
    run.add_argument("files", nargs="*", help="one per cell; with none, three cells are simulated")
    run.add_argument("--out", default="run", metavar="DIR", help="where to save (default: run)")
    run.add_argument("--overwrite", action="store_true", help="replace an earlier run there")
    run.add_argument("--quiet", action="store_true", help="print only errors")
    for option in dataclasses.fields(channel.Options):
        default = "" if option.default is None else f" (default: {option.default})"
        flag = f"--{option.name.replace('_', '-')}"
        run.add_argument(flag, type=option.metadata["type"], help=option.metadata["help"] + default)
    return root


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(parser().parse_args(arguments))
    try:
        getattr(channel, options.pop("command"))(**options)
    except (ValueError, TypeError, OSError, MemoryError) as error:
        sys.exit(f"fastcl: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
