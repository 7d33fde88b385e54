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
        return _rotated(series.movedim(3, 1), self.block_basis, self.antenna_basis)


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
    series = _rotated(window, bases[0].mH, bases[1].mH).movedim(1, 3)
    return Modes(series, *bases)


def _rotated(window: Tensor, blocks: Tensor, antennas: Tensor) -> Tensor:
    """``blocks·snapshot·antennasᵀ`` at each time, as two products a sample."""
    _, steps, block_count, _ = window.shape
    turned = (window.flatten(1, 2) @ antennas.mT).unflatten(1, (steps, block_count))
    return (blocks @ turned.transpose(1, 2).flatten(2)).unflatten(2, (steps, -1)).transpose(1, 2)


def temporal_gram(series: Tensor, length: int) -> Tensor:
    """The forward-backward covariance of ``length`` steps in a row of ``[..., series, time]``."""
    series = series.to(torch.complex128)
    whole = series.mT @ series.conj()
    shifts = series.shape[-1] - length + 1
    gram = sum(whole[..., k : k + length, k : k + length] for k in range(shifts))
    assert isinstance(gram, Tensor)
    return (gram + gram.flip(-1, -2).conj()) * (0.5 / shifts / series.shape[-2])
