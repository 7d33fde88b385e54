"""Each command from start to exit, on a small cell and on one of ten times its size."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

IMPORT = (
    "import time, torch; t = time.perf_counter(); import fastcl; print(time.perf_counter() - t)"
)
COMMANDS = (
    "simulate standard --users {users} --out cell.npz",
    "inspect cell.npz",
    "run cell.npz --steps 100 --device {device}",
    "predict run cell.npz --device {device}",
    "export run",
)


def _python(arguments: list[str], directory: str) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=directory, check=True, capture_output=True, text=True
    )
    return time.perf_counter() - started, done.stdout


def durations(device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    if not full:  # It needs Sionna.
        return
    with tempfile.TemporaryDirectory() as root:
        added = min(float(_python(["-c", IMPORT], root)[1]) for _ in range(3))
        yield {"command": "import fastcl, after torch", "users": "", "seconds": added}
        for label, arguments in (
            ("import torch", ["-c", "import torch"]),
            ("--help", ["-m", "fastcl", "--help"]),
        ):
            seconds = min(_python(arguments, root)[0] for _ in range(3))
            yield {"command": label, "users": "", "seconds": seconds}
        for users in (16, 160):
            (directory := Path(root, str(users))).mkdir()
            for command in COMMANDS:
                arguments = command.format(users=users, device=device).split()
                seconds = _python(["-m", "fastcl", *arguments], str(directory))[0]
                yield {"command": arguments[0], "users": users, "seconds": seconds}
