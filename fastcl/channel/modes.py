"""A window's spatial modes and temporal statistics. Nothing here is learned."""

from typing import NamedTuple

import torch
from torch import Tensor


class Modes(NamedTuple):
    """A window in the eigenvectors of its block and antenna covariances, the strongest last."""

    series: Tensor  # [batch, block mode, antenna mode, time]
    block_basis: Tensor
    antenna_basis: Tensor

    def restore(self, series: Tensor) -> Tensor:
        """From ``[batch, block mode, antenna mode, time]`` to ``[batch, time, block, antenna]``."""
        return torch.einsum("nbi,nijt,naj->ntba", self.block_basis, series, self.antenna_basis)


def as_complex(history: Tensor) -> Tensor:
    """From ``[batch, time, block, tx, rx, 2]`` to ``[batch, time, block, antenna]``."""
    return torch.view_as_complex(history.contiguous()).flatten(3)


def as_real(future: Tensor, history: Tensor) -> Tensor:
    return torch.view_as_real(future.to(torch.complex64).contiguous()).unflatten(
        3, history.shape[3:5]
    )


def modes_of(window: Tensor) -> Modes:
    """``window`` is ``[batch, time, block, antenna]``."""
    bases = []
    for axis in (2, 3):
        rows = window.movedim(axis, 1).flatten(2)
        bases.append(torch.linalg.eigh(rows @ rows.mH)[1])
    series = torch.einsum("nbi,ntba,naj->nijt", bases[0].conj(), window, bases[1].conj())
    return Modes(series, *bases)


def temporal_gram(series: Tensor, length: int) -> Tensor:
    """The forward-backward covariance of ``length`` consecutive steps of ``[..., series, time]``."""
    series = series.to(torch.complex128)
    whole = series.mT @ series.conj() / series.shape[-2]
    shifts = series.shape[-1] - length + 1
    gram = sum(whole[..., k : k + length, k : k + length] for k in range(shifts)) / shifts
    assert isinstance(gram, Tensor)
    return (gram + gram.flip(-1, -2).conj()) / 2
