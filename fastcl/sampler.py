"""Training windows, cut and noised on demand on the data's device."""

from typing import Any

import torch
from torch import Tensor

from fastcl import checks
from fastcl.ops import windows
from fastcl.ops.layout import dense
from fastcl.ops.random import checked_seed

Snr = float | tuple[float, float] | None
MAX_WINDOW_VALUES = 2**29


class WindowSampler:
    """Cuts (history, future) pairs from a complex series, in one pass and with no host wait.

    Complex Gaussian noise is added to the history alone, at an SNR relative to its clean mean
    power. Both parts are then divided by the noisy history's RMS. They come as float32
    ``[count, window, width, 2]`` and ``[count, horizon, width, 2]``, real part first. An all-zero
    history gives zeros for both.

    Args:
        series: complex64 ``[time, channels, width]``. A sample is a window of one channel.
        starts: The times at which a window may start.
        window: Steps of history.
        horizon: Steps of future.
        seed: Fixes the draws and the noise, on every device alike.
    """

    def __init__(
        self, series: Tensor, starts: Tensor, window: int, horizon: int, seed: int | None = None
    ) -> None:
        window, horizon = checks.integer("window", window), checks.integer("horizon", horizon)
        checks.tensor("series", series, torch.complex64, ("time", "channels", "width"))
        checks.tensor("starts", starts, torch.int64, ("count",))
        last = len(series) - window - horizon
        if starts.min() < 0 or starts.max() > last:
            raise ValueError(
                f"starts must lie from 0 to {last}, got {int(starts.min())} to {int(starts.max())}"
            )
        checks.integer(
            "a sample's size", (window + horizon) * series.shape[2], 1, MAX_WINDOW_VALUES
        )
        self._series = windows.Series(
            torch.view_as_real(dense(series.detach())),
            dense(starts.to(series.device, copy=True)),
            window,
            horizon,
            torch.tensor([checked_seed(seed), 0], device=series.device),
        )

    def __len__(self) -> int:
        return self._series.starts.shape[0] * self._series.values.shape[1]

    def draw(self, count: int, snr: Snr = None) -> tuple[Tensor, Tensor]:
        """Uniformly random windows. ``snr``, in dB, is a value or a range to draw from."""
        return windows.cut(self._series, None, checks.integer("count", count, 0), _range(snr))

    def cut(self, first: int, count: int, snr: Snr = None) -> tuple[Tensor, Tensor]:
        """Consecutive windows, channels innermost. Each gets the same noise on every call."""
        first = checks.integer("first", first, 0, len(self))
        count = checks.integer("count", count, 0, len(self) - first)
        return windows.cut(self._series, first, count, _range(snr))

    def state_dict(self) -> dict[str, Any]:
        seed, drawn = self._series.state.tolist()
        return {"format": 1, "seed": seed, "drawn": drawn}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checks.stored(state_dict, "a WindowSampler", 1, ("seed", "drawn"))
        state = [checks.integer(name, state_dict[name], 0) for name in ("seed", "drawn")]
        self._series.state.copy_(torch.tensor(state))


def _range(snr: Snr) -> tuple[float, float] | None:
    if snr is None:
        return None
    low, high = snr if isinstance(snr, tuple) else (snr, snr)
    low = checks.number("snr", low, -100, 200)
    return low, checks.number("snr", high, low, 200)
