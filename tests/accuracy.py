"""The one rule by which kernels are judged."""

import torch

from fastcl.ops import backend


def widened(tensor):
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def assert_as_accurate(ours, plain, exact, ulps=8):
    """Our error against float64 is at most twice plain torch's, plus a few roundings."""
    assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
    if exact.numel() == 0:
        return
    exact = widened(exact)
    if ours.dtype == exact.dtype:  # The oracle is no more precise than we are.
        assert (widened(ours) - exact).abs().max() <= 1e-13 * exact.abs().max()
        return
    rounding = torch.finfo(ours.dtype).eps * exact.abs().max()
    if ours.element_size() == 2:
        ulps = 1  # Half types compute in float32, and round once.
    error, plain_error = ((widened(t) - exact).abs().max() for t in (ours, plain))
    assert error <= 2 * plain_error + ulps * rounding, f"{error=} {plain_error=} {rounding=}"


def interpreting():
    """Triton's interpreter is thousands of times slower, so tests give it less to do."""
    return backend.forced() == "triton"
