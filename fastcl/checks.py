"""Checks on what users pass. Each error names the argument, what it got and what it needs."""

import math
import numbers
from collections.abc import Collection

import torch


def number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number from ``low`` (or, with ``above``, over it) to ``high``."""
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    result = float(value)
    if not (math.isfinite(result) and low <= result <= high) or (above and result == low):
        needs = [f"{'above' if above else 'at least'} {low:g}"] if low > -math.inf else []
        needs.append(f"at most {high:g}" if high < math.inf else "finite")
        raise ValueError(f"{name} must be {' and '.join(needs)}, got {value!r}")
    return result


def integer(name: str, value: object, low: int = 1, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) <= high:
        limit = f"at least {low}" if int(value) < low else f"at most {high}"
        raise ValueError(f"{name} must be {limit}, got {value!r}")
    return int(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value


def tensor(name: str, value: object, dtype: torch.dtype, axes: tuple[str, ...]) -> None:
    """A dense tensor with these axes, none of them empty."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {type(value).__name__}")
    if value.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {value.dtype}")
    if value.ndim != len(axes) or value.numel() == 0:
        raise ValueError(
            f"{name} must have the axes [{', '.join(axes)}], none empty, got {list(value.shape)}"
        )


def stored(state: object, owner: str, version: int, keys: Collection[str]) -> None:
    """A saved dictionary in the one format version that this release writes."""
    if not isinstance(state, dict) or "format" not in state:
        raise ValueError(f"this is not the saved state of {owner}: it has no format version")
    if state["format"] != version:
        raise ValueError(
            f"the saved state of {owner} has format {state['format']!r}, "
            f"and this fastcl reads format {version}"
        )
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"this is not the saved state of {owner}: it has no {', '.join(missing)}")
