"""Measures the memory that a call's tensors take, and extrapolates it to other batch sizes."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Timeline(TorchDispatchMode):
    """The bytes held by tensors made in this mode, after each operation."""

    def __init__(self) -> None:
        super().__init__()
        self.held, self.points, self.operations = 0, [0], [None]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        known = {id(s) for s in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in known:
                known.add(id(storage))
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        self.points.append(self.held)
        self.operations.append(func)
        if "mkldnn_rnn" in func.__name__:  # Inside, oneDNN lays out its own copies of the weights.
            self.points[-1] += 2 * sum(storage.nbytes() for storage in _storages(args[1:3]))
        return result

    def _change(self, count: int) -> None:
        self.held += count


def _storages(values: Any) -> list[Any]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_sparse]


class Footprint:
    """Peak bytes of ``call(batch)``, from runs at two small batches.

    Each moment's memory is linear in the batch, while the moment of the peak moves: with a small
    batch it comes with the last gradient, and with a large one with the last activation.
    """

    def __init__(self, call: Callable[[int], Any], batch: int) -> None:
        timelines = []
        for size in (batch, 2 * batch):
            with _Timeline() as timeline:
                call(size)
            timelines.append(timeline)
        self.batch, self.points = 2 * batch, np.array(timelines[1].points, float)
        self.slopes = self.points / self.batch  # All that is known, if the sizes took other paths.
        if (smaller := _aligned(*timelines)) is not None:
            self.slopes = np.clip((self.points - smaller) / batch, 0, self.slopes)

    def __call__(self, batch: int) -> int:
        return int((self.points + self.slopes * (batch - self.batch)).max())


def _aligned(first: _Timeline, second: _Timeline) -> list[int] | None:
    """The first's points at each of the second's moments, whose loops may take more turns."""
    points, done = [], 0
    for operation in second.operations:
        done += done < len(first.operations) and first.operations[done] is operation
        points.append(first.points[done - 1])
    return points if done == len(first.operations) else None
