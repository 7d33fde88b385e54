"""Researchers' own models and methods, named as ``module:name``."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any


def resolve(option: str, value: Any, built_in: Mapping[str, Any]) -> Any:
    """A built-in's name, ``module:name``, or the object itself."""
    if not isinstance(value, str):
        return value
    if value in built_in:
        return built_in[value]
    if ":" not in value:
        raise ValueError(
            f"{option} must be one of {', '.join(built_in)} or module:name, got {value!r}"
        )
    sys.path.append(os.getcwd())  # The installed command, unlike `python`, does not look there.
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{option} {value!r} cannot be imported: {error}") from error
    finally:
        sys.path.remove(os.getcwd())


def name_of(value: Any) -> str:
    if isinstance(value, str):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"
