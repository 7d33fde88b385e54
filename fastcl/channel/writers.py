"""Writes channels to files that name their own axes, where the format allows."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fastcl.channel import storage
from fastcl.channel.axes import AXES
from fastcl.channel.files import TRACE_FORMAT

ENDINGS = (".npz", ".mat", ".npy")
MAT_LIMIT = 2**31 - 1024


def checked_target(out: Any, overwrite: bool, endings: tuple[str, ...] = ENDINGS) -> Path:
    """Call it before the work, so that none is wasted."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in endings:
        raise ValueError(f"out must end in {' or '.join(endings)}, got {path.name!r}")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
    return path


def write_channels(path: Path, h: Tensor) -> None:
    """``h`` is ``[user, time, block, tx, rx]``."""
    array, ending = h.numpy(force=True), path.suffix.lower()
    if ending == ".mat" and array.nbytes > MAT_LIMIT:
        raise ValueError(f"{path.name} would pass MATLAB's 2 GB a variable; write .npz or .npy")
    named: dict[str, Any] = {
        "h": array,
        "fastcl_axes": [",".join(AXES)],
        "fastcl_format": [TRACE_FORMAT],
    }
    with storage.atomic(path) as file:
        if ending == ".npy":
            np.save(file, array)
        elif ending == ".npz":
            np.savez(file, **named)
        else:
            import scipy.io

            scipy.io.savemat(file, named)
