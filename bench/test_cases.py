"""The same cases under pytest-benchmark: ``pytest bench``."""

import pytest
import torch

from bench.harness import keep_freed_memory, seconds
from bench.run import cases

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("case", "contender"),
    [
        pytest.param(case, name, id=f"{case.name}: {name}")
        for case in cases(DEVICE)
        if case.in_default_run
        for name in case.contenders
    ],
)
def test_case(benchmark, case, contender):
    keep_freed_memory()
    call = case.contenders[contender]()
    call()
    benchmark.group = case.name
    benchmark(seconds, call, 1, DEVICE)
