"""Means and confidence intervals over seeds: the numbers of a report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastcl.channel.evaluation import Row

METRICS = ("nmse_db", "p95_db", "sgcs", "spectral_efficiency")

Results = dict[str, Any]
Groups = Mapping[str, Sequence[Results]]  # By label, one result for each seed.


class Estimate(NamedTuple):
    """A mean, and half the width of its 95% interval if there are several seeds."""

    mean: float
    margin: float | None

    def text(self, digits: int = 1) -> str:
        margin = "" if self.margin is None else f" ± {self.margin:.{digits}f}"
        return f"{self.mean:.{digits}f}{margin}".replace("-", "−")


def estimate(values: Sequence[float | None]) -> Estimate | None:
    from scipy import stats

    if None in values:
        return None
    found = np.array(values, float)
    margin = stats.t.ppf(0.975, len(found) - 1) * stats.sem(found) if len(found) > 1 else None
    return Estimate(float(found.mean()), None if margin is None else float(margin))


def curve_rows(groups: Groups, baselines: Sequence[Row]) -> list[Row]:
    """One row for each predictor, cell, kind of sample and SNR."""
    seeds = defaultdict(list)
    learned = (
        row | {"predictor": label}
        for label, runs in groups.items()
        for run in runs
        for row in run["curves"]
    )
    for row in (*learned, *baselines):
        seeds[row["predictor"], row["cell"], row["sample"], row["snr"]].append(row)
    return [
        dict(zip(("predictor", "cell", "sample", "snr"), key, strict=True))
        | {name: estimate([row[name] for row in rows]) for name in METRICS}
        for key, rows in seeds.items()
    ]


def method_row(runs: Sequence[Results]) -> Row:
    """After the last cell, at the run's own SNR."""

    def mean(values: Sequence[float | None]) -> float:
        return float(np.mean([value for value in values if value is not None]))

    first, count = runs[0], len(runs[0]["cells"])
    return {
        "test_db": estimate([mean(run["nmse_db"][-1]) for run in runs]),
        "validation_db": estimate([mean(run["validation_db"]) for run in runs]),
        **{
            name: estimate([run[name] for run in runs])
            for name in ("backward_transfer_db", "forward_transfer_db")
        },
        "seconds": estimate([sum(run["seconds"]) for run in runs]),
        "matrix": [
            [estimate([run["nmse_db"][i][j] for run in runs]) for j in range(count)]
            for i in range(count)
        ],
        "sample": "all blocks" if first["options"]["head"] == "guided" else "one block",
        "parameters": first["parameters"],
        "method_bytes": first["buffer_bytes"] or first["planned_bytes"]["method"],
        "planned_bytes": sum(first["planned_bytes"].values()),
    }
