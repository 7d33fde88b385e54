"""The report of a run or a study: one self-contained page, its figures, and a CSV file."""

import base64
import csv
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2

from fastcl.channel import figures, storage
from fastcl.channel.evaluation import SAMPLES, SNRS, Row
from fastcl.channel.summary import METRICS, Groups, curve_rows, method_row

TITLES = {
    "nmse_db": "NMSE (dB)",
    "p95_db": "95th percentile of NMSE (dB)",
    "sgcs": "SGCS",
    "spectral_efficiency": "Spectral efficiency (bit/s/Hz)",
}


def write_report(directory: Path, groups: Groups, baselines: Sequence[Row]) -> None:
    rows, first = curve_rows(groups, baselines), next(iter(groups.values()))
    models = list(dict.fromkeys(runs[0]["options"]["model"] for runs in groups.values()))
    plots: dict[str, list[str]] = {metric: [] for metric in METRICS}
    for index, model in enumerate(models):
        labels = [label for label, runs in groups.items() if runs[0]["options"]["model"] == model]
        for metric in METRICS:
            image = figures.against_snr(rows, labels, metric, TITLES[metric])
            with storage.atomic(
                directory / f"{metric}{f'-{index + 1}' if index else ''}.png"
            ) as file:
                file.write(image)
            plots[metric].append(base64.b64encode(image).decode())
    loader = jinja2.PackageLoader("fastcl.channel", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    page = template.render(
        run=first[0],
        seeds=len(first),
        methods={label: method_row(runs) for label, runs in groups.items()},
        values={(r["predictor"], r["cell"], r["sample"], r["snr"]): r for r in rows},
        predictors=list(dict.fromkeys(row["predictor"] for row in rows)),
        measured=[cell["name"] for cell in first[0]["cells"] if cell["measured"]],
        plots=plots,
        titles=TITLES,
        samples=SAMPLES,
        snrs=SNRS,
    )
    storage.write_text(directory / "report.html", page)
    storage.write_text(directory / "results.csv", _csv(rows))


def _csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        [
            "predictor",
            "cell",
            "sample",
            "snr",
            *(m + end for m in METRICS for end in ("", "_margin")),
        ]
    )
    for row in rows:
        # A spreadsheet would run a name that starts like a formula.
        names = [
            "'" + n if n.lstrip()[:1] in "=+-@" else n for n in (row["predictor"], row["cell"])
        ]
        writer.writerow([*names, row["sample"], row["snr"], *(x for m in METRICS for x in row[m])])
    return text.getvalue()
