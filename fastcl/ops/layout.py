"""How tensors lie in memory, and views of them that kernels and formulas can work on."""

from typing import Any

import torch
from torch import Tensor

from fastcl.ops.backend import PLAIN_TYPES, backend_for, cpp


def components(tensor: Tensor) -> Tensor:
    """A complex tensor as real pairs. It is a view unless the tensor is lazily conjugated."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def dense(tensor: Tensor) -> Tensor:
    """Row-major, with memory that holds the values as they read."""
    if tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj():
        return tensor
    return tensor.contiguous().resolve_neg().resolve_conj()


def on_huge_pages(new: Tensor) -> Tensor:
    """Asks for fewer page faults and TLB misses on a tensor that has not been written yet."""
    if new.nbytes >= 2**22 and backend_for(new) == "cpp":
        cpp().prefer_huge_pages(new.data_ptr(), new.nbytes)
    return new


def zeros_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return on_huge_pages(torch.empty_like(tensor, dtype=dtype).resolve_conj()).zero_()


def kernel_can_differentiate(upstream: Tensor) -> bool:
    """Second derivatives and batched gradients need the reference's graph."""
    return (
        not torch.is_grad_enabled() and type(upstream) is Tensor and torch._C._has_storage(upstream)
    )


def suits_cpp_float32(*tensors: Tensor) -> bool:
    """Whether a C++ kernel that knows only float32 can take these tensors."""
    return (
        backend_for(*tensors) == "cpp"
        and not torch.is_autocast_enabled("cpu")
        and all(t.dtype is torch.float32 and t.is_cpu and not t.is_sparse for t in tensors)
    )


def is_flat(tensor: Tensor) -> bool:
    """Whether its values fill one run of memory, in any order."""
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg())
        and (tensor.is_contiguous() or _same_order(tensor, torch.empty_like(tensor, device="meta")))
    )


def lies_like(tensor: Tensor, model: Tensor) -> bool:
    """Whether one flat index finds matching elements in ``tensor`` and in the flat ``model``."""
    return (
        tensor.shape == model.shape
        and tensor.device == model.device
        and is_flat(tensor)
        and _same_order(tensor, model)
    )


def _same_order(tensor: Tensor, model: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), model.stride(), strict=True)
    return tensor.numel() == 0 or all(size == 1 or one == other for size, one, other in axes)


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without the half second that importing that class takes."""
    return type(tensor) not in PLAIN_TYPES and hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This process's shard of a DTensor, or the tensor itself."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def all_local(tensors: list[Tensor]) -> list[Tensor]:
    return tensors if PLAIN_TYPES.issuperset(map(type, tensors)) else list(map(local, tensors))


def sharding(tensor: Any) -> tuple[Any, ...] | None:
    return (tensor.device_mesh, tuple(tensor.placements)) if is_sharded(tensor) else None


def sum_over_shards(value: Tensor, model: Any) -> Tensor:
    """Adds up, in place, a value that each process computed from its shard of ``model``."""
    if is_sharded(model):
        for axis, placement in enumerate(model.placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(value, group=model.device_mesh.get_group(axis))
    return value


def distribute_like(value: Any, model: Any) -> Tensor:
    """``value``, whole or sharded in any way, sharded as ``model`` is."""
    if not is_sharded(model):
        return value.full_tensor() if is_sharded(value) else value
    if is_sharded(value):
        return value.redistribute(*sharding(model) or ())
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)
