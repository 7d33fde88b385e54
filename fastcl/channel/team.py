"""The processes that share a run under ``torchrun``; without it, a team of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader prints, and writes files."""
        return self.rank == 0

    def share(self, count: int) -> int:
        return (count + self.size - 1 - self.rank) // self.size

    def part(self, batch: Tensor) -> Tensor:
        return batch if self.size == 1 else batch[self.rank :: self.size].contiguous()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. It also waits for them all."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values


def current_team() -> Team:
    if distributed.is_available() and distributed.is_initialized():
        return Team(distributed.get_rank(), distributed.get_world_size())
    return Team()


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Starts the process group if ``torchrun`` asks for one. Yields this process's device."""
    starts = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized()
    if device.type == "cuda" and device.index is None:
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        )
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if starts:
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield device
        finally:
            if starts:
                distributed.destroy_process_group()
