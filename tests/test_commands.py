"""``simulate``, ``inspect``, ``predict`` and ``export``."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.special
import torch
from channels import AXES, QUICK, cell, noisy

import fastcl
from fastcl import channel, cli
from fastcl.channel import Predictor, deployment
from fastcl.channel.backbones import BACKBONES
from fastcl.channel.simulation import CELLS


def command(*arguments):
    cli.main(list(map(str, arguments)))


@pytest.mark.parametrize(("carrier", "speed"), [(5e9, 12), (2e9, 15)])
def test_simulated_channels_have_the_doppler_correlation_of_tr_38_901(carrier, speed):
    """With uniform headings, each ray gives J0 at its elevation, which is near the horizon."""
    pytest.importorskip("sionna")
    options = {"carrier": carrier, "speed": speed, "array": (1, 1), "blocks": 8}
    h = channel.simulate("compact", users=200, snapshots=12, quiet=True, **options).h.flatten(2)
    h = h / h.abs().square().mean((1, 2), keepdim=True).sqrt()
    found = [(h[:, lag:] * h[:, : 12 - lag].conj()).mean().real for lag in range(8)]
    expected = scipy.special.j0(2 * np.pi * speed * carrier / 3e8 * 1e-3 * np.arange(8))
    assert np.abs(found - expected).max() < 0.1


@pytest.mark.parametrize("preset", CELLS)
def test_each_preset_is_seeded_and_leaves_torch_s_generator_alone(preset):
    pytest.importorskip("sionna")
    before = torch.get_rng_state()
    first, again, other = (
        channel.simulate(preset, users=2, snapshots=4, seed=s, quiet=True).h for s in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", ["cell.npz", "cell.mat"])
def test_a_simulated_file_names_its_own_axes(tmp_path, name):
    pytest.importorskip("sionna")
    arguments = ["simulate", "--out", tmp_path / name, "--scenario", "uma-los", "--array", "1x3"]
    command(*arguments, "--users", 5, "--snapshots", 7, "--blocks", 1)
    assert channel.load(tmp_path / name).h.shape == (5, 7, 1, 6, 2)
    with pytest.raises(SystemExit, match="--overwrite"):
        command(*arguments)


def test_inspect_finds_what_is_wrong_with_a_file(tmp_path, capsys):
    h = noisy(cell(blocks=5, tx=3, rx=2), 30)
    h[..., 1] = h[..., 0]
    h[:, :, 3] *= 1e3
    h[2, 5], h[:, -3:] = torch.nan, 0
    np.savez(tmp_path / "a.npz", H=h, carrier=[5e9])
    command("inspect", tmp_path / "a.npz", "--axes", AXES, "--plot", tmp_path / "a.png")
    printed = capsys.readouterr().out
    for text in (
        "H [8, 40, 5, 3, 2], carrier",
        "3 padded",
        "1 non-finite",
        "rx 0 = 1",
        "[3]",
        "least squares",
    ):
        assert text in printed
    assert "Notice" not in printed
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_trace_that_cannot_be_predicted_is_explained(tmp_path, capsys):
    h = cell(users=24, blocks=8, tx=4)
    jumps = torch.exp(2j * torch.pi * torch.rand(24, 40, 1, 1, 1))
    for values, axes, cause in [
        (h * jumps, AXES, "phase jumps at random"),
        (h, "time,user,block,tx,rx", "the one named user does"),
        (torch.randn_like(h), AXES, "unrelated"),
    ]:
        assert cause in channel.inspect(values, axes=axes, quiet=True)["notices"][0]
    channel.run(h * jumps, out=tmp_path, **QUICK | {"quiet": False, "steps": 1})
    assert "can't be predicted" in capsys.readouterr().out.partition("After")[0]


@pytest.mark.shared
def test_inspect_on_real_files(shared):
    capture = channel.inspect(shared / "measured" / "example_43455c0.mat", axes="time,block")
    assert (capture["excluded"]["padded"], len(capture["outlying_blocks"])) == (18, 5)
    assert "phase jumps at random" in capture["notices"][0]
    standard = channel.inspect(shared / "quadriga" / "umi_standard.mat")
    assert (standard["duplicated_antennas"], standard["notices"]) == (["rx 0 = 1"], [])


@pytest.mark.parametrize("name", ["out.npy", "out.mat"])
def test_predictions_line_up_with_the_file(tmp_path, name):
    h = cell(users=8, times=20)
    channel.run(h, out=tmp_path, **QUICK | {"horizon": 2})
    h[1, 10] = 0
    np.save(tmp_path / "a.npy", h)
    command("predict", tmp_path, tmp_path / "a.npy", "--axes", AXES, "--out", tmp_path / name)
    written = channel.load(tmp_path / name, AXES if name == "out.npy" else None)
    assert written.valid[1].nonzero()[:, 0].tolist() == [7, 8, 9, 10, 11, 18, 19, 20, 21]
    predictor = Predictor.load(tmp_path)
    assert fastcl.nmse(written.h[:, 9], predictor.predict(h[:, :8])[:, 1]) < 1e-6
    assert fastcl.nmse(written.h[:, 20:], predictor.predict(h)) < 1e-6
    found = channel.predict(tmp_path, h[2:], axes=AXES)
    error = fastcl.nmse(found["predictions"][:, 7:20].flatten(0, 1), h[2:, 7:].flatten(0, 1))
    assert found["nmse_db"] == pytest.approx(10 * error.log10().item(), abs=1e-3)
    assert channel.predict(tmp_path, h[:, :6], axes=AXES)["nmse_db"] is None


@pytest.mark.parametrize("model", BACKBONES)
def test_onnx_runs_at_any_batch_size_in_the_file_s_units(tmp_path, model):
    onnxruntime = pytest.importorskip("onnxruntime")
    h = cell(users=13, gain=1e-9)
    channel.run(
        h, out=tmp_path, **QUICK | {"head": "direct", "model": model, "depth": 2, "horizon": 2}
    )
    command("export", tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "predictor.onnx")
    (future,) = session.run(
        ["future"], {"history": torch.view_as_real(h[:, :6]).contiguous().numpy()}
    )
    expected = Predictor.load(tmp_path).predict(h[:, :6])
    assert fastcl.nmse(torch.view_as_complex(torch.tensor(future)), expected) < 1e-10


@pytest.mark.parametrize("model", BACKBONES)
def test_the_guided_head_exports_a_program_that_needs_no_fastcl(tmp_path, capsys, model):
    channel.run(cell(), out=tmp_path, **QUICK | {"model": model})
    command("export", tmp_path, "--blocks", 3, "--antennas", "2x2")
    assert "torch.export" in capsys.readouterr().out
    code = "import sys, torch; sys.modules['fastcl'] = None; "
    code += (
        "print(torch.export.load('predictor.pt2').module()(torch.randn(5, 6, 3, 2, 2, 2)).shape)"
    )
    if model == "lstm":
        assert "[5, 1, 3, 2, 2, 2]" in subprocess.check_output(
            [sys.executable, "-c", code], cwd=tmp_path, text=True
        )


def test_an_export_that_disagrees_is_not_written(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    channel.run(cell(), out=tmp_path, **QUICK | {"head": "direct"})
    monkeypatch.setattr(
        deployment._WithScaling, "forward", lambda self, history: 1.01 * self.predictor(history)
    )
    with pytest.raises(ValueError, match="nothing was written"):
        channel.export(tmp_path)
    assert not (tmp_path / "predictor.onnx").exists()
