"""The benchmark's report as one page."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from bench.harness import OURS
from fastcl.channel.figures import png

TEMPLATE = """<!doctype html><meta charset="utf-8"><title>fastcl benchmarks</title>
<style>body { font: 14px system-ui; max-width: 75rem; margin: 2rem auto } img { max-width: 100% }
td, th { padding: .1rem .6rem; text-align: right }
:is(td, th):first-child { text-align: left }</style>
<h1>fastcl benchmarks</h1>
<p>{{ r.device }}, {{ r.backend }} kernels, {{ r.threads }} threads, torch {{ r.torch }}</p>
{% for image in images %}<img alt="" src="data:image/png;base64,{{ image }}">{% endfor %}
{% for title, rows in tables.items() if rows %}<h2>{{ title }}</h2><table>
<tr>{% for name in rows[0] %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for x in row.values() %}
<td>{{ "%.5g" % x if x is float else x }}</td>{% endfor %}</tr>{% endfor %}
</table>{% endfor %}"""


def page(report: dict[str, Any], studies: Iterable[str]) -> str:
    timings = [
        {"case": result["case"], "contender": name, **found}
        for result in report["results"]
        for name, found in result["contenders"].items()
    ]
    tables = {name: report.get(name) for name in studies} | {"Timings": timings}
    images = [base64.b64encode(png(figure)).decode() for figure in _figures(report)]
    return jinja2.Template(TEMPLATE, autoescape=True).render(r=report, images=images, tables=tables)


def _figures(report: dict[str, Any]) -> Iterator[Figure]:
    if report["results"]:
        yield _speed_ups(report["results"])
    if rows := report.get("EWC over 400 tasks"):
        figure = Figure((7, 3.5), layout="constrained")
        panel, tasks = figure.subplots(), [row["tasks"] for row in rows]
        for name, label in (
            ("a bank of Fishers, MB", "a Fisher for each task"),
            ("process MB", "fastcl, the whole process"),
        ):
            panel.plot(tasks, [row[name] / 1e3 for row in rows], marker="o", label=label)
        panel.axhline(24, color="black", linestyle="--", label="24 GB")
        panel.set(title="EWC at 15 M parameters", xlabel="tasks", ylabel="GB")
        panel.legend()
        yield figure
    if rows := report.get("Online error across hand-overs"):
        figure = Figure((7, 3.5), layout="constrained")
        panel = figure.subplots()
        for name in list(rows[0])[2:]:
            panel.plot([row["snapshot"] for row in rows], [row[name] for row in rows], label=name)
        panel.set(title="Error across hand-overs", xlabel="snapshot", ylabel="NMSE (dB)")
        panel.legend()
        yield figure


def _speed_ups(results: list[dict[str, Any]]) -> Figure:
    subjects: dict[tuple[str, str], Any] = defaultdict(lambda: defaultdict(list))
    for result in results:
        size, unit = result["size"]
        peers = subjects[result["case"].split()[0].rstrip(","), unit]
        for name, found in result["contenders"].items():
            if name != OURS:
                peers[name].append((size, found["time_over_fastcl"]))
    figure = Figure((12, 3.2 * -(-len(subjects) // 3)), layout="constrained")
    for index, ((subject, unit), peers) in enumerate(subjects.items(), 1):
        panel = figure.add_subplot(-(-len(subjects) // 3), 3, index)
        for name, points in peers.items():
            panel.loglog(*zip(*points, strict=True), "o", markersize=4, label=name)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=subject, xlabel=unit, ylabel="peer's time / fastcl's")
        panel.xaxis.set_minor_formatter("")
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 1)))
        panel.legend(fontsize=7)
    return figure
