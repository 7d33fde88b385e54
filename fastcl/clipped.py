"""The fused step with no penalty."""

from torch.optim import Optimizer

from fastcl.optim.wrapper import Wrapper


class Clipped(Wrapper):
    """Clips the gradient and steps, as :class:`fastcl.SI` does, for methods that have no penalty.

    It equals ``clip_grad_norm_`` followed by the optimizer's step, and leaves ``.grad`` unclipped.
    """

    def __init__(self, optimizer: Optimizer, max_grad_norm: float | None = None) -> None:
        super().__init__(optimizer, remembers=(), pull_per_strength=0)
        self.max_grad_norm = max_grad_norm
