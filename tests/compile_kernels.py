"""Compiles, for one GPU architecture and with no GPU, each kernel that the public API launches.

Usage: ``python tests/compile_kernels.py 86``. It prints a line of JSON for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fastcl
from fastcl.ops import backend
from fastcl.ops.outer import add_squared_outer


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(self, *args, grid, warmup, **kwargs):
    kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
    compiled[kernel.hash] = kernel


def report(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return {
        "name": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "wide_loads": bool(
            re.search(r"ld\.global[.\w:]*\.(v4\.[bf]32|v2\.b64)", kernel.asm["ptx"])
        ),
        "tf32": "tf32" in kernel.asm["ptx"],
    }


def use_nmse():
    for shape, dtype, reduction in [
        ((2048, 576), torch.float32, "mean"),
        ((2, 2**20), torch.bfloat16, "none"),
    ]:
        prediction = torch.ones(shape, dtype=dtype, requires_grad=True)
        target = torch.ones(shape, dtype=dtype, requires_grad=reduction == "none")
        fastcl.nmse(prediction, target, reduction).sum().backward()


def use_step():
    for kind, dtype, clip in [
        (torch.optim.Adam, torch.float32, None),
        (torch.optim.Adam, torch.bfloat16, 1.0),
        (torch.optim.SGD, torch.float16, None),
        (torch.optim.RMSprop, torch.float32, None),
    ]:
        parameter = torch.nn.Parameter(torch.ones(5000, dtype=dtype))
        parameter.grad = torch.ones_like(parameter)
        optimizer = fastcl.SI(kind([parameter]), max_grad_norm=clip)
        optimizer.step()
    optimizer.penalty()
    for name in ("check", "commit"):
        optimizer._stepper.plan.buckets[0].table.launcher.over_memory(name, 0.1)


def use_windows():
    for channels, width in [(18, 16), (1, 1)]:
        series = torch.ones(40, channels, width, dtype=torch.complex64)
        sampler = fastcl.WindowSampler(series, torch.arange(8), 16, 1)
        sampler.draw(4, (0.0, 30.0))
    sampler.cut(0, 1)


def use_recurrence():
    for kind, hidden, bias in [("LSTM", 64, True), ("GRU", 100, True), ("LSTM", 256, False)]:
        layer = getattr(fastcl.nn, kind)(32, hidden, bias=bias, batch_first=True)
        layer(torch.ones(32, 16, 32))[0].sum().backward()


def use_outer():
    for rows, columns in [(2048, 1024), (128, 32), (5, 7)]:
        add_squared_outer(
            torch.ones(rows, columns), torch.ones(8, 16, rows), torch.ones(8, 16, columns)
        )


def use_replay():
    for capacity, policy in [(5000, "lars"), (2**20, "lars"), (1, "lars"), (100, "reservoir")]:
        buffer = fastcl.ReplayBuffer(capacity, policy)
        buffer.add(torch.ones(256, 512), loss=torch.ones(256))
        ledger, slots = buffer._ledger, torch.zeros(9, dtype=torch.int64)
        backend.triton("replay").sample(ledger, slots)
        backend.triton("replay").update(
            ledger, slots, torch.ones(9), slots if capacity > 100 else None
        )


def use_toeplitz():
    for size in (16, 5):
        column = torch.ones(64, size, dtype=torch.complex64)
        fastcl.toeplitz_solve(column, torch.stack([column, column], 1))


if __name__ == "__main__":
    compiled, launch = {}, JITFunction.run
    triton.runtime.driver.set_active(AbsentGpu())
    JITFunction.run = compile_only
    with backend.force("triton"):
        for name, use in list(globals().items()):
            if name.startswith("use_") and name[4:] in (sys.argv[2:] or [name[4:]]):
                use()
    for kernel in compiled.values():
        print(json.dumps(report(kernel)))
