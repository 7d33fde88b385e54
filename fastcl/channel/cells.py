"""The cells of a run or a study: from files, or simulated."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastcl import checks
from fastcl.channel.display import Display
from fastcl.channel.files import Source, load
from fastcl.channel.simulation import CELLS, simulate_cell
from fastcl.channel.trace import Trace

Sources = Sequence[Source] | Source

PAPER = ("compact", "dense", "standard")
SEQUENCES = {
    "paper": PAPER,
    "return": PAPER,
    "shift": ("standard", "macro", "millimetre", "indoor"),
}


def as_list(files: Sources) -> list[Any]:
    return list(files) if isinstance(files, list | tuple) else [files]


def paths_of(files: Sources) -> list[str | None]:
    """Where a resumed run finds its cells again."""
    return [
        str(Path(file).expanduser().resolve()) if isinstance(file, str | os.PathLike) else None
        for file in as_list(files)
    ]


def gather(
    files: Sources,
    axes: str | None,
    variable: str | None,
    display: Display,
    sequence: str = "paper",
    taken: Sequence[str] = (),
) -> list[Trace]:
    """Each cell gets a name of its own, which is not among ``taken``."""
    checks.choice("sequence", sequence, SEQUENCES)
    if sources := as_list(files):
        if sequence == "shift":
            raise ValueError("sequence shift is simulated, so it takes no files")
        traces = [load(source, axes, variable) for source in sources]
    else:
        display.say(f"No files given: simulating {', '.join(SEQUENCES[sequence])} with Sionna")
        traces = [
            simulate_cell(CELLS[name], seed=seed) for seed, name in enumerate(SEQUENCES[sequence])
        ]
    traces += traces[:1] if sequence == "return" else []
    names = list(taken)
    for index, trace in enumerate(traces):
        suffixes = ("", *(f" ({n})" for n in range(2, len(names) + 2)))
        names.append(next(trace.name + s for s in suffixes if trace.name + s not in names))
        traces[index] = replace(trace, name=names[-1])
        display.say(f"{names[-1]}: {trace.describe()}")
    return traces


def record(trace: Trace) -> dict[str, Any]:
    return {
        "name": trace.name,
        "source": trace.source,
        "shape": list(trace.h.shape),
        "excluded": trace.excluded(),
        "checksum": zlib.crc32(trace.h.numpy(force=True)),  # type: ignore[arg-type]
        "measured": True,
    }
