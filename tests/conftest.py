import os
from pathlib import Path

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers share the cores, so idle threads must not spin. OpenMP reads this as torch loads.
    os.environ["OMP_WAIT_POLICY"] = "passive"

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from fastcl.ops import backend

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # Shrinking takes minutes in the interpreter.
    max_examples=int(os.environ.get("FASTCL_EXAMPLES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared" / "data"
TRITON = pytest.param("gpu", marks=pytest.mark.gpu) if HAS_GPU else "interpreter"
BACKENDS = ["torch", *backend.cpp().instruction_sets(), TRITON]


@pytest.fixture(params=BACKENDS)
def device(request):
    """Runs a test on every backend that this machine has; the value is where tensors go."""
    name = request.param
    if name in ("gpu", "interpreter"):
        pytest.importorskip("triton")
    with backend.force({"gpu": None, "interpreter": "triton"}.get(name, name)):
        yield torch.device("cuda" if name == "gpu" else "cpu")


@pytest.fixture
def shared():
    return SHARED


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        if item.get_closest_marker("shared") and not SHARED.exists():
            item.add_marker(pytest.mark.skip(reason="no ../shared/data"))
