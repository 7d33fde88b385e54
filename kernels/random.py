"""Philox 4x32-10: the same stream as fastcl/ops/random.py and csrc/random.h."""

import triton
import triton.language as tl


@triton.jit
def philox(
    seed: tl.tensor, item: tl.tensor, STREAM: tl.constexpr, lane: tl.tensor
) -> tuple[tl.tensor, ...]:
    zero = (item * 0 + lane * 0).to(tl.uint32)
    low, high = zero + item.to(tl.uint32), zero + (item >> 32).to(tl.uint32)
    return tl.philox(seed, low, high, zero + STREAM, zero + lane.to(tl.uint32))


@triton.jit
def below(high: tl.tensor, low: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return ((high >> 1).to(tl.int64) << 32 | low.to(tl.int64)) % bound


@triton.jit
def uniform(word: tl.tensor) -> tl.tensor:
    return ((word >> 9).to(tl.float32) + 0.5) * 2.0**-23


@triton.jit
def normals(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    radius, angle = tl.sqrt(-2 * tl.log(uniform(a))), 6.283185307179586 * uniform(b)
    return radius * tl.cos(angle), radius * tl.sin(angle)
