"""A replay buffer that lives on its data's device."""

from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import Tensor

from fastcl import checks
from fastcl.ops import replay as ops
from fastcl.ops.layout import dense
from fastcl.ops.random import checked_seed

FORMAT = 1
_PER_SLOT = {"losses": torch.float32, "stamps": torch.int64, "sampled_at": torch.int64}


class ReplayBuffer:
    """A fixed-size sample of a stream of observations.

    Observation number ``t`` fills a free slot, or else is admitted with probability
    ``capacity / t``. A batch has exactly the distribution of adding its items one at a time. On a
    GPU, ``add``, ``sample`` and ``update`` never wait for the device.

    Args:
        capacity: Slots.
        policy: ``"reservoir"`` evicts uniformly. ``"lars"`` evicts in proportion to
            ``1 / (loss + epsilon)``, so that hard observations stay longer.
        seed: Fixes the draws, on every device alike.
    """

    def __init__(
        self,
        capacity: int = 5000,
        policy: str = "lars",
        epsilon: float = 1e-8,
        seed: int | None = None,
    ) -> None:
        self._capacity = checks.integer("capacity", capacity, 1, 2**31 - 1)
        self._policy = checks.choice("policy", policy, ("lars", "reservoir"))
        self._epsilon = checks.number("epsilon", epsilon, 1e-30, 1e30)
        self._seed = checked_seed(seed)
        self._ledger: ops.Ledger | None = None
        self._stored: list[Tensor] = []
        self._rows: list[tuple[Any, ...]] = []

    capacity = property(lambda self: self._capacity)
    policy = property(lambda self: self._policy)
    epsilon = property(lambda self: self._epsilon)

    def __len__(self) -> int:
        return 0 if self._ledger is None else self._ledger.filled()

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Views of the filled slots."""
        filled = len(self)
        return tuple(tensor[:filled] for tensor in self._stored)

    @property
    def losses(self) -> Tensor:
        """A copy of the filled slots' losses; change them with :meth:`update`."""
        return torch.empty(0) if self._ledger is None else self._ledger.losses[: len(self)].clone()

    @property
    def nbytes(self) -> int:
        """The memory that it holds, which the first ``add`` allocates."""
        ledger = vars(self._ledger).values() if self._ledger else ()
        return sum(t.nbytes for t in (*self._stored, *ledger) if isinstance(t, Tensor))

    def add(self, *tensors: Tensor, loss: Tensor | None = None) -> None:
        """Offers a batch: row ``i`` of each tensor is observation ``i``.

        ``loss`` has one value for each, and LARS needs it. An observation whose loss is not finite
        is ignored, and a negative loss counts as 0.
        """
        rows = _row_kinds(tensors)
        if self._ledger is not None and rows != self._rows:
            raise ValueError(f"tensors must have rows of {_text(self._rows)}, got {_text(rows)}")
        if loss is None and self._policy == "lars":
            raise ValueError("loss must be given for the lars policy, one value per observation")
        if loss is not None:
            loss = _checked_loss(loss, tensors[0].shape[0], tensors[0].device)
        ledger = self._ledger or self._allocate(rows)
        ops.add(ledger, self._stored, list(map(dense, tensors)), loss)

    def sample(self, count: int) -> tuple[tuple[Tensor, ...], Tensor]:
        """Copies of ``count`` observations, drawn uniformly with replacement, and their slots."""
        count = checks.integer("count", count, 0, 2**31 - 2)
        found = None if self._ledger is None else ops.sample(self._ledger, self._stored, count)
        if found is None:
            raise ValueError("the buffer is empty, so there is nothing to sample; add to it first")
        items, record = found
        record._fastcl_buffer = id(self)  # type: ignore[attr-defined]
        return tuple(items), record[:-1]

    def update(self, slots: Tensor, loss: Tensor) -> None:
        """Refreshes losses. Among duplicate slots the last wins.

        It skips a loss that is not finite, and a slot overwritten since it was sampled: since the
        very call that returned ``slots`` (or a view of them), or else since its latest draw.
        """
        if not isinstance(slots, Tensor) or slots.dtype not in (torch.int64, torch.int32):
            found = slots.dtype if isinstance(slots, Tensor) else type(slots).__name__
            raise TypeError(f"slots must be an integer tensor, got {found}")
        if self._ledger is None:
            raise ValueError("the buffer is empty, so there is nothing to update; add to it first")
        device = self._ledger.losses.device
        if slots.ndim != 1 or slots.device != device:
            raise ValueError(
                f"slots must be one axis on {device}, got {list(slots.shape)} on {slots.device}"
            )
        loss, record = _checked_loss(loss, slots.shape[0], device), slots._base
        ours = record is not None and getattr(record, "_fastcl_buffer", None) == id(self)
        as_of = record[-1:] if ours else None  # type: ignore[index]
        if not ops.update(self._ledger, dense(slots.long()), loss, as_of):
            raise ValueError(
                f"slots must lie from 0 to {len(self) - 1}, got {slots.min()} to {slots.max()}"
            )

    def state_dict(self) -> dict[str, Any]:
        """Copies of the filled slots, and the counters."""
        ledger, filled = self._ledger, len(self)
        seed, seen, drawn = ledger.counters.tolist() if ledger else (self._seed, 0, 0)
        state = {"format": FORMAT, "seed": seed, "seen": seen, "drawn": drawn, **self._settings()}
        for name, dtype in _PER_SLOT.items():
            state[name] = (
                getattr(ledger, name)[:filled].clone() if ledger else torch.empty(0, dtype=dtype)
            )
        return state | {"tensors": [tensor.clone() for tensor in self.tensors]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Writes in place. A buffer that holds nothing yet takes the saved tensors' device."""
        names = ("seed", "seen", "drawn")
        checks.stored(
            state_dict, "a ReplayBuffer", FORMAT, (*names, *self._settings(), *_PER_SLOT, "tensors")
        )
        for name, value in self._settings().items():
            if state_dict[name] != value:
                raise ValueError(f"state_dict has {name}={state_dict[name]!r}, and needs {value!r}")
        counters = [checks.integer(name, state_dict[name], 0) for name in names]
        saved, filled = state_dict["tensors"], min(counters[ops.SEEN], self._capacity)
        _check_saved(state_dict, filled)
        if (
            saved
            and self._ledger
            and [r[:2] for r in _row_kinds(saved)] != [r[:2] for r in self._rows]
        ):
            raise ValueError(
                f"state_dict must have rows of {_text(self._rows)}, got {_text(_row_kinds(saved))}"
            )
        ledger = self._ledger or (self._allocate(_row_kinds(saved)) if saved else None)
        self._seed = counters[ops.SEED]
        if ledger is not None:
            ledger.counters.copy_(torch.tensor(counters))
            for name in _PER_SLOT:
                getattr(ledger, name).fill_(ops.NEVER if name == "sampled_at" else 0)
                getattr(ledger, name)[:filled] = state_dict[name]
            for tensor, values in zip(self._stored, saved, strict=False):
                tensor[:filled] = values
            ledger.rebuild_tree()

    def _settings(self) -> dict[str, Any]:
        return {"capacity": self._capacity, "policy": self._policy, "epsilon": self._epsilon}

    def _allocate(self, rows: list[tuple[Any, ...]]) -> ops.Ledger:
        device = rows[0][2]
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("call add() once before capturing it in a CUDA graph")
        needed = self._capacity * (
            52 + sum(shape.numel() * dtype.itemsize for shape, dtype, _ in rows)
        )
        if device.type == "cpu" and needed > (available := psutil.virtual_memory().available):
            raise MemoryError(
                f"capacity={self._capacity} needs {needed / 1e9:.1f} GB for rows of {_text(rows)}, "
                f"and {available / 1e9:.1f} GB is available"
            )
        with torch.inference_mode(False):
            stored = [torch.zeros((self._capacity, *s), dtype=d, device=device) for s, d, _ in rows]
            epsilon = self._epsilon if self._policy == "lars" else None
            self._ledger = ops.Ledger(self._capacity, epsilon, self._seed, device)
        self._stored, self._rows = stored, rows
        return self._ledger


def _row_kinds(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """Each tensor's row shape, dtype and device."""
    if not tensors:
        raise ValueError("tensors must be at least one tensor, got none")
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(f"tensors must be dense tensors, got {type(tensor).__name__}")
        if (
            not tensor.ndim
            or tensor.shape[0] != tensors[0].shape[0]
            or tensor.device != tensors[0].device
        ):
            found = ", ".join(f"{list(t.shape)} on {t.device}" for t in (tensors[0], tensor))
            raise ValueError(f"tensors must share their first axis and their device, got {found}")
    return [(tensor.shape[1:], tensor.dtype, tensor.device) for tensor in tensors]


def _text(rows: list[tuple[Any, ...]]) -> str:
    return ", ".join(f"{list(shape)} {dtype} on {device}" for shape, dtype, device in rows)


def _checked_loss(loss: Tensor, count: int, device: torch.device) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.is_floating_point() or loss.is_sparse:
        found = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss must be a dense floating-point tensor, got {found}")
    if loss.shape != (count,) or loss.device != device:
        raise ValueError(
            f"loss must have one value per observation, [{count}] on {device}, "
            f"got {list(loss.shape)} on {loss.device}"
        )
    return dense(loss.detach().float())


def _check_saved(state: dict[str, Any], filled: int) -> None:
    """Kernels index with these values, so a damaged state must not reach them."""
    tensors = [*state["tensors"], *(state[name] for name in _PER_SLOT)]
    whole = all(isinstance(t, Tensor) and t.shape[:1] == (filled,) for t in tensors)
    if not (
        whole
        and (state["tensors"] or not filled)
        and all(state[name].ndim == 1 for name in _PER_SLOT)
        and (state["stamps"] <= state["seen"]).all()
        and (state["losses"].isfinite() & (state["losses"] >= 0)).all()
    ):
        raise ValueError(f"state_dict is damaged: it must describe {filled} filled slots")
