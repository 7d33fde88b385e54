import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from channels import AXES, QUICK, cell

from fastcl import channel

CASES = Path(__file__).with_name("distributed_cases.py")


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [*command, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )


def test_two_processes_agree_with_one(tmp_path):
    finished = torchrun(CASES, tmp_path)
    for name in re.findall(r"def (case_\w+)", CASES.read_text()):
        outcome = (tmp_path / name).read_text() if (tmp_path / name).exists() else finished.stderr
        assert outcome == "passed", f"{name}: {outcome}"
    assert not (tmp_path / "rank1").exists()
    cells = [cell(), cell(doppler=-0.1, seed=1)]
    for method in ("naive", "joint", "si", "ewc", "lwf"):
        channel.run(
            cells, out=tmp_path / method, method=method, head="direct", device="cpu", **QUICK
        )
        folders = (tmp_path / "rank0" / method, tmp_path / method)
        torch.testing.assert_close(
            *(channel.Predictor.load(f).network.state_dict() for f in folders)
        )


def test_the_command_runs_under_torchrun(tmp_path):
    np.save(tmp_path / "a.npy", cell())
    finished = torchrun(
        "-m",
        "fastcl",
        "run",
        tmp_path / "a.npy",
        "--axes",
        AXES,
        "--out",
        tmp_path / "run",
        "--head",
        "direct",
        "--method",
        "lars",
        "--steps",
        3,
        "--device",
        "cpu",
        "--no-report",
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("After a:") == 1
    assert json.loads((tmp_path / "run" / "results.json").read_text())["buffer_bytes"] > 0
