"""A report as sections of plain text and tables, which Markdown and the page then show alike."""

import collections
from typing import NamedTuple

from transformer_jax.studies.report import formatting, text
from transformer_jax.studies.report.formatting import MISSING
from transformer_jax.studies.report.summary import Report, Row
from transformer_jax.studies.spec import label

Table = list[list[str]]  # The header first.

_FACTS = {"signature": "BLEU signature", "versions": "Versions", "commit": "Commit", "hardware": "Hardware"}


class Section(NamedTuple):
    """Its parts come in this order. `figures` are named as their files are, and a table of `words` may wrap."""

    heading: str = ""
    text: str = ""
    table: Table | None = None
    points: list[str] | None = None
    code: list[str] | None = None
    figures: tuple[str, ...] = ()
    words: bool = False


def heading(report: Report, metric: str) -> str:
    return f"{report['titles'][metric]} {'↑' if report['higher_is_better'][metric] else '↓'}"


def mean(report: Report, row: Row, metric: str) -> str:
    if not (entry := row["metrics"].get(metric)):
        return MISSING
    spread = "" if entry["std"] is None else f" ± {formatting.score(report, metric, entry['std'])}"
    return formatting.score(report, metric, entry["mean"]) + spread


def p_value(row: Row, metric: str) -> str:
    entry = row["metrics"].get(metric, {})
    return formatting.p_value(entry.get("p_holm", entry.get("p_value"))) + "*" * entry.get("significant", 0)


def seeds(row: Row) -> str:
    others = collections.Counter(run["status"] for run in row["runs"] if run["status"] != "done")
    return ", ".join([str(row["seeds"]), *(f"{count} {status}" for status, count in others.items())])


def costs(row: Row) -> list[str]:
    active = f" ({row['active_parameters']:,} active)" * (row["active_parameters"] < row["parameters"])
    return [f"{row['parameters']:,}{active}", formatting.flops(row["flops"]), formatting.time(row["seconds"])]


def main_table(report: Report) -> Table:
    """The primary metric comes first, where a narrow screen shows it."""
    primary = report["primary"]
    table = [
        ["Variant", heading(report, primary), "Δ [95%]", "p (Holm)", "Verdict", "Seeds", "Parameters", "FLOPs", "Time"]
    ]
    for number, row in enumerate(report["variants"]):
        compared = (
            formatting.difference(report, row, primary),
            p_value(row, primary),
            row["verdict"] if number else MISSING,
        )
        table.append([row["name"], mean(report, row, primary), *compared, seeds(row), *costs(row)])
    return table


def _secondary_table(report: Report) -> Table:
    others = [name for name in report["metrics"] if name != report["primary"]]
    table = [
        ["Variant", *(x for name in others for x in (heading(report, name), "Δ [95%]", "p (uncorrected)")), "Tokens/s"]
    ]
    for row in report["variants"]:
        cells = [
            x
            for name in others
            for x in (mean(report, row, name), formatting.difference(report, row, name), p_value(row, name))
        ]
        table.append(
            [row["name"], *cells, MISSING if row["tokens_per_second"] is None else f"{row['tokens_per_second']:,.0f}"]
        )
    return table


def _sized_rows(report: Report) -> list[tuple[list[str], Row]]:
    """The rows of every size, variant by variant, each with the cells that name it."""
    if not report["sizes"]:
        return [([row["name"]], row) for row in report["variants"]]
    places = range(len(report["variants"]))
    return [([(row := one["variants"][i])["name"], f"{one['size']:g}"], row) for i in places for one in report["sizes"]]


def _naming(report: Report) -> list[str]:
    return ["Variant"] + ["Size"] * bool(report["sizes"])


def _tuning_table(report: Report, field: str) -> Table:
    table = [[*_naming(report), "Chosen", "Sensitivity", "Trials, each with its dev loss"]]
    for names, row in _sized_rows(report):
        if tuned := row["tuned"].get(field):
            trials = [
                f"{formatting.value(trial['value'])}: "
                + ("diverged" if trial["diverged"] else f"{trial['dev_loss']:.3f}")
                for trial in tuned["trials"]
            ]
            chosen = formatting.value(tuned["chosen"]) + " (at the edge)" * tuned["at_edge"]
            table.append(
                [
                    *names,
                    chosen,
                    MISSING if tuned["sensitivity"] is None else f"{tuned['sensitivity']:.3f}",
                    "; ".join(trials),
                ]
            )
    return table


def _sizes_table(report: Report) -> Table:
    primary = report["primary"]
    table = [
        [
            *_naming(report),
            heading(report, primary),
            "Δ [95%]",
            "Compute multiplier [95%]",
            "Parameters",
            "FLOPs",
            "Time",
            "Epochs",
        ]
    ]
    for names, row in _sized_rows(report):
        scores = mean(report, row, primary), formatting.difference(report, row, primary), formatting.multiplier(row)
        table.append(
            [*names, *scores, *costs(row), f"{row['epochs']:.2g}" if row["epochs"] < 10 else f"{row['epochs']:,.0f}"]
        )
    return table


def _changes_table(report: Report) -> Table:
    columns = {"changes": "Changes"} | ({"scaled": "Scaled to"} if report["sizes"] else {})
    columns |= {"matched": f"Adjusted to match {report['match']}"} if report["match"] else {}
    rows = [[*names, *(label(row[key]) or MISSING for key in columns)] for names, row in _sized_rows(report)]
    return [[*_naming(report), *columns.values()], *rows]


def facts(report: Report) -> list[str]:
    plugins = [f"Plugin code of the {name}: SHA-256 {digest[:12]}" for name, digest in report["plugins"].items()]
    return [f"{title}: {report[name]}" for name, title in _FACTS.items() if report[name]] + plugins


def sections(report: Report) -> list[Section]:
    conclusions = [row["conclusion"] for row in report["variants"][1:]]
    parts = [
        Section(table=main_table(report), points=[note for note in report["notes"] if note not in report["warnings"]]),
        *[Section("Warnings", points=report["warnings"])] * bool(report["warnings"]),
        Section("Verdicts", points=conclusions, figures=("differences",)),
    ]
    if report["sizes"]:
        meaning = (
            "A compute multiplier is the FLOPs that the baseline would need to reach a variant's loss, over the "
            "variant's own. It is extrapolated where no size of the baseline had such a loss."
        )
        parts.append(Section("Sizes", meaning, _sizes_table(report), figures=("scaling",)))
    for field, values in report["tune"].items():
        over = "all values" if values else "the best value and its neighbours"
        meaning = f"Sensitivity is the mean dev loss of {over}, less the best."
        parts.append(
            Section(
                f"Tuning of {field}", meaning, _tuning_table(report, field), figures=(f"tuning-{field}",), words=True
            )
        )
    return [
        *parts,
        Section("Other metrics", table=_secondary_table(report), figures=("curves", "lengths")),
        Section("Methods", report["methods"]),
        Section("Settings", text.baseline_settings(report), _changes_table(report), words=True),
        Section("To repeat it", points=facts(report), code=report["commands"]),
    ]
