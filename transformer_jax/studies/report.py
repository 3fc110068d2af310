"""Writes `report.{json,md,csv,tex,html}`, `runs.csv` and the figures."""

import base64
import io
import warnings

import jinja2
import matplotlib
from etils import epath
from matplotlib.figure import Figure

from transformer_jax.files import strict_json, write_whole
from transformer_jax.studies import formats, tables
from transformer_jax.studies.plots import figures
from transformer_jax.studies.summary import Report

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
        "report.md": formats.markdown(report, captions),
        "report.csv": formats.spreadsheet(formats.records(report)),
        "report.tex": formats.latex(report),
        "report.html": TEMPLATES.get_template("report.html").render(page),
        "runs.csv": formats.spreadsheet(report["runs"]),
    }
    for name, text in texts.items():
        write_whole(workdir / name, text)
