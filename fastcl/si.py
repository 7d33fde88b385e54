"""Synaptic Intelligence (Zenke, Poole and Ganguli, 2017)."""

import functools

from torch.optim import Optimizer

from fastcl import checks
from fastcl.optim.wrapper import Regulariser, Setting


class SI(Regulariser):
    """Wraps an optimizer so that it keeps the weights that mattered to earlier tasks.

    With ``g`` the gradient of the data loss, each step hands the inner optimizer
    ``g + 2·strength·Ω·(θ − θ*)``, and then adds ``−g·Δθ`` to the path integral ``w``. The training
    loop does not change: call :meth:`consolidate` between tasks.

    Args:
        optimizer: Any ``torch.optim.Optimizer``. Adam, AdamW and SGD take one fused pass.
        strength: Weight of the penalty ``strength·Σ Ω·(θ − θ*)²``.
        damping: Bounds the importance of weights that barely moved.
        max_grad_norm: Clips the penalised gradient, as a whole, to this norm.
    """

    damping = Setting(functools.partial(checks.number, above=True))

    def __init__(
        self,
        optimizer: Optimizer,
        strength: float = 0.6,
        damping: float = 0.1,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(optimizer, remembers=("importance", "anchor", "path"), pull_per_strength=2)
        self.strength, self.damping, self.max_grad_norm = strength, damping, max_grad_norm

    def consolidate(self) -> None:
        """Ends a task: ``Ω += max(w, 0) / ((θ − θ*)² + damping)``, then ``θ* = θ`` and ``w = 0``.

        Raises:
            ValueError: If a weight or an importance is not finite. Nothing has changed then.
        """
        self._stepper.parameters()
        self._stepper.memory.consolidate_paths(self.damping)
