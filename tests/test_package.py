import ast
import subprocess
import sys
from pathlib import Path

import pytest

import fastcl


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_the_cpu_runs_on_compiled_kernels():
    assert fastcl.backend("cpu") == "cpp"
    assert fastcl.backend("meta") == "torch"
    with pytest.raises(ValueError, match="device"):
        fastcl.backend("gpu")


def test_importing_is_light_and_changes_nothing():
    found = python("""
import sys, torch
def state(): return torch.get_num_threads(), torch.initial_seed(), torch.cuda.is_initialized()
before, loaded = state(), set(sys.modules)
import fastcl
print(state() == before, {"triton", "sionna", "scipy", "matplotlib"} & (set(sys.modules) - loaded))
""")
    assert found.stdout == "True set()\n"


@pytest.mark.parametrize("module", ["None", "types.SimpleNamespace(interface_version=0)"])
def test_a_missing_or_stale_extension_warns_once_and_still_works(module):
    found = python(f"""
import sys, types, warnings, torch
sys.modules["fastcl._C"] = {module}
warnings.simplefilter("always")
import fastcl
print(fastcl.backend("cpu"), fastcl.nmse(torch.zeros(1, 2), torch.ones(1, 2)).item())
""")
    assert found.stdout == "torch 1.0\n"
    assert found.stderr.count("pip install .") == 1


LAYERS = ["kernels", "ops", "core", "channel", "cli"]


def layer_of(module):
    part = [*module.split("."), ""][1]
    return LAYERS.index(
        {"__main__": "cli", "checks": "ops"}.get(part, part if part in LAYERS else "core")
    )


def test_imports_point_one_way_and_the_application_uses_only_public_names():
    root = Path(__file__).parents[1]
    files = {*(root / "fastcl").rglob("*.py"), *(root / "fastcl" / "kernels").glob("*.py")}
    assert len(files) > 50
    for file in files:
        module = ".".join(file.relative_to(root).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if not isinstance(node, ast.ImportFrom) or not node.module.startswith("fastcl"):
                continue
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                assert layer_of(name) <= layer_of(module), f"{module} imports {name}"
                if layer_of(module) >= LAYERS.index("channel") > layer_of(name):
                    assert name.split(".")[1] in [*fastcl.__all__, "checks"], f"{module}: {name}"
