"""A study's figures. Names are wrapped and legends lie below, so that no name takes room from the plot."""

import itertools
import math
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from transformer_jax.studies.report import formatting
from transformer_jax.studies.report.summary import Report, Row

Style = dict[str, Any]
Draw = Callable[[Axes, Row, Style], None]

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ too.
_COLOURS = ["#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_MARKERS = "osD^vP*"
_VERDICTS = {
    "better": ("#0072b2", "D"),
    "worse": ("#d55e00", "s"),
    "equivalent": ("#009e73", "P"),
    "undecided": ("#666666", "o"),
}
_WIDTH, _COLUMNS, _GREY, _MOST_PANELS = 7.5, 4, "#888888", 48


def _label(row: Row, width: int) -> str:
    # Matplotlib reads $...$ as mathematics, and hides a label that begins with _.
    return "\n".join(f" {line}" for line in textwrap.wrap(row["name"], width, max_lines=8)).replace("$", r"\$")


def _lines_of(row: Row, width: int) -> int:
    return _label(row, width).count("\n") + 1


def _differences(report: Report) -> Figure:
    rows, metric, width = report["variants"][1:], report["primary"], 30
    height = 0.12 + 0.15 * max(_lines_of(row, width) for row in rows)
    figure = Figure(figsize=(_WIDTH, min(1.3 + height * len(rows), 200)), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.axvline(0, color=_GREY, linewidth=1)
    if margin := report["margin"]:
        axes.axvspan(-margin, margin, color=_GREY, alpha=0.15, linewidth=0, label="margin")
    for place, row in enumerate(rows):
        if "difference" in (entry := row["metrics"].get(metric, {})):
            colour, marker = _VERDICTS[row["verdict"]]
            error = None if entry["high"] is None else entry["high"] - entry["difference"]
            axes.errorbar(
                entry["difference"],
                place,
                xerr=error,
                capsize=3,
                color=colour,
                marker=marker,
                markersize=5,
                label=row["verdict"],
            )
    axes.set_yticks(range(len(rows)), [_label(row, width) for row in rows], fontsize=9)
    direction = "higher" if report["higher_is_better"][metric] else "lower"
    title = report["titles"][metric].replace("$", r"\$")
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"{title} less the baseline's ({direction} is better)")
    if keys := dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True)):
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=9)
    return figure


def _variants(rows: list[Row], draw: Draw, xlabel: str, ylabel: str) -> Figure:
    """A few variants share one plot. Of many, each has a small one beside the baseline."""
    if len(rows) <= len(_COLOURS):
        columns = 3 if max(len(row["name"]) for row in rows) <= 28 else 1
        legend = 0.19 * sum(_lines_of(row, 90) for row in rows) / columns
        figure = Figure(figsize=(_WIDTH, 3.5 + legend), layout="constrained")
        axes = figure.subplots()
        for row, colour, marker in zip(rows, _COLOURS, _MARKERS, strict=False):
            draw(axes, row, {"color": colour, "marker": marker, "markersize": 5, "label": _label(row, 90)})
        axes.set(xlabel=xlabel, ylabel=ylabel)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    else:
        shown = rows[1 : _MOST_PANELS + 1]
        lines, height = math.ceil(len(shown) / _COLUMNS), 1.35 + 0.13 * max(_lines_of(row, 26) for row in shown)
        figure = Figure(figsize=(_WIDTH, 0.4 + height * lines), layout="constrained")
        grid = figure.subplots(lines, _COLUMNS, sharex=True, sharey=True, squeeze=False)
        for place, (axes, own) in enumerate(itertools.zip_longest(grid.flat, shown)):
            if own is None:
                axes.remove()
                continue
            draw(axes, rows[0], {"color": _GREY, "marker": "o", "markersize": 3})
            draw(axes, own, {"color": _COLOURS[1], "marker": "s", "markersize": 3})
            axes.set_title(_label(own, 26), fontsize=8)
            axes.tick_params(labelsize=7, labelbottom=place >= len(shown) - _COLUMNS)
        figure.supxlabel(f"{xlabel}. The baseline is grey.", fontsize=10)
        figure.supylabel(ylabel, fontsize=10)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _over_seeds(field: str) -> Draw:
    """A line for the mean, in a band from the lowest seed to the highest."""

    def draw(axes: Axes, row: Row, style: Style) -> None:
        by_place: dict[float, list[float]] = {}
        for run in row["runs"]:
            for x, y in run.get(field, []):
                by_place.setdefault(x, []).append(y)
        if places := sorted(by_place):
            low, mean, high = ([summary(by_place[x]) for x in places] for summary in (np.min, np.mean, np.max))
            axes.plot(places, mean, linewidth=1.4, **style)
            axes.fill_between(places, low, high, color=style["color"], alpha=0.15, linewidth=0)

    return draw


def _tuning(rows: list[Row], field: str) -> Figure:
    values = list(
        dict.fromkeys(trial["value"] for row in rows for trial in row["tuned"].get(field, {}).get("trials", []))
    )
    is_numeric = all(type(value) in (int, float) for value in values)

    def place(value: Any) -> float:
        return value if is_numeric else values.index(value)

    def draw(axes: Axes, row: Row, style: Style) -> None:
        tuned = row["tuned"].get(field, {"trials": []})
        finite = [trial for trial in tuned["trials"] if not trial["diverged"]]
        axes.plot(
            [place(x["value"]) for x in finite], [x["dev_loss"] for x in finite], linewidth=1.4 * is_numeric, **style
        )
        for trial in tuned["trials"]:
            if trial["diverged"]:
                top = axes.get_xaxis_transform()
                axes.plot(place(trial["value"]), 1, "x", color=style["color"], transform=top, clip_on=False)
            elif trial["value"] == tuned["chosen"]:
                ring = {"color": style["color"], "fillstyle": "none", "markersize": 2.4 * style["markersize"]}
                axes.plot(place(trial["value"]), trial["dev_loss"], "o", **ring)

    figure, most = _variants(rows, draw, field, "Dev loss (nats a token)"), 8 if len(rows) <= len(_COLOURS) else 4
    for axes in figure.axes:
        if is_numeric and values and min(values) > 0:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        ticks = sorted(values)[:: math.ceil(len(values) / most) or 1] if is_numeric else values
        axes.set_xticks(
            [place(x) for x in ticks], [f"{x:.3g}" if is_numeric else str(x).replace("$", r"\$") for x in ticks]
        )
    return figure


def _scaling(report: Report) -> Figure:
    ticks = [one["variants"][0]["flops"] for one in report["sizes"]]
    ticks = ticks if len(report["variants"]) <= len(_COLOURS) else [ticks[0], ticks[-1]]

    def draw(axes: Axes, row: Row, style: Style) -> None:
        ladder = [
            own for one in report["sizes"] for own in one["variants"] if own["name"] == row["name"] and "loss" in own
        ]
        axes.plot([own["flops"] for own in ladder], [own["loss"] for own in ladder], linewidth=1.4, **style)
        axes.set_xscale("log")
        axes.set_xticks(ticks, map(formatting.flops, ticks))
        axes.xaxis.set_minor_locator(NullLocator())

    return _variants(report["variants"], draw, "Training FLOPs", f"Loss on the {report['split']} set (nats a token)")


def figures(report: Report) -> dict[str, tuple[Figure, str]]:
    """By file name, each with its caption."""
    rows, translates = report["variants"], report["baseline"]["model"]["encoder_layers"] > 0
    curves = _variants(rows, _over_seeds("dev_loss"), "Step", "Dev loss (nats a token)")
    curves.axes[0].xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    labels = ("Source tokens", "BLEU") if translates else ("Position in the window", "Loss (nats a token)")
    lengths = _variants(rows, _over_seeds("by_length"), *labels)
    for axes in lengths.axes:
        axes.axvline(report["training_length"], color=_GREY, linestyle="--", linewidth=1)
    joined = " The last point is made of test sentences joined end to end." * report["joined"]
    tokens = " Losses with different tokenizers cannot be compared." * (len({row["tokenizer"] for row in rows}) > 1)
    drawn = {
        "differences": (_differences(report), "Each variant against the baseline, with its uncorrected 95% interval."),
        "curves": (curves, f"Learning curves. A band runs from the lowest seed to the highest.{tokens}"),
        "lengths": (lengths, f"Quality by length. The dashed line is the longest that training allows.{joined}"),
    }
    for field in report["tune"]:
        caption = f"Dev loss against {field}. A ring marks the chosen value, and a cross a trial that diverged."
        drawn[f"tuning-{field}"] = _tuning(rows, field), caption
    return drawn | ({"scaling": (_scaling(report), "Loss against compute, at each size.")} if report["sizes"] else {})
