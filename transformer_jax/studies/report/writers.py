"""A report as Markdown, LaTeX, CSV and HTML. In each, a variant's name stays plain text."""

import base64
import csv
import io
import re
import warnings
from collections.abc import Mapping
from typing import Any

import jinja2
import matplotlib
from etils import epath
from matplotlib.figure import Figure
from tabulate import tabulate

from transformer_jax.files import strict_json, write_whole
from transformer_jax.studies.report import formatting, tables
from transformer_jax.studies.report.plots import figures
from transformer_jax.studies.report.summary import Report, Row

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "},
    **{"±": r"$\pm$", "Δ": r"$\Delta$", "−": "$-$", "–": "--", "×": r"$\times$"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$"},
}


def _plain_markdown(text: str) -> str:
    return re.sub(r"[\\`*|<>&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def markdown_table(table: tables.Table, words: bool = False) -> str:
    header, *rows = ([_plain_markdown(cell) for cell in row] for row in table)
    alignment = ["left"] + ["left" if words else "right"] * (len(header) - 1)
    return tabulate(rows, header, "pipe", colalign=alignment, disable_numparse=True)


def markdown(report: Report, captions: Mapping[str, str] | None = None) -> str:
    """With `captions`, it shows the figures that lie beside it."""
    blocks = [f"# {_plain_markdown(report['title'])}"]
    for section in tables.sections(report):
        blocks += [f"## {_plain_markdown(section.heading)}"] * bool(section.heading)
        blocks += [_plain_markdown(section.text)] * bool(section.text)
        blocks += [markdown_table(section.table, section.words)] if section.table else []
        if section.code:
            fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", "".join(section.code))))
            blocks.append("\n".join([fence, *section.code, fence]))
        # A name may begin a point, where a mark such as # or 1. would begin a heading or a list.
        points = [re.sub(r"^(\d*)([#+=.)-])", r"\1\\\2", _plain_markdown(point)) for point in section.points or []]
        blocks += ["\n".join(f"- {point}" for point in points)] * bool(points)
        blocks += [f"![{_plain_markdown(captions[x])}]({x}.svg)" for x in section.figures if captions and x in captions]
    return "\n\n".join(blocks) + "\n"


def _plain_latex(text: str) -> str:
    # pdfLaTeX stops at a character that its fonts lack, so those are spelt out.
    return "".join(
        _LATEX.get(c, c if " " <= c <= "~" or ("À" <= c <= "ü" and c not in "ÐÞð") else f"(U+{ord(c):04X})")
        for c in text
    )


def _best(report: Report, metric: str) -> float | None:
    rows = [row for row in report["variants"] if metric in row["metrics"]]
    if metric in report["per_token"] and len({row["tokenizer"] for row in rows}) > 1:
        return None
    best = max if report["higher_is_better"][metric] else min
    return best((row["metrics"][metric]["mean"] for row in rows), default=None)


def _latex_row(report: Report, row: Row, metrics: list[str], with_seeds: bool) -> list[str]:
    def mean(metric: str) -> str:
        value, sign, spread = tables.mean(report, row, metric).partition(" ± ")
        is_best = metric in row["metrics"] and row["metrics"][metric]["mean"] == _best(report, metric)
        return (rf"\textbf{{{_plain_latex(value)}}}" if is_best else _plain_latex(value)) + _plain_latex(sign + spread)

    primary, name, (parameters, flops, time) = report["primary"], _plain_latex(row["name"]), tables.costs(row)
    compared = [formatting.difference(report, row, primary), tables.p_value(row, primary)]
    compared += [formatting.multiplier(row).replace(" (extrapolated)", "†")] if report["sizes"] else []
    return [
        name if len(row["name"]) <= 32 else rf"\parbox[t]{{15em}}{{\raggedright {name}\strut}}",
        *map(_plain_latex, [*[tables.seeds(row)] * with_seeds, parameters]),
        r"${}\times10^{{{}}}$".format(*flops.split("e")),
        _plain_latex(time),
        *map(mean, metrics),
        *(_plain_latex(cell).replace("(U+2020)", r"$^\dagger$") for cell in compared),
    ]


def latex(report: Report) -> str:
    primary, rows, title = report["primary"], report["variants"], report["title"]
    metrics = [name for name in report["metrics"] if name != primary] + [primary]
    with_seeds = any(row["seeds"] != len(report["seeds"]) for row in rows)
    header = [
        "Variant",
        *["Seeds"] * with_seeds,
        "Parameters",
        "FLOPs",
        "Time",
        *(tables.heading(report, x) for x in metrics),
    ]
    header += [f"Δ {report['titles'][primary]} [95%]", "p (Holm)", *["Multiplier"] * bool(report["sizes"])]
    caption = (
        f"{title.rstrip('.')}. Mean ± s.d. of {formatting.counted(len(report['seeds']), 'seed')} on the "
        f"{report['split']} "
        f"set, {'each variant tuned' if report['tune'] else 'untuned'}. Intervals are uncorrected, and * marks "
        "Holm's p below 0.05."
    )
    extrapolated = any(row.get("compute_multiplier", {}).get("extrapolated") for row in rows)
    body = [_latex_row(report, row, metrics, with_seeds) for row in rows]
    alignment = ["left"] + ["right"] * (len(header) - 1)
    table = tabulate(body, list(map(_plain_latex, header)), "latex_raw", colalign=alignment, disable_numparse=True)
    for rule in (r"\toprule", r"\midrule", r"\bottomrule"):  # tabulate's own booktabs would escape our commands.
        table = table.replace(r"\hline", rule, 1)
    lines = [
        r"% Include it with \input. It needs booktabs, and with graphicx it is scaled to the line.",
        r"\begin{table}\centering\scriptsize\setlength{\tabcolsep}{3pt}",
        r"\caption{" + _plain_latex(caption) + r" $^\dagger$Extrapolated." * extrapolated + "}",
        rf"\label{{tab:{re.sub('[^a-z0-9]+', '-', title.lower()).strip('-') or 'ablation'}}}",
        r"\providecommand{\resizebox}[3]{\makebox[#1]{#3}}\resizebox{\linewidth}{!}{%",
        table + "}",
        r"\end{table}",
        *(f"% {_plain_latex(text)}" for text in [report["methods"], *report["warnings"], *tables.facts(report)]),
    ]
    return "\n".join(lines) + "\n"


def records(report: Report) -> list[dict[str, Any]]:
    """A flat row for each variant, with every number at full precision."""
    parts = ("mean", "std", "difference", "low", "high", "p_value", "p_holm", "detectable")
    columns = [
        (metric, part) for metric in report["metrics"] for part in parts[: None if metric == report["primary"] else -2]
    ]
    return [
        {"variant": row["name"], "seeds": row["seeds"], "failed": sum("reason" in run for run in row["runs"])}
        | {name: row[name] for name in ("parameters", "tokens_per_second")}
        | {f"{metric}_{part}": row["metrics"].get(metric, {}).get(part) for metric, part in columns}
        | {name: row[name] for name in ("flops", "seconds", "verdict", "seeds_needed")}
        | {field: row["tuned"].get(field, {}).get("chosen") for field in report["tune"]}
        | {f"compute_multiplier_{part}": value for part, value in row.get("compute_multiplier", {}).items()}
        for row in report["variants"]
    ]


def spreadsheet(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@"))
        return f"'{value}" if is_formula else value  # Or a spreadsheet would run it.

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [list(rows[0]), *(map(cell, row.values()) for row in rows)] if rows else []
    )
    return text.getvalue()


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("transformer_jax.studies"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def _svg(figure: Figure) -> bytes:
    stream = io.BytesIO()
    # Text stays text, which the browser's fonts draw. The salt and the missing date make the file repeatable.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()


def write_files(report: Report, workdir: epath.Path) -> None:
    images, captions = {}, {}
    for name, (figure, caption) in figures(report).items():
        write_whole(workdir / f"{name}.svg", drawing := _svg(figure))
        images[name], captions[name] = base64.b64encode(drawing).decode(), caption
    page = {"title": report["title"], "sections": tables.sections(report), "images": images, "captions": captions}
    texts = {
        "report.json": strict_json(report) + "\n",
        "report.md": markdown(report, captions),
        "report.csv": spreadsheet(records(report)),
        "report.tex": latex(report),
        "report.html": TEMPLATES.get_template("report.html").render(page),
        "runs.csv": spreadsheet(report["runs"]),
    }
    for name, content in texts.items():
        write_whole(workdir / name, content)
