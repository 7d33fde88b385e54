import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from channels import AXES, QUICK, cell

from fastcl import channel, cli
from fastcl.channel import Predictor, Windows, load
from fastcl.channel.windows import split

DIRECT = QUICK | {"head": "direct", "device": "cpu"}


def weights(directory):
    return Predictor.load(directory).network.state_dict()


def test_fine_tuning_forgets_and_joint_training_does_not(tmp_path):
    cells = [cell(users=32, doppler=0.1), cell(users=32, doppler=-0.2, seed=1)]
    options = DIRECT | {"steps": 200, "batch": 64, "lr": 0.02}
    naive, joint = (
        channel.run(cells, out=tmp_path / method, method=method, **options)["nmse_db"]
        for method in ("naive", "joint")
    )
    assert naive[0][0] < -10
    assert naive[1][0] > naive[0][0] + 5
    assert max(joint[1]) < -10


def test_a_saved_predictor_works_in_the_file_s_units(tmp_path):
    h = cell(users=32, blocks=3)
    results = channel.run(h, out=tmp_path, **DIRECT | {"steps": 200, "lr": 0.02, "horizon": 2})
    predictor = Predictor.load(tmp_path)
    history, future = h[24:, :10], h[24:, 10:12]
    predicted = predictor.predict(history)
    assert (predicted.shape, predicted.dtype) == (future.shape, torch.complex64)
    error = (predicted - future).abs().square().sum() / future.abs().square().sum()
    assert 10 * error.log10() < -8
    assert results == json.loads((tmp_path / "results.json").read_text())
    for gain in (1e-20, 1e25):
        torch.testing.assert_close(1e6 * predictor.predict(history * gain) / gain, 1e6 * predicted)
    torch.testing.assert_close(
        1e6 * predictor.predict(history[:, 4:, 1:2]), 1e6 * predicted[:, :, 1:2]
    )
    assert not predictor.predict(0 * history).any()
    with pytest.raises(ValueError, match="at least 6 snapshots"):
        predictor.predict(history[:, :5])
    with pytest.raises(TypeError, match="complex"):
        predictor.predict(history.abs())


def test_the_score_is_mean_per_sample_nmse():
    h = cell(users=8, times=10)
    error = (h[6:, 3:-1] - h[6:, 4:]).abs().square().sum((3, 4))
    expected = 10 * (error / h[6:, 4:].abs().square().sum((3, 4))).mean().log10()
    found = channel.score(lambda x: x[:, -1:], Windows(load(h, AXES), "test", window=4), snr=200)
    assert found == pytest.approx(expected.item(), abs=1e-4)


def test_test_users_do_not_reach_the_weights(tmp_path):
    h = cell()
    channel.run([h], out=tmp_path / "a", **DIRECT)
    h[6:] = cell(seed=9)[6:]
    channel.run([h], out=tmp_path / "b", **DIRECT)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)


def test_the_future_changes_no_input():
    h = cell(users=1, times=7)
    histories = []
    for gain in (1, 100):
        h[:, 6] *= gain
        histories.append(Windows(load(h, AXES), "all", window=6).draw(8)[0])
    assert torch.equal(*histories)


def test_a_stride_takes_every_other_snapshot():
    h = torch.polar(torch.ones(3, 11), torch.arange(33.0).view(3, 11) / 20)
    windows = Windows(load(h, "user,time"), "all", window=2, stride=2)
    cuts = torch.view_as_complex(torch.cat(windows.cut(0, len(windows), None), 1))
    times = (20 * cuts.angle()).round().long().flatten(1)
    assert (times.diff() == 2).all()
    assert torch.equal(times[:, 0] // 11, times[:, -1] // 11)


def test_users_are_split_or_else_time_is():
    users = [region.users for region in split(load(cell(users=64), AXES), 16, 1).values()]
    assert users == [slice(0, 40), slice(40, 48), slice(48, 64)]
    times = [region.times for region in split(load(cell(3, 168), AXES), 16, 1).values()]
    assert times == [slice(0, 73), slice(89, 110), slice(126, 168)]
    with pytest.raises(ValueError, match="8 users, or 83 snapshots"):
        split(load(cell(3, 82), AXES), 16, 1)


def test_a_run_leaves_the_global_generator_alone(tmp_path):
    before = torch.get_rng_state()
    channel.run(cell(), out=tmp_path, **DIRECT)
    Predictor.load(tmp_path)
    assert torch.equal(before, torch.get_rng_state())


def test_the_command_prints_each_cell_and_keeps_an_earlier_run(tmp_path, capsys):
    np.save(tmp_path / "[red]a.npy", cell())
    arguments = ["run", str(tmp_path / "[red]a.npy"), "--out", str(tmp_path / "run")]
    arguments += ["--axes", AXES, "--steps", "2", "--head", "direct"]
    cli.main(arguments)
    printed = capsys.readouterr().out
    assert "After [red]a" in printed
    assert "last snapshot" in printed
    with pytest.raises(SystemExit, match="earlier run"):
        cli.main(arguments)
    cli.main([*arguments, "--overwrite"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.mat"], "No such file.*missing.mat"),
        (["a.csv"], "ending must be one of"),
        (["--steps", "0"], "steps must be at least 1, got 0"),
        (["--lr", "nan"], "lr must be"),
        (["--method", "sii"], "method must be one of .*'sii'"),
        (["--model", "cnn"], "model must be one of .*'cnn'"),
        (["--device", "cuda:99"], "device is cuda:99"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=f"^fastcl: [^\n]*{message}[^\n]*$"):
        cli.main(["run", "--out", str(tmp_path / "run"), *arguments])
    assert not (tmp_path / "run").exists()


def test_with_no_files_three_cells_are_simulated(tmp_path):
    pytest.importorskip("sionna")
    command = [sys.executable, "-m", "fastcl", "run", "--steps", "2", "--head", "direct"]
    subprocess.run(command, cwd=tmp_path, check=True)
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert [entry["name"] for entry in results["cells"]] == ["compact", "dense", "standard"]
    assert np.isfinite(results["nmse_db"]).all()


def test_cells_of_different_shapes_get_a_default_that_takes_them(tmp_path):
    cells = [cell(), cell(blocks=3, tx=1)]
    assert channel.run(cells, out=tmp_path / "a", **QUICK)["options"]["method"] == "si"
    with pytest.raises(ValueError, match="same blocks and antennas"):
        channel.run(cells, out=tmp_path / "b", method="lars", **QUICK)
