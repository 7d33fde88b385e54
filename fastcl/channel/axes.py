"""From the axes that a user names to ``[user, time, block, tx, rx]``."""

import math

import numpy as np

AXES = ("user", "time", "block", "tx", "rx")
PAPER_AXES = "time,rx,block,tx,user"


def parse(axes: str) -> list[str]:
    if not isinstance(axes, str):
        raise TypeError(f"axes must be a string such as {','.join(AXES)!r}, got {axes!r}")
    names = [name.strip().lower() for name in axes.split(",")]
    if unknown := [name for name in names if name not in (*AXES, "part", "_")]:
        raise ValueError(
            f"axes may name {', '.join(AXES)}, part and _, separated by commas, got {unknown[0]!r}"
        )
    if "time" not in names or names.count("part") > 1:
        raise ValueError(f"axes must name time, and part at most once, got {axes!r}")
    return names


def fitted(shape: tuple[int, ...], names: list[str], matlab: bool) -> tuple[int, ...] | None:
    """``shape`` with one size per name. MATLAB drops and adds last axes of size 1 as it likes."""
    if matlab and math.prod(shape[len(names) :]) == 1:
        return (shape + (1,) * len(names))[: len(names)]
    return shape if len(shape) == len(names) else None


def merged_shape(shape: tuple[int, ...], names: list[str]) -> tuple[int, ...]:
    """The sizes of the five axes."""
    for position, (name, size) in enumerate(zip(names, shape, strict=True), 1):
        needed = {"_": 1, "part": 2}.get(name, size)
        if size != needed:
            raise ValueError(
                f"axis {position} is named {name!r}, so it must have size {needed}, "
                f"but the shape is {list(shape)}"
            )
    return tuple(
        math.prod(size for name, size in zip(names, shape, strict=True) if name == axis)
        for axis in AXES
    )


def as_stored(array: np.ndarray, shape: tuple[int, ...], names: list[str]) -> np.ndarray:
    """A view of a dense array in our axes, with the file's axes. ``part`` must be its last."""
    rank = [*AXES, "_", "part"]
    order = sorted(range(len(names)), key=lambda axis: rank.index(names[axis]))
    return array.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
