"""Philox 4x32-10 in plain torch: the same stream as csrc/random.h and kernels/random.py."""

import math

import torch
from torch import Tensor

from fastcl import checks

_WORD = 0xFFFFFFFF


def checked_seed(seed: int | None) -> int:
    """``None`` draws a seed from torch's global generator, so ``torch.manual_seed`` fixes it."""
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    return checks.integer("seed", seed, low=0)


def philox(seed: int | Tensor, item: Tensor, stream: int, lane: int | Tensor = 0) -> list[Tensor]:
    """Four 32-bit words, as int64, for each ``lane`` of each ``item``."""
    zero = torch.zeros_like(item + lane)
    x = [zero + (item & _WORD), zero + (item >> 32), zero + stream, zero + lane]
    key0, key1 = seed & _WORD, seed >> 32
    for _ in range(10):
        first, second = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57  # They wrap, and keep all 64 bits.
        x = [(second >> 32) ^ x[1] ^ key0, second, (first >> 32) ^ x[3] ^ key1, first]
        x = [word & _WORD for word in x]
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return x


def below(high: Tensor, low: Tensor, bound: int | Tensor) -> Tensor:
    """A whole number below ``bound``, from 63 random bits."""
    return ((high >> 1) << 32 | low) % bound


def uniform(word: Tensor) -> Tensor:
    """Strictly between 0 and 1."""
    return ((word >> 9).float() + 0.5) * 2.0**-23


def normals(a: Tensor, b: Tensor) -> list[Tensor]:
    radius, angle = (-2 * uniform(a).log()).sqrt(), 2 * math.pi * uniform(b)
    return [radius * angle.cos(), radius * angle.sin()]
