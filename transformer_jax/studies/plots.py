"""A study's figures: the differences, the learning curves, and quality by length."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from transformer_jax.studies.summary import TITLES
from transformer_jax.studies.tables import Report

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ too.
_COLOURS = ["#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_MARKERS = "osD^vP*X"


def _label(row: Report) -> str:
    return " " + row["name"].replace("$", r"\$")  # Matplotlib reads $...$ as mathematics, and hides a leading _.


def _axes(height: float = 3.4) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7.5, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _styled(report: Report) -> list[tuple[Report, dict[str, Any]]]:
    styles = zip(report["variants"], itertools.cycle(_COLOURS), itertools.cycle(_MARKERS), strict=False)
    return [(row, {"color": colour, "marker": marker, "markersize": 5}) for row, colour, marker in styles]


def _differences(report: Report) -> Figure:
    rows, metric = _styled(report)[1:], report["primary"]
    figure, axes = _axes(1.0 + 0.4 * len(rows))
    axes.axvline(0, color="#888888", linewidth=1)
    for place, (row, style) in enumerate(rows):
        entry = row["metrics"].get(metric, {})
        if "difference" in entry:
            margin = None if entry["high"] is None else entry["high"] - entry["difference"]
            axes.errorbar(entry["difference"], place, xerr=margin, capsize=4, **style)
    axes.set_yticks(range(len(rows)), [_label(row) for row, _ in rows])
    axes.set(
        ylim=(len(rows) - 0.4, -0.6), xlabel=f"{TITLES[metric]}: difference from the baseline, with its 95% interval"
    )
    return figure


def _lines(report: Report, field: str) -> tuple[Figure, Axes]:
    """A line for each variant's mean, in a band from its lowest seed to its highest."""
    figure, axes = _axes()
    for row, style in _styled(report):
        by_place: dict[float, list[float]] = {}
        for run in row["runs"]:
            for x, y in run.get(field, []):
                by_place.setdefault(x, []).append(y)
        if places := sorted(by_place):
            low, mean, high = ([summary(by_place[x]) for x in places] for summary in (np.min, np.mean, np.max))
            axes.plot(places, mean, label=_label(row), linewidth=1.4, **style)
            axes.fill_between(places, low, high, color=style["color"], alpha=0.15, linewidth=0)
    if axes.lines:
        figure.legend(loc="outside right upper", frameon=False, fontsize=9 if len(axes.lines) < 14 else 6)
    return figure, axes


def figures(report: Report) -> dict[str, tuple[Figure, str]]:
    """By file name, each with its caption."""
    curves, axes = _lines(report, "dev_loss")
    axes.set(xlabel="Step", ylabel="Dev loss (nats a token)")
    lengths, axes = _lines(report, "by_length")
    axes.axvline(report["training_length"], color="#888888", linestyle="--", linewidth=1)
    translates = "bleu" in report["metrics"]
    axes.set(
        xlabel="Source tokens" if translates else "Position in the window", ylabel="BLEU" if translates else "Loss"
    )
    joined = " The last point is made of test sentences joined end to end." * report["joined"]
    return {
        "differences": (_differences(report), "Each variant against the baseline."),
        "curves": (curves, "Learning curves. A band runs from the lowest seed to the highest."),
        "lengths": (lengths, f"Quality by length. The dashed line is the longest that training allows.{joined}"),
    }
