import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STREAMING = {"measure_kernel", "backward_kernel", "step_kernel"}
SHARED_MEMORY_OF_SM_86 = 99 * 1024


@pytest.mark.parametrize("architecture", [80, 86, 90])
def test_every_triton_kernel_compiles_without_spills(architecture):
    triton = pytest.importorskip("triton")
    # CUDA's sine keeps 32 bytes on the stack, for huge angles.
    stack = {"windows_kernel": 32}
    if triton.__version__.startswith("3.6.") and architecture == 80:
        stack["admit_kernel"] = 56  # That compiler's one spill.
    output = subprocess.check_output(
        [sys.executable, ROOT / "tests" / "compile_kernels.py", str(architecture)],
        env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)},
        text=True,
    )
    kernels = [json.loads(line) for line in output.splitlines()]
    source = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)\(", source))
    for kernel in kernels:
        assert kernel["stack"] <= stack.get(kernel["name"], 0), kernel
        assert kernel["shared"] <= SHARED_MEMORY_OF_SM_86, kernel
        assert kernel["wide_loads"] or kernel["name"] not in STREAMING, kernel
        assert not kernel["tf32"], kernel
