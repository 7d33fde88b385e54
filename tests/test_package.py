import subprocess
import sys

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
