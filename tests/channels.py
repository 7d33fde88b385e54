"""Small synthetic cells."""

import torch


def cell(users=8, times=40, blocks=2, tx=2, rx=1, doppler=0.1, gain=1e-6, seed=0):
    """Three paths per user, near one Doppler shift (in turns per snapshot)."""
    generator = torch.Generator().manual_seed(seed)
    shifts = doppler + 0.01 * torch.randn(users, 1, 3, generator=generator)
    paths = torch.randn(users, 3, blocks, tx, rx, dtype=torch.complex64, generator=generator)
    phases = torch.exp(2j * torch.pi * shifts * torch.arange(times)[:, None])
    return gain * torch.einsum("utp,upbxr->utbxr", phases, paths).contiguous()


AXES = "user,time,block,tx,rx"
QUICK = {
    "axes": AXES,
    "window": 6,
    "width": 16,
    "depth": 1,
    "steps": 5,
    "batch": 16,
    "quiet": True,
    "test_windows": 8,
    "report": False,
}


def noisy(h, snr):
    return h + torch.randn_like(h) * h.abs().square().mean().sqrt() * 10 ** (-snr / 20)
