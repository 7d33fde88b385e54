"""Throughput, peak memory and bandwidth of fastcl, beside its peers and its floor."""

import argparse
import importlib
import json
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Its own folder would shadow modules of the same names.
sys.path[0] = str(Path(__file__).resolve().parents[1]) if __name__ == "__main__" else sys.path[0]
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch
from rich.console import Console
from rich.table import Table

import fastcl
from bench import commands, files, fisher, interfaces, memory, online, prediction, training
from bench.harness import Case, floors, keep_freed_memory, measure
from bench.page import page

SUBJECTS = ("nmse", "step", "recurrence", "fisher", "replay", "training", "toeplitz", "wiener")

STUDIES = {
    "Profile of a step": training.profile,
    "EWC over 400 tasks": fisher.many_tasks,
    "Memory plan": memory.planned_and_measured,
    "Latency of predict": prediction.latencies,
    "Online error across hand-overs": online.hand_overs,
    "Online memory": online.memory,
    "Interfaces": interfaces.gaps,
    "Large files": files.large_files,
    "Commands": commands.durations,
}


def cases(device: torch.device) -> Iterator[Case]:
    for subject in SUBJECTS:
        yield from importlib.import_module(f"bench.{subject}").cases(device)


def table(result: dict[str, Any]) -> Table:
    title = result["case"]
    if result["floor_seconds"]:
        title += f"; floor {1e3 * result['floor_seconds']:.3f} ms"
    for key, unit in (("bytes_per_second", "GB/s"), ("flops_per_second", "GFLOP/s")):
        title += f"; {result[key] / 1e9:.0f} {unit}" if result[key] else ""
    rows = Table(title=title, title_justify="left", box=None, min_width=100)
    rows.add_column("", min_width=24)
    for name in ("ms", "time / fastcl's", f"{result['unit']} / s", "peak MB"):
        rows.add_column(name, justify="right")
    for name, found in result["contenders"].items():
        peak = "" if found["peak_bytes"] is None else f"{found['peak_bytes'] / 1e6:.1f}"
        ratio, rate = found["time_over_fastcl"], found["per_second"]
        rows.add_row(name, f"{1e3 * found['seconds']:.3f}", f"{ratio:.2f}", f"{rate:.3g}", peak)
    return rows


def listing(title: str, rows: list[dict[str, Any]]) -> Table:
    found = Table(*rows[0], title=title, title_justify="left", box=None, min_width=100)
    for row in rows:
        found.add_row(*(f"{x:,.2f}" if isinstance(x, float) else str(x) for x in row.values()))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names hold one of these texts")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--full", action="store_true", help="add untuned and ten-times sizes")
    parser.add_argument("--without", default="", help="a peer to leave out, such as torch.compile")
    parser.add_argument("--budget", type=float, default=0.4, help="seconds per contender")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results.json"))
    options = parser.parse_args()
    device, console = options.device, Console(width=130, highlight=False, markup=False)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    keep_freed_memory()
    report: dict[str, Any] = {
        "format": 1,
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else platform.machine(),
        "backend": fastcl.backend(device),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "floors": floors(device),
    }
    console.print(report)
    report["results"] = []
    for case in cases(device):
        named = not options.only or any(text in case.name for text in options.only)
        if named and (case.in_default_run or options.full):
            case.contenders = {k: v for k, v in case.contenders.items() if k != options.without}
            report["results"].append(measure(case, device, report["floors"], options.budget))
            console.print(table(report["results"][-1]), "")
            options.out.write_text(json.dumps(report, indent=2))
    for name, study in STUDIES.items():
        if not options.only or any(text in name for text in options.only):
            if not (rows := list(study(device, options.full))):
                continue
            report[name] = rows
            console.print(listing(name, rows), "")
            options.out.write_text(json.dumps(report, indent=2))

    options.out.with_suffix(".html").write_text(page(report, STUDIES), encoding="utf-8")


if __name__ == "__main__":
    main()
