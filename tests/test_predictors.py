"""The baselines, the guided head and the metrics."""

import json
import math

import numpy as np
import pytest
import torch
from channels import AXES, cell, noisy

import fastcl
from fastcl import channel
from fastcl.channel import (
    CellWiener,
    LastSnapshot,
    LeastSquares,
    ModeWiseWiener,
    Predictor,
    Windows,
)
from fastcl.channel.evaluation import transfer


def simulated(preset, **options):
    pytest.importorskip("sionna")
    return channel.simulate(preset, **{"users": 24, "snapshots": 44, "quiet": True} | options)


@pytest.fixture(scope="module")
def guided(tmp_path_factory):
    """Trained on two cells of different shapes."""
    directory = tmp_path_factory.mktemp("guided")
    cells = [simulated("dense", blocks=2, array=(1, 2)), simulated("compact", blocks=6)]
    channel.run(
        cells, out=directory, horizon=4, steps=80, device="cpu", test_windows=8, report=False
    )
    return Predictor.load(directory)


def test_least_squares_is_the_forward_backward_fit():
    history = torch.randn(1, 9, 2, 3, 1, dtype=torch.complex64)
    series = history[0].flatten(1).T.numpy().astype(complex)
    spans = np.lib.stride_tricks.sliding_window_view(series, 4, 1).reshape(-1, 4)
    spans = np.concatenate([spans, spans[:, ::-1].conj()])
    taps = np.linalg.lstsq(spans[:, :3], spans[:, 3])[0]
    first = series[:, -3:] @ taps
    second = np.column_stack([series[:, -2:], first]) @ taps
    found = LeastSquares(3, window=9, horizon=2).predict(history)
    assert np.allclose(found[0].flatten(1), [first, second], atol=1e-5)


def test_each_filter_beats_least_squares_where_its_assumption_holds():
    def gain(trace, predictor):
        test = Windows(trace, "test", all_blocks=True, limit=32)
        squares = channel.score(LeastSquares(8), test, 10)
        assert squares < channel.score(LastSnapshot(), test, 10) - 3
        return squares - channel.score(predictor, test, 10)

    alike = channel.load(cell(32, blocks=1), AXES)  # All its users have nearly one Doppler shift.
    assert gain(alike, CellWiener(Windows(alike, "train"))) > 1
    assert gain(simulated("compact"), ModeWiseWiener(12)) > 1


def test_metrics_of_a_case_worked_by_hand():
    h = torch.tensor([[2.0, 0], [0, 1]]) * torch.exp(1j * torch.arange(30.0)).view(1, 30, 1, 1, 1)
    windows = Windows(channel.load(h, AXES), "all", window=2)
    turn = torch.tensor([[0.6, -0.8], [0.8, 0.6]], dtype=torch.complex64)

    def predict(history):
        last = torch.view_as_complex(history[:, -1:].contiguous())
        return torch.view_as_real(turn @ last * np.exp(1j))

    found = channel.metrics(predict, windows, 100)
    gain = (4 * 0.36 + 0.64) / 1.25
    expected = [10 * math.log10(0.8), 10 * math.log10(0.8), 0.36, math.log2(1 + 1e10 * gain)]
    assert list(found.values()) == pytest.approx(expected, abs=1e-3)


def test_transfer_is_positive_where_learning_helps():
    found = transfer([[-10, -3, -1], [-6, -12, -4], [-5, -9, -11]], [0, 0, 1])
    assert found == {"backward_transfer_db": -4, "forward_transfer_db": 4}


@pytest.mark.parametrize(
    ("preset", "shape"),
    [
        ("macro", {"blocks": 1}),
        ("indoor", {"blocks": 20, "array": (1, 1)}),
        ("millimetre", {"array": (2, 3)}),
    ],
)
def test_one_guided_predictor_beats_least_squares_in_unseen_cells(guided, preset, shape):
    windows = Windows(simulated(preset, snapshots=20, seed=5, **shape), "all", 16, 4, True)
    for snr in (0, 15, 30):
        best = min(channel.score(LeastSquares(order, 16, 4), windows, snr) for order in (4, 8, 12))
        assert channel.score(guided, windows, snr) < best


def test_gain_phase_and_order_do_not_matter(guided):
    history = noisy(cell(blocks=3, tx=4, gain=1), 15)
    expected = guided.predict(history)
    for factor in (1e-25j, 1e20 * (0.6 - 0.8j)):
        assert fastcl.nmse(guided.predict(history * factor), expected * factor) < 1e-7
    assert fastcl.nmse(guided.predict(history.flip(2, 3)), expected.flip(2, 3)) < 1e-7


def test_degenerate_histories_give_finite_predictions(guided):
    clean = cell(blocks=3, tx=2, rx=2)
    spike = torch.zeros_like(clean)
    spike[:, -1, 0, 0, 0] = 1
    for predictor in (guided, LeastSquares(), ModeWiseWiener(12)):
        assert not predictor.predict(0 * clean).any()
        assert predictor.predict(clean[:0]).shape[0] == 0
        for history in (clean, spike, torch.ones_like(clean), clean[..., :1].expand_as(clean)):
            assert predictor.predict(history).isfinite().all()
        with pytest.raises(ValueError, match="item 0 has a NaN"):
            predictor.predict(clean * torch.nan)
    assert fastcl.nmse(guided.predict(clean[:, :-4]), clean[:, -4:]) < 1e-3


@pytest.mark.shared
def test_on_quadriga_cells_the_default_head_beats_every_baseline(shared, tmp_path):
    files = sorted((shared / "quadriga").glob("*.mat"))
    results = channel.run(files, out=tmp_path, steps=60, test_windows=48, quiet=True)
    ours = {(r["cell"], r["sample"], r["snr"]): r["nmse_db"] for r in results["curves"]}
    gains = {}
    for row in results["baselines"]:
        gain = row["nmse_db"] - ours[row["cell"], row["sample"], row["snr"]]
        gains.setdefault((row["predictor"], row["sample"]), []).append(gain)
    assert min(map(min, gains.values())) > 0
    assert np.mean(gains["least squares", "all blocks"]) > 3
    assert np.mean(gains["least squares", "one block"]) > 1.5
    assert results == json.loads((tmp_path / "results.json").read_text())
