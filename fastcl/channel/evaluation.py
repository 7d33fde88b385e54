"""A cell's curves against SNR, for a predictor and for the baselines."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from fastcl.channel.baselines import CellWiener, LastSnapshot, LeastSquares, ModeWiseWiener
from fastcl.channel.forecaster import Forecaster
from fastcl.channel.scoring import metrics, score
from fastcl.channel.trace import Trace
from fastcl.channel.windows import Windows

SNRS = (0.0, 10.0, 20.0, 30.0)
SAMPLES = {"all blocks": True, "one block": False}
# Cells with more antennas and blocks than the paper's get fewer windows, for the same time.
USUAL_SNAPSHOT = 18 * 8 * 2

Row = dict[str, Any]


def held_out(
    trace: Trace, part: str, window: int, horizon: int, all_blocks: bool, count: int
) -> Windows:
    scaled = count * USUAL_SNAPSHOT // trace.h[0, 0].numel()
    return Windows(
        trace, part, window, horizon, all_blocks, limit=min(max(scaled, count // 8, 1), 8 * count)
    )


def curves(
    predictor: Forecaster, trace: Trace, count: int, batch: int | None = None
) -> Iterator[Row]:
    """``batch`` is in the predictor's own samples."""
    blocks = trace.h.shape[2]
    for sample, all_blocks in SAMPLES.items():
        test = held_out(trace, "test", predictor.window, predictor.horizon, all_blocks, count)
        step = batch and max(batch * blocks**predictor.all_blocks // blocks**all_blocks, 1)
        for snr in SNRS:
            yield {
                "cell": trace.name,
                "sample": sample,
                "snr": snr,
                **metrics(predictor, test, snr, step),
            }


def baseline_curves(
    trace: Trace, window: int, horizon: int, count: int, snrs: Sequence[float] = SNRS
) -> Iterator[Row]:
    """Each baseline at the order that does best on the validation part, for each SNR."""
    cut = functools.partial(held_out, trace, window=window, horizon=horizon)
    orders = sorted({max(window * k // 16, 1) for k in (4, 8, 12, 14)}) if window > 1 else []
    choices: dict[str, list[Forecaster]] = {
        "last snapshot": [LastSnapshot(window, horizon)],
        "least squares": [LeastSquares(order, window, horizon) for order in orders],
        "cell Wiener": [
            CellWiener(Windows(trace, "train", window, horizon), order)
            for order in (window, window // 2)
        ],
        "mode-wise Wiener": [ModeWiseWiener(order, window, horizon) for order in orders[-2:]],
    }
    for sample, all_blocks in SAMPLES.items():
        validation = cut("validation", all_blocks=all_blocks, count=max(count // 4, 1))
        test = cut("test", all_blocks=all_blocks, count=count)
        for name, candidates in choices.items():
            if not candidates or (name == "mode-wise Wiener" and not all_blocks):
                continue
            for snr in snrs:
                best = min(candidates, key=functools.partial(score, windows=validation, snr=snr))
                row = {"predictor": name, "cell": trace.name, "sample": sample, "snr": snr}
                yield row | {"order": getattr(best, "order", None)} | metrics(best, test, snr)


def transfer(
    matrix: Sequence[Sequence[float | None]], untrained: Sequence[float | None]
) -> dict[str, float | None]:
    """In dB, positive where learning helps. ``matrix[i][j]`` is cell ``j`` after learning ``i``.

    Backward: a cell's error just after it was learned, less that at the end. Forward: its error
    before any learning, less that just before its own turn.
    """

    def mean_drop(pairs: list[tuple[float | None, float | None]]) -> float | None:
        drops = [
            before - after for before, after in pairs if before is not None and after is not None
        ]
        return sum(drops) / len(drops) if drops else None

    count = len(matrix)
    return {
        "backward_transfer_db": mean_drop(
            [(matrix[j][j], matrix[-1][j]) for j in range(count - 1)]
        ),
        "forward_transfer_db": mean_drop(
            [(untrained[j], matrix[j - 1][j]) for j in range(1, count)]
        ),
    }
