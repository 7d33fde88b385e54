"""Files that are either whole or absent."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from fastcl import checks


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of ``path`` only once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def save(path: Path, state: dict[str, Any]) -> None:
    with atomic(path) as file:
        torch.save(state, file)


def restore(path: Path, owner: str, version: int, keys: Collection[str]) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(f"{path} is cut short or damaged, or is not {owner}") from error
    checks.stored(state, f"{owner} ({path})", version, keys)
    return state
