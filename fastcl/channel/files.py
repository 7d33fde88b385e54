"""Loads a trace from a file, an array or a tensor."""

import math
import os
import re
from pathlib import Path

import numpy as np
from torch import Tensor

from fastcl.channel import axes as axis_names
from fastcl.channel.readers import Contents, Stored, in_memory, open_file
from fastcl.channel.resources import require_memory
from fastcl.channel.trace import Trace, trace_of

Source = str | os.PathLike[str] | np.ndarray | Tensor | Trace

TRACE_FORMAT = 1
_PART_NAMES = {"real": "imag", "re": "im", "r": "i", "i": "q"}


def load(path: Source, axes: str | None = None, variable: str | None = None) -> Trace:
    """Reads channels from ``.mat`` (v5 to v7.3), ``.npy``, ``.npz``, ``.pt``, HDF5 or an array.

    Args:
        path: A file, an array or a tensor. A trace is returned as it is.
        axes: The array's axes as its writer saw them, separated by commas: ``user``, ``time``,
            ``block``, ``tx``, ``rx``, ``part`` (real and imaginary) and ``_`` (size 1). Axes not
            named get size 1, and one named several times is merged, the first outermost. The
            paper's ``channel_matrix`` and files that fastcl wrote need none.
        variable: The array to read, where there are several: ``"H"``, ``"sim/H"``, or
            ``"H_re,H_im"`` for parts that are stored apart.
    """
    if isinstance(path, Trace):
        return path
    if variable is not None and not isinstance(variable, str):
        raise TypeError(f"variable must be a name, got {variable!r}")
    if isinstance(path, np.ndarray | Tensor):
        h = _assemble({"the array": in_memory(path)}, axes, None, matlab=False)
        return trace_of(h, "array", "an array")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a path, an array or a tensor, got {type(path).__name__}")
    file = Path(path).expanduser()
    try:
        with open_file(file, variable) as contents:
            h = _assemble(contents, axes, variable, matlab=file.suffix.lower() == ".mat")
        return trace_of(h, file.stem, file.name)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from error
    except MemoryError as error:
        raise MemoryError(f"{file}: {error}") from error


def _assemble(
    contents: Contents, axes: str | None, variable: str | None, matlab: bool
) -> np.ndarray:
    axes = _own_axes(contents) if axes is None else axes
    names = None if axes is None else axis_names.parse(axes)
    chosen = _named(contents, variable) if variable else _only_candidate(contents, names, matlab)
    parts, label = [contents[name] for name in chosen], ",".join(chosen)
    stored = parts[0]
    if names is None and label.rpartition("/")[2] == "channel_matrix":
        names = axis_names.parse(axis_names.PAPER_AXES)
    shape = None if names is None else axis_names.fitted(stored.shape, names, matlab)
    if names is None or shape is None:
        raise ValueError(
            f"{label} has shape {list(stored.shape)}, so axes must name its {len(stored.shape)} "
            f"axes in order, as in --axes {_example(stored, len(parts))}"
            + (f"; got {','.join(names)}" if names else "")
        )
    _check_parts(parts, label, "part" in names)
    merged = axis_names.merged_shape(shape, names)
    require_memory(8 * math.prod(merged), f"{label}, of shape {list(shape)},")
    h = np.empty(merged, np.complex64)
    if "part" in names:
        targets = [axis_names.as_stored(h.view(np.float32), shape, names)]
    else:
        whole = axis_names.as_stored(h, shape, names)
        targets = [whole] if len(parts) == 1 else [whole.real, whole.imag]
    for part, target in zip(parts, targets, strict=True):
        _copy(part, target.reshape(part.shape))
    return h


def _copy(stored: Stored, target: np.ndarray) -> None:
    try:
        with np.errstate(over="raise", invalid="ignore"):
            for slab, values in stored.slabs():
                if fields := stored.part_fields:
                    target.real[slab], target.imag[slab] = values[fields[0]], values[fields[1]]
                else:
                    target[slab] = values
    except FloatingPointError as error:
        raise ValueError("it holds values too large for complex64; scale them first") from error


def _own_axes(contents: Contents) -> str | None:
    """A file that fastcl wrote names its axes."""
    if not {"fastcl_axes", "fastcl_format"} <= contents.keys():
        return None
    axes, version = (next(contents[key].slabs())[1] for key in ("fastcl_axes", "fastcl_format"))
    if version.tolist() not in ([TRACE_FORMAT], [[TRACE_FORMAT]]):
        raise ValueError(f"it has format {version.ravel()}, and this fastcl reads {TRACE_FORMAT}")
    return str(axes.ravel()[0])


def _is_numeric(stored: Stored) -> bool:
    return (stored.is_complex or stored.dtype.kind in "fiu") and math.prod(stored.shape) > 0


def listing(contents: Contents) -> str:
    found = [f"{name} {list(s.shape)}" for name, s in contents.items() if _is_numeric(s)]
    return ", ".join(found[:20]) + (", ..." if len(found) > 20 else "") or "no numeric array"


def _named(contents: Contents, variable: str) -> list[str]:
    chosen = [variable] if variable in contents else variable.split(",")
    chosen = [name.strip().strip("/") for name in chosen]
    if len(chosen) > 2 or not all(n in contents and _is_numeric(contents[n]) for n in chosen):
        raise ValueError(
            f"variable must name one array, or a real and an imaginary one, got {variable!r}; "
            f"the file holds {listing(contents)}"
        )
    return chosen


def candidates(contents: Contents) -> list[list[str]]:
    """The variables, or pairs of them, that could hold channels."""
    arrays = {n: s for n, s in contents.items() if _is_numeric(s) and math.prod(s.shape) > 1}
    if "channel_matrix" in arrays:
        return [["channel_matrix"]]
    real = [name for name in arrays if not arrays[name].is_complex]
    folded = {name.lower(): name for name in real}
    pairs = [
        [name, folded[other]]
        for name in real
        for other in _imaginary_names(name)
        if other in folded and arrays[folded[other]].shape == arrays[name].shape
    ]
    return [[name] for name in arrays if name not in real] + pairs or [[name] for name in real]


def _imaginary_names(name: str) -> list[str]:
    """What the partner of ``H_real``, ``Hre`` or ``I`` would be called."""
    name = name.lower()
    return [
        name[: found.start()] + imaginary + name[found.end() :]
        for real, imaginary in _PART_NAMES.items()
        for found in re.finditer(f"(?<![a-z]){real}(?![a-z])|{real}$", name)
    ]


def _only_candidate(contents: Contents, names: list[str] | None, matlab: bool) -> list[str]:
    found = candidates(contents)
    if names and len(found) > 1:
        exact = [c for c in found if len(contents[c[0]].shape) == len(names)]
        found = (
            exact
            or [c for c in found if axis_names.fitted(contents[c[0]].shape, names, matlab)]
            or found
        )
    if not found:
        raise ValueError("it holds no numeric array")
    if len(found) > 1:
        options = listing({",".join(chosen): contents[chosen[0]] for chosen in found})
        raise ValueError(f"it holds several arrays; choose one with --variable: {options}")
    return found[0]


def _check_parts(parts: list[Stored], label: str, has_part_axis: bool) -> None:
    if len({part.shape for part in parts}) > 1:
        shapes = " and ".join(str(list(part.shape)) for part in parts)
        raise ValueError(f"the parts {label} must have one shape, got {shapes}")
    sources = any(part.is_complex for part in parts) + has_part_axis + (len(parts) == 2)
    if sources == 0:
        raise ValueError(
            f"the values of {label} are real, so the phase is missing; for complex values stored "
            "as real ones, name a `part` axis or give two variables, as in --variable re,im"
        )
    if sources > 1:
        raise ValueError(
            f"{label} must be complex, or have a `part` axis, or be two real arrays: only one"
        )
    if any(part.dtype.kind == "u" for part in parts):
        raise ValueError(f"{label} holds unsigned integers, whose zero is unknown; convert them")


def _example(stored: Stored, part_count: int) -> str:
    part = ["part"] if not stored.is_complex and part_count == 1 else []
    count = max(len(stored.shape) - len(part), 1)
    names = [*axis_names.AXES[count < 3 :]][:count]
    return ",".join(["user"] * (count - len(names)) + names + part)
