"""``fastcl run`` on a file of the paper's size, and on one of ten times that."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from fastcl import channel

AXES, PAPER_USERS = "user,time,block,tx,rx", 256
# Linux's own count of the peak: ru_maxrss would include that of this process.
RUN = """import sys, fastcl.cli
fastcl.cli.main(sys.argv[1:])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""


def _write(path: Path, h: np.ndarray) -> None:
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("h", data=h, chunks=True)
    elif path.suffix == ".pt":
        torch.save(torch.from_numpy(h), path)
    else:
        np.save(path, h)


def _run(path: Path, device: torch.device) -> tuple[float, int]:
    """Seconds, and the process's peak bytes."""
    options = f"--axes {AXES} --steps 20 --test-windows 32 --overwrite --quiet --device {device}"
    command = [sys.executable, "-c", RUN, "run", path.name, *options.split()]
    started = time.perf_counter()
    peak = subprocess.check_output(command, cwd=path.parent)
    return time.perf_counter() - started, 1024 * int(peak)


def large_files(device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    """Time and memory are those added to a run on 16 users."""
    if not full:  # It needs Sionna, and 3 GB of disk.
        return
    few = channel.simulate("standard", users=16, snapshots=500, quiet=True).h.numpy()
    with tempfile.TemporaryDirectory() as directory:
        for ending in (".h5", ".npy", ".pt"):
            path, base = Path(directory, f"cell{ending}"), None
            for users in (16, PAPER_USERS, 10 * PAPER_USERS):
                _write(path, np.concatenate([few] * (users // 16)))
                seconds, peak = _run(path, device)
                base = base or (seconds, peak)
                decoded = few.nbytes * (users // 16 - 1)
                if decoded:
                    yield {
                        "file": ending,
                        "decoded MB": decoded / 1e6,
                        "added seconds": seconds - base[0],
                        "added memory / decoded": (peak - base[1]) / decoded,
                    }
            path.unlink()
