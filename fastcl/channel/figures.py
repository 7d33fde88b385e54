"""The report's plots, as PNG bytes. Pyplot's global state is never touched."""

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from torch import Tensor

from fastcl.channel.evaluation import SAMPLES, SNRS, Row

BASELINE_STYLES = {
    "last snapshot": ("0.7", ":"),
    "least squares": ("0.1", "--"),
    "cell Wiener": ("0.55", "-."),
    "mode-wise Wiener": ("0.35", (0, (5, 1.5, 1, 1.5, 1, 1.5))),
}
# The strong shades first, and no grey, which is the baselines'.
COLOURS = [
    matplotlib.colormaps["tab20"](i + pale) for pale in (0, 1) for i in range(0, 20, 2) if i != 14
]
# Cells are named by users, whose dollar signs are not mathematics.
plain_text = matplotlib.rc_context({"text.parse_math": False, "font.size": 9})


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


@plain_text
def against_snr(rows: Sequence[Row], predictors: Sequence[str], metric: str, label: str) -> bytes:
    """A panel for each cell and kind of sample, with these predictors and the baselines."""
    cells = list(dict.fromkeys(row["cell"] for row in rows))[:8]
    figure = Figure((max(3.2 * len(cells), 7), 6.2), layout="constrained")
    panels = figure.subplots(len(SAMPLES), len(cells), sharex=True, sharey=True, squeeze=False)
    styles = {
        name: (COLOURS[i % len(COLOURS)], "-") for i, name in enumerate(predictors)
    } | BASELINE_STYLES
    for sample, line_of_panels in zip(SAMPLES, panels, strict=True):
        line_of_panels[0].set_ylabel(label)
        for cell, panel in zip(cells, line_of_panels, strict=True):
            panel.set(title=f"{cell}, given {sample}", xticks=SNRS)
            panel.grid(alpha=0.25)
            for name, (colour, dashes) in styles.items():
                points = [
                    r
                    for r in rows
                    if (r["predictor"], r["cell"], r["sample"]) == (name, cell, sample)
                ]
                if points:
                    panel.errorbar(
                        [r["snr"] for r in points],
                        [r[metric].mean for r in points],
                        [r[metric].margin or 0 for r in points],
                        color=colour,
                        linestyle=dashes,
                        marker="o" if name in predictors else None,
                        markersize=3,
                        label=name,
                    )
    figure.supxlabel("SNR (dB)", fontsize=9)
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=5,
        frameon=False,
    )
    return png(figure)


@plain_text
def overview(name: str, h: Tensor, correlation: Sequence[float]) -> bytes:
    """``h`` is one antenna pair's ``[time, block]``."""
    figure = Figure((11, 3.4), layout="constrained")
    size, phase, lags = figure.subplots(1, 3)
    views = [
        (size, (20 * h.abs().log10()).clamp_min(-30), "Gain over the block's mean (dB)", "viridis"),
        (phase, h.angle(), "Phase (rad)", "twilight"),
    ]
    for panel, values, title, colours in views:
        figure.colorbar(
            panel.imshow(
                values.T.numpy(), colours, aspect="auto", origin="lower", interpolation="none"
            )
        )
        panel.set(title=title, xlabel="snapshot", ylabel="block")
    lags.plot(correlation, marker="o", markersize=3)
    lags.set(title="Correlation over time", xlabel="lag (snapshots)", ylim=(0, 1.02))
    figure.suptitle(name)
    return png(figure)
