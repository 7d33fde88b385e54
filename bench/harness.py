"""Times a case's contenders in turns, so that drift in the machine's speed hits all alike."""

import ctypes
import gc
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], Any]
OURS = "fastcl"


@dataclass
class Case:
    """One job, done by fastcl and by its peers.

    Attributes:
        contenders: For each, a function that sets it up and returns the call to time.
        work: How many ``unit`` one call handles.
        traffic: The bytes that one call must move, if memory is what limits it.
        flops: The arithmetic that one call must do, if that is.
        size: What the page plots it against, and the name of that, if not its work.
    """

    name: str
    contenders: Mapping[str, Callable[[], Call]]
    work: int
    unit: str
    traffic: int = 0
    flops: int = 0
    in_default_run: bool = True
    size: tuple[int, str] | None = None


def keep_freed_memory() -> None:
    """glibc unmaps large blocks when they are freed, and faulting them in again can take a peer
    many times as long as its arithmetic. An expert would turn that off, so we do."""
    if platform.libc_ver()[0] == "glibc":
        mmap_max, trim_threshold = -4, -1
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)


@contextmanager
def with_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def seconds(call: Call, repeats: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    wait(device)
    return (time.perf_counter() - started) / repeats


def interleaved(calls: dict[str, Call], device: torch.device, budget: float) -> dict[str, float]:
    """Median seconds per call, from up to 15 rounds of about ``budget`` seconds per contender."""
    estimates = {}
    for name, call in calls.items():
        estimates[name] = seconds(call, 1, device)  # This also compiles.
        if estimates[name] < 1 or "compile" in name:
            estimates[name] = min(seconds(call, 1, device) for _ in range(2))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    gc.collect(1)
    gc.disable()
    try:
        for turn in range(15):
            for name, call in calls.items():
                if turn < (3 if estimates[name] < 1 else 1) or turn * estimates[name] < budget:
                    repeats = int(budget / 15 / estimates[name])
                    if repeats > 1:
                        call()  # The contender before has evicted this one's data.
                    samples[name].append(seconds(call, max(repeats, 1), device))
    finally:
        gc.enable()
    return {name: statistics.median(values) for name, values in samples.items()}


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that torch's allocator holds during one call, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    events = trace.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def floors(device: torch.device) -> dict[str, float]:
    """Bytes per second of a large copy and of an update in place, and a matrix product's flops."""
    source, target = torch.ones(2, 2**26, device=device)
    square = torch.ones(1, 256, 64, 64, device=device) if device.type == "cpu" else source[: 2**24]
    weight = torch.ones(512, 256, 1, 1, device=device)
    if device.type == "cpu":  # oneDNN's product, which is faster than torch.matmul's on AMD.
        square = square.contiguous(memory_format=torch.channels_last)
        product, flops = lambda: torch.conv2d(square, weight), 2 * 512 * square.numel()
    else:
        square = square.view(4096, 4096)
        product, flops = lambda: square @ square, 2 * 4096**3
    calls = {"copy": lambda: target.copy_(source), "update": lambda: target.add_(source)}
    times = interleaved(calls | {"product": product}, device, 0.3)
    return {
        "copy_bytes_per_second": 2 * source.nbytes / times["copy"],
        "update_bytes_per_second": 3 * source.nbytes / times["update"],
        "flops_per_second": flops / times["product"],
    }


def measure(
    case: Case, device: torch.device, limits: dict[str, float], budget: float
) -> dict[str, Any]:
    torch.manual_seed(0)
    calls = {name: build() for name, build in case.contenders.items()}
    times = interleaved(calls, device, budget)
    bandwidth = max(limits["copy_bytes_per_second"], limits["update_bytes_per_second"])
    floor = max(case.traffic / bandwidth, case.flops / limits["flops_per_second"])
    return {
        "case": case.name,
        "unit": case.unit,
        "floor_seconds": floor or None,
        "bytes_per_second": case.traffic / times[OURS] or None,
        "flops_per_second": case.flops / times[OURS] or None,
        "size": case.size or (case.work, case.unit),
        "contenders": {
            name: {
                "seconds": times[name],
                "per_second": case.work / times[name],
                "time_over_fastcl": times[name] / times[OURS],
                # Profiling a loop of thousands of operations takes minutes.
                "peak_bytes": None if "loop" in name else peak_bytes(call, device),
            }
            for name, call in calls.items()
        },
    }
