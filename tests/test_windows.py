"""The window kernel, through ``fastcl.WindowSampler``."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fastcl import WindowSampler
from fastcl.ops import backend, random


def sampler(series, window=6, horizon=2, seed=5):
    return WindowSampler(
        series, torch.arange(len(series) - window - horizon + 1), window, horizon, seed
    )


def test_philox_gives_its_published_answers():
    def words(seed, item, stream, lane):
        return [int(word) for word in random.philox(seed, torch.tensor(item), stream, lane)]

    assert words(0, 0, 0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert words(-1, -1, 2**32 - 1, 2**32 - 1) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@given(
    channels=st.integers(1, 3),
    width=st.integers(1, 70),
    window=st.integers(1, 9),
    horizon=st.integers(1, 3),
    snr=st.sampled_from([None, 10.0, (0.0, 30.0)]),
    drawn=st.sampled_from([0, 2**32 - 1]),
)
def test_every_backend_cuts_the_same_windows(device, channels, width, window, horizon, snr, drawn):
    series = torch.randn(20, channels, width, dtype=torch.complex64, device=device)

    def cuts():
        source = sampler(series, window, horizon)
        source.load_state_dict({"format": 1, "seed": 2**62 + 1, "drawn": drawn})
        return source.draw(2, snr), source.draw(1, snr), source.cut(4, 1, snr)

    found = cuts()
    with backend.force("torch"):
        torch.testing.assert_close(found, cuts())


@pytest.mark.parametrize("gain", [1e-30, 1e-12, 1.0, 1e30])
def test_a_clean_window_is_the_series_over_its_rms(device, gain):
    series = torch.randn(12, 3, 5, dtype=torch.complex64, device=device)
    history, future = map(torch.view_as_complex, sampler(series * gain).cut(7, 1))
    expected = series[2:10, 1] / series[2:8, 1].abs().square().mean().sqrt()
    torch.testing.assert_close(torch.cat([history[0], future[0]]), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_all_zero_history_gives_zeros(device):
    series = torch.zeros(8, 1, 4, dtype=torch.complex64, device=device)
    series[6:] = 1
    assert not any(part.any() for part in sampler(series).draw(1, 10.0))


def test_noise_is_white_gaussian_at_the_stated_snr():
    history, future = sampler(torch.ones(20, 1, 50, dtype=torch.complex64), 16, 1).draw(500, 10.0)
    noise = history / future[:, :1, :1, :1] - torch.tensor([1.0, 0.0])
    standard = (noise / 0.05**0.5).flatten(1)
    assert stats.kstest(standard.flatten().numpy(), "norm").pvalue > 0.01
    assert (torch.corrcoef(standard.T) - torch.eye(1600)).abs().max() < 0.27  # Six sigma.
    torch.testing.assert_close(2 * history.square().mean((1, 2, 3)), torch.ones(500))


def test_windows_and_snrs_are_drawn_uniformly():
    phases = torch.polar(torch.ones(30, 4, 1), torch.arange(120.0).view(30, 4, 1) / 40)
    source = WindowSampler(phases.expand(-1, -1, 2000), torch.tensor([0, 5, 20]), 1, 1, seed=0)
    history, future = map(torch.view_as_complex, source.draw(3000, (0.0, 30.0)))
    index, counts = (future[:, 0, 0].angle() * 40).round().unique(return_counts=True)
    assert index.tolist() == [4 * time + channel for time in (1, 6, 21) for channel in range(4)]
    assert stats.chisquare(counts).pvalue > 0.01
    snr = 10 * (future[:, 0, 0].abs().square() / history.var((1, 2))).log10()
    assert stats.kstest(snr.numpy(), "uniform", (0, 30)).pvalue > 0.01


def test_starts_that_leave_the_series_are_refused():
    with pytest.raises(ValueError, match="starts must lie from 0 to 2, got 0 to 3"):
        WindowSampler(torch.ones(10, 1, 1, dtype=torch.complex64), torch.arange(4), 6, 2)
    with pytest.raises(ValueError, match="count must be at most 1"):
        sampler(torch.ones(10, 1, 1, dtype=torch.complex64)).cut(2, 2)
