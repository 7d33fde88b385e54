"""Elastic Weight Consolidation (Kirkpatrick et al., 2017)."""

import functools

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastcl import checks
from fastcl.fisher import Batches, LossFunction, fisher_diagonal
from fastcl.ops.layout import components, local, sum_over_shards
from fastcl.optim.memory import Synapses, require_finite
from fastcl.optim.wrapper import Regulariser, Setting

# Temporaries of this many values stay in the cache, and keep the peak memory down.
PIECE = 2**18


class EWC(Regulariser):
    """Wraps an optimizer so that it keeps the weights to which earlier tasks are sensitive.

    The penalty is ``(strength/2)·Σⱼ Σᵢ Fⱼᵢ·(θᵢ − θ*ⱼᵢ)²`` over all past tasks ``j``. They are held
    as one quadratic, in two values per weight however many there are. The training loop does not
    change: call :meth:`consolidate` between tasks.

    Args:
        inner: Any ``torch.optim.Optimizer``. Adam, AdamW and SGD take one fused pass.
        strength: Weight of the penalty.
        decay: Multiplies the older tasks' terms at each consolidation.
        max_grad_norm: Clips the penalised gradient, as a whole, to this norm.
    """

    decay = Setting(functools.partial(checks.number, high=1))

    def __init__(
        self,
        inner: Optimizer,
        strength: float = 0.4,
        decay: float = 1.0,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(inner, remembers=("importance", "anchor", "offset"), pull_per_strength=1)
        self.strength, self.decay, self.max_grad_norm = strength, decay, max_grad_norm

    def consolidate(
        self, model: nn.Module, batches: Batches, loss_fn: LossFunction | None = None
    ) -> None:
        """Ends a task, with the arguments of :func:`fastcl.fisher_diagonal` on its data.

        Raises:
            ValueError: If a weight or the Fisher is not finite. Nothing has changed then.
        """
        named = fisher_diagonal(model, batches, loss_fn)
        memory = self._stepper.memory
        ours = {*self._stepper.parameters(), *memory.synapses}
        fishers = {p: named[n] for n, p in model.named_parameters() if n in named and p in ours}
        if not fishers:
            raise ValueError("model must have trainable parameters in this optimizer, and has none")
        with torch.no_grad():
            fishers = {p: components(local(fisher)) for p, fisher in fishers.items()}
            require_finite(((p, components(local(p))) for p in fishers), "weights")
            require_finite(fishers.items(), "Fisher values")
            for parameter in memory.synapses if self.decay != 1 else ():
                for name in ("importance", "offset"):
                    memory.of(parameter).tensors[name].mul_(self.decay)
            for parameter, fisher in fishers.items():
                _merge(memory.of(parameter), parameter, fisher)
        memory.set_consolidated(True)


def _merge(synapses: Synapses, parameter: Tensor, fisher: Tensor) -> None:
    """``A·(x − a)² + F·(x − θ)² = (A + F)·(x − m)² + A·F/(A + F)·(θ − a)²``, ``m`` their mean."""
    tensors = (
        synapses.values("importance"),
        synapses.values("anchor"),
        components(local(parameter)),
    )
    rows = max(PIECE * len(fisher) // fisher.numel(), 1) if fisher.ndim and fisher.numel() else 1
    offset = torch.zeros_like(synapses.tensors["offset"])
    pieces = (t.split(rows) if t.ndim and fisher.is_cpu else [t] for t in (*tensors, fisher))
    for importance, anchor, weights, new in zip(*pieces, strict=True):
        old_share = (importance / (importance + new)).nan_to_num_(0.0)
        distance = anchor - weights
        towards_old = old_share.mul_(distance)
        offset += distance.mul_(towards_old).mul_(new).sum()
        # Starting from the anchor that has all the weight leaves it exactly where it was.
        torch.where((new == 0) & (importance != 0), anchor, towards_old.add_(weights), out=anchor)
        importance += new
    synapses.tensors["offset"] += sum_over_shards(offset, parameter)
