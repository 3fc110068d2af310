"""A study's table as Markdown, CSV and LaTeX. In each, a variant's name stays plain text."""

import collections
import csv
import io
import re
from typing import Any

from transformer_jax.studies.summary import TITLES

Report = dict[str, Any]
Table = list[list[str]]  # The header first.

_FACTS = {"signature": "BLEU signature", "versions": "Versions", "commit": "Commit", "hardware": "Hardware"}
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "},
    **{"±": r"$\pm$", "Δ": r"$\Delta$", "−": "$-$", "–": "--"},
}


def _number(metric: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.{3 if metric == 'bits_per_byte' else 2}f}".replace("-", "−")


def _mean(row: Report, metric: str) -> str:
    if not (entry := row["metrics"].get(metric)):
        return "–"
    return _number(metric, entry["mean"]) + ("" if entry["std"] is None else f" ± {_number(metric, entry['std'])}")


def _difference(row: Report, metric: str) -> list[str]:
    """The difference with its interval, and the p-value."""
    entry = row["metrics"].get(metric, {})
    if "difference" not in entry:
        return ["–", "–"]
    estimate = _number(metric, entry["difference"], "+")
    if (p_value := entry.get("p_holm", entry["p_value"])) is None:
        return [estimate, "–"]
    interval = f"[{_number(metric, entry['low'], '+')}, {_number(metric, entry['high'], '+')}]"
    return [
        f"{estimate} {interval}",
        ("<0.001" if p_value < 0.001 else f"{p_value:.3f}") + "*" * entry.get("significant", 0),
    ]


def _seeds(row: Report) -> str:
    others = collections.Counter(run["status"] for run in row["runs"] if run["status"] != "done")
    return ", ".join([str(row["seeds"]), *(f"{count} {status}" for status, count in others.items())])


def main_table(report: Report) -> Table:
    primary = report["primary"]
    table = [["Variant", "Seeds", "Parameters", "Tokens/s", *(TITLES[name] for name in report["metrics"])]]
    table[0] += [f"Δ {TITLES[primary]} [95%]", "p (Holm)"]
    for row in report["variants"]:
        sizes = ["–" if row[name] is None else f"{row[name]:,.0f}" for name in ("parameters", "tokens_per_second")]
        table.append(
            [
                row["name"],
                _seeds(row),
                *sizes,
                *(_mean(row, name) for name in report["metrics"]),
                *_difference(row, primary),
            ]
        )
    return table


def secondary_table(report: Report) -> Table:
    others = [name for name in report["metrics"] if name != report["primary"]]
    header = ["Variant", *(title for name in others for title in (f"Δ {TITLES[name]} [95%]", "p (uncorrected)"))]
    return [header] + [
        [row["name"], *(cell for name in others for cell in _difference(row, name))] for row in report["variants"][1:]
    ]


def facts(report: Report) -> list[str]:
    return [f"{title}: {report[name]}" for name, title in _FACTS.items() if report[name]]


def markdown(report: Report) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*|<>&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))

    def grid(table: Table) -> str:
        header, *rows = ([plain(cell) for cell in row] for row in table)
        return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] + ["---:"] * (len(header) - 1), *rows])

    notes = "\n".join(f"- {plain(note)}" for note in report["notes"] + facts(report))
    return (
        "\n\n".join([f"# {plain(report['title'])}", grid(main_table(report)), grid(secondary_table(report)), notes])
        + "\n"
    )


def latex(report: Report) -> str:
    def plain(text: str) -> str:
        # pdfLaTeX stops at a character that its fonts lack, so those are spelt out.
        return "".join(
            _LATEX.get(c, c if " " <= c <= "~" or ("À" <= c <= "ü" and c not in "ÐÞð") else f"(U+{ord(c):04X})")
            for c in text
        )

    header, *rows = (" & ".join(map(plain, row)) + r" \\" for row in main_table(report))
    lines = [
        r"% Include it with \input. It needs booktabs, and with graphicx it is scaled to the line.",
        r"\begin{table}\centering\scriptsize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{plain(report['title'])}. {plain(' '.join(report['notes']))}}}",
        r"\providecommand{\resizebox}[3]{\makebox[#1]{#3}}\resizebox{\linewidth}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(main_table(report)[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
        *(f"% {fact}" for fact in facts(report)),
    ]
    return "\n".join(lines) + "\n"


def spreadsheet(report: Report) -> str:
    """Every number at full precision, one to a cell."""
    parts = ("mean", "std", "difference", "low", "high", "p_value", "p_holm", "detectable")
    columns = [
        (metric, part) for metric in report["metrics"] for part in parts[: None if metric == report["primary"] else -2]
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["variant", "seeds", "failed", "parameters", "tokens_per_second", *("_".join(c) for c in columns)])
    for row in report["variants"]:
        name = "'" * row["name"].lstrip().startswith(tuple("=+-@")) + row["name"]  # Or a spreadsheet would run it.
        counts = row["seeds"], sum("reason" in run for run in row["runs"]), row["parameters"], row["tokens_per_second"]
        writer.writerow([name, *counts, *(row["metrics"].get(metric, {}).get(part) for metric, part in columns)])
    return text.getvalue()
