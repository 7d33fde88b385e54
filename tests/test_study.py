import csv
import json
import re

import numpy as np
import pytest
from channels import AXES, QUICK, cell

from fastcl import channel, cli
from fastcl.channel import experiment
from fastcl.channel.summary import estimate

SMALL = {name: value for name, value in QUICK.items() if name != "report"}


def test_an_interval_is_student_s():
    assert estimate([1, 2, 3]) == pytest.approx((2, 4.302653 / 3**0.5))
    assert estimate([1]) == (1, None)


def test_a_study_sweeps_resumes_and_reports(tmp_path, monkeypatch):
    cells, started = [cell(), cell(seed=1)], []
    monkeypatch.setattr(
        experiment, "run", lambda *a, **k: started.append(k) or channel.run(*a, **k)
    )
    options = SMALL | {"out": tmp_path, "model": "gru", "method": ["naive", "si"], "seed": [0, 1]}
    results = channel.study(cells, sequence="return", strength=[1, 2], **options)
    assert list(results["methods"])[:3] == [
        "direct gru, naive",
        "direct gru, si, strength 1",
        "direct gru, si, strength 2",
    ]
    assert list(results["methods"])[3].startswith("guided gru")
    assert len(started) == 8
    row = results["methods"]["direct gru, naive"]
    seeds = [np.mean(run["nmse_db"][-1]) for run in results["runs"]["direct gru, naive"]]
    assert row["test_db"].mean == pytest.approx(np.mean(seeds))
    assert len(row["matrix"]) == 3
    assert "±" in (tmp_path / "report.html").read_text()

    next((tmp_path / "runs").glob("*naive*/results.json")).unlink()
    again = channel.study(cells, sequence="return", strength=[2, 3], **options)
    assert len(started) == 8 + 1 + 2
    assert again["methods"]["direct gru, naive"] == row
    with pytest.raises(FileExistsError, match="other cells"):
        channel.study(cells[:1], **options)


def test_a_study_checks_every_run_before_it_starts(tmp_path):
    for arguments, message in [
        ("--method si,nope", "'nope'"),
        ("--window 4,8", "one value"),
        ("--mix 0,2", "mix"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli.main(["study", "--out", str(tmp_path / "study"), *arguments.split()])
    assert not (tmp_path / "study").exists()


def test_the_report_is_self_contained_and_names_stay_text(tmp_path):
    name = "=1+1 <script> $\\oops$"
    np.save(tmp_path / f"{name}.npy", cell())
    out = tmp_path / "run"
    channel.run(tmp_path / f"{name}.npy", out=out, **SMALL | {"axes": AXES})
    page = (out / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt; $\\oops$.npy" in page
    assert {source[:15] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {
        "data:image/png;"
    }
    assert len(list(out.glob("*.png"))) == 4
    with open(out / "results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["cell"] for row in rows} == {f"'{name}"}
    assert len({row["predictor"] for row in rows}) == 5
    curves = json.loads((out / "results.json").read_text())["curves"]
    assert float(rows[0]["nmse_db"]) == curves[0]["nmse_db"]
