"""Takes a model out of DDP or FSDP2 for a Fisher pass, and joins the ranks' results.

Both average gradients over ranks, while the Fisher must square each sample's own. Without their
collectives, ranks may also hold different numbers of batches.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastcl.ops.layout import is_sharded


@contextmanager
def on_this_rank(model: nn.Module) -> Iterator[tuple[nn.Module, list[Any]]]:
    """The plain, whole model, and the process groups over which its data is spread."""
    groups = []
    while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
        if isinstance(model, DistributedDataParallel):
            groups.append(model.process_group)
        model = model.module if isinstance(model, DistributedDataParallel) else model._orig_mod  # type: ignore[assignment]
    sharded: list[Any] = [m for m in model.modules() if hasattr(type(m), "_get_fsdp_state")]
    with ExitStack() as stack:
        if sharded:
            groups += _gather(model, sharded, stack)
        if any(map(is_sharded, model.parameters())):
            raise TypeError("model may be sharded by FSDP2, but not by tensor parallelism")
        yield model, groups


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 shows gathered copies of its parameters."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            module.reshard()


def _gather(model: nn.Module, sharded: list[Any], stack: ExitStack) -> list[Any]:
    for module in sharded:
        state = module._get_fsdp_state()
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            stack.callback(_refill, hooks, dict(hooks))
            _refill(hooks, {k: h for k, h in hooks.items() if not _belongs_to(h, state)})
    whole: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        stack.callback(_assign, module, dict(module._parameters))
        shards: dict[str, Any] = {
            n: p for n, p in module._parameters.items() if p is not None and is_sharded(p)
        }
        for shard in shards.values():
            if shard not in whole:
                whole[shard] = nn.Parameter(shard.detach().full_tensor(), shard.requires_grad)
        _assign(module, {name: whole[shard] for name, shard in shards.items()})
    meshes = {shard.device_mesh for shard in whole}  # type: ignore[attr-defined]
    if len(meshes) > 1:
        raise ValueError(f"model must be sharded over one device mesh, got {len(meshes)}")
    return [group for mesh in meshes for group in mesh.get_all_groups()]


def _belongs_to(hook: Any, state: Any) -> bool:
    return getattr(hook, "__self__", None) is state


def _refill(hooks: dict[int, Any], contents: dict[int, Any]) -> None:
    hooks.clear()
    hooks.update(contents)


def _assign(module: nn.Module, parameters: dict[str, Any]) -> None:
    for name, parameter in parameters.items():
        setattr(module, name, parameter)  # An RNN also keeps its own list of them.


def sum_over_ranks(tensors: list[Tensor], groups: list[Any]) -> None:
    for group in groups:
        for tensor in tensors:
            torch.distributed.all_reduce(tensor, group=group)
