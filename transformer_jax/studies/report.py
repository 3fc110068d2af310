"""Writes `report.{json,md,csv,tex,html}` and the figures."""

import base64
import io
import warnings
from typing import Any

import jinja2
import matplotlib
from etils import epath
from matplotlib.figure import Figure

from transformer_jax.files import strict_json, write_whole
from transformer_jax.studies import tables
from transformer_jax.studies.design import Study
from transformer_jax.studies.folder import read_result, run_folder
from transformer_jax.studies.plots import figures
from transformer_jax.studies.summary import summarise


def _svg(figure: Figure) -> bytes:
    stream = io.BytesIO()
    # Text stays text, which the browser's fonts draw. The salt and the missing date make the file repeatable.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()


def write_files(report: tables.Report, workdir: epath.Path) -> None:
    images = []
    for name, (figure, caption) in figures(report).items():
        write_whole(workdir / f"{name}.svg", drawing := _svg(figure))
        images.append((base64.b64encode(drawing).decode(), caption))
    environment = jinja2.Environment(loader=jinja2.PackageLoader("transformer_jax.studies"), autoescape=True)
    grids = [tables.main_table(report), tables.secondary_table(report)]
    texts = {
        "json": strict_json(report) + "\n",
        "md": tables.markdown(report),
        "csv": tables.spreadsheet(report),
        "tex": tables.latex(report),
        "html": environment.get_template("report.html").render(
            report=report, grids=grids, images=images, facts=tables.facts(report)
        ),
    }
    for suffix, text in texts.items():
        write_whole(workdir / f"report.{suffix}", text)


def write_report(study: Study, workdir: epath.Path) -> dict[str, Any]:
    def statuses() -> list[str]:
        return [read_result(run_folder(workdir, *run))["status"] for run in study.runs()]

    while True:
        before, report = statuses(), summarise(study, workdir)
        write_files(report, workdir)
        if statuses() == before:  # Otherwise another shard ended meanwhile, and its newer report may be overwritten.
            return report
