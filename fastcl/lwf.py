"""Learning without Forgetting (Li and Hoiem, 2016), on NMSE."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastcl import checks
from fastcl.ops.nmse import nmse

FORMAT = 1


class LwF:
    """Keeps a model's predictions close to those that it made at the last hand-over.

    Args:
        model: The model being trained.
        mix: The loss is ``mix·NMSE(prediction, target) + (1 − mix)·NMSE(prediction, teacher's)``.
    """

    def __init__(self, model: nn.Module, mix: float = 0.5) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        self.mix = checks.number("mix", mix, high=1)
        self.model = model.module if isinstance(model, DistributedDataParallel) else model
        self.teacher: nn.Module | None = None
        self._consolidated = False
        self._flag = torch.tensor(False)

    def loss(self, inputs: Any, prediction: Tensor, target: Tensor) -> Tensor:
        """The plain NMSE until the first :meth:`consolidate`. A tuple of inputs is unpacked."""
        plain = nmse(prediction, target)
        capturing = prediction.is_cuda and torch.cuda.is_current_stream_capturing()
        if prediction.is_cuda and self.teacher is None and not capturing:
            self._allocate()  # So that a graph captured before the first hand-over can hold it.
        if not self._consolidated and not capturing:
            return plain
        if self.teacher is None:
            raise RuntimeError("call loss() once before capturing it in a CUDA graph")
        with torch.no_grad():
            taught = (
                self.teacher(*inputs) if isinstance(inputs, tuple | list) else self.teacher(inputs)
            )
        mixed = torch.lerp(nmse(prediction, taught).to(plain.dtype), plain, self.mix)
        return torch.where(self._flag, mixed, plain) if capturing else mixed

    def consolidate(self) -> None:
        """Ends a task: the teacher becomes a frozen, eval-mode copy of the model as it is now."""
        if self.teacher is not None and _layout(self.teacher) != _layout(self.model):
            self.teacher = None  # The model has grown or moved.
        teacher = self._allocate()
        teacher.load_state_dict(self.model.state_dict())
        with torch.no_grad():
            for ours, theirs in zip(teacher.buffers(), self.model.buffers(), strict=True):
                ours.copy_(theirs)  # Not all are in the state_dict.
        self._set_consolidated(True)

    def state_dict(self) -> dict[str, Any]:
        teacher = self._allocate().state_dict() if self._consolidated else None
        return {"format": FORMAT, "mix": self.mix, "teacher": teacher}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checks.stored(state_dict, "LwF", FORMAT, ("mix", "teacher"))
        mix, saved = checks.number("mix", state_dict["mix"], high=1), state_dict["teacher"]
        if saved is not None:
            theirs, ours = (
                {(name, getattr(value, "shape", None)) for name, value in state.items()}
                for state in (saved, self.model.state_dict())
            )
            if differing := sorted({name for name, _ in theirs ^ ours}):
                raise ValueError(f"state_dict is from another model: {differing[0]} differs")
            self._allocate().load_state_dict(saved)
        self.mix = mix
        self._set_consolidated(saved is not None)

    def _allocate(self) -> nn.Module:
        if self.teacher is None:
            self.teacher = copy.deepcopy(self.model).eval().requires_grad_(False)
            self.teacher.zero_grad()
            for module in self.teacher.modules():
                if isinstance(module, nn.RNNBase):
                    module.flatten_parameters()
            self._flag = self._flag.to(next(self.teacher.parameters(), self._flag).device)
        return self.teacher

    def _set_consolidated(self, consolidated: bool) -> None:
        self._consolidated = consolidated
        self._flag.fill_(consolidated)


def _layout(model: nn.Module) -> list[tuple[Any, ...]]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [(name, tensor.shape, tensor.dtype, tensor.device) for name, tensor in tensors]
