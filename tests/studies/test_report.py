import csv
import json
import shlex
import shutil
import subprocess

import pytest

from tests.helpers import FIXTURES
from transformer_jax.studies.report.plots import figures

NAME = r"=1+1 | <b>50% d_k & $x^2$ \ [a](b) 猫</b>"


@pytest.fixture
def study(cli, tmp_path):
    """The stored study, with its variant renamed."""
    folder = shutil.copytree(FIXTURES / "study", tmp_path / "study")
    plan = folder / "study.toml"
    plan.write_text(plan.read_text().replace('"no positions"', f"'{NAME}'"), encoding="utf-8")
    assert "training" not in cli("ablate", f"--study={plan}", f"--workdir={folder}").err
    return folder


def test_every_format_has_the_figures_and_keeps_a_name_as_text(study):
    report = json.loads((study / "report.json").read_text("utf-8"))
    bleu = report["variants"][1]["metrics"]["bleu"]
    assert (
        report["variants"][1]["name"] == NAME
        and bleu["low"] < bleu["difference"] < bleu["high"]
        and bleu["detectable"] > 0
    )
    assert "tok:13a" in report["signature"] and "jax" in report["versions"] and report["hardware"]
    _, row = csv.DictReader((study / "report.csv").read_text("utf-8").splitlines())
    assert row["variant"] == "'" + NAME and float(row["bleu_p_holm"]) == bleu["p_holm"]
    page, markdown = ((study / f"report.{suffix}").read_text("utf-8") for suffix in ("html", "md"))
    assert "<b>" not in page + markdown and "http" not in page and page.count("<img") == 3
    assert all(f"{bleu['mean']:.2f}" in text for text in (page, markdown, (study / "report.tex").read_text()))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
@pytest.mark.slow
def test_the_latex_compiles(study):
    (study / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{report}\end{document}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=study, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout.decode(errors="replace")


@pytest.mark.browser
def test_a_phone_shows_the_primary_metric_without_scrolling(study):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.goto((study / "report.html").as_uri())
        for text in ("BLEU ↑", "15.65 ± 1.42", "−36.27"):
            box = page.locator("table").first.get_by_text(text).bounding_box()
            assert box["x"] + box["width"] <= 390
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_the_report_states_what_ran_and_its_command_repeats_it(pretend, cli, tmp_path):
    flags = ["--grid", "--vary=train.beta1=0.5,0.6", "--vary=train.beta2=0.5", "--vary=train.label_smoothing=0.25"]
    flags += ["--vary=train.epsilon=0.001", "--tune=train.learning_rate", "--sizes=1,2", "--margin=0.5", "--seeds=2"]
    report, _ = pretend(*flags, drawn=True)
    text, latex = ((tmp_path / f"s/report.{suffix}").read_text("utf-8") for suffix in ("md", "tex"))
    for words in (
        "model.d_ff=16",
        "train.beta1=0.6",
        "20 steps of 128 tokens with adam",
        "blocks of the text",
        "not corrected",
    ):
        assert words in text
    assert " sentences" not in text and "untuned" not in text and "for 2 comparisons" in report["methods"]
    assert latex.count(r"\textbf") == 2 and r"$\downarrow$" in latex and r"\label{tab:ablation-study}" in latex
    (command,) = report["commands"]
    again = json.loads(cli(*shlex.split(command)[1:-1], f"--workdir={tmp_path}/s", "--dry_run", "--json").out)
    assert (again["runs"], again["runs_left"]) == (len(report["runs"]), 0)
    for figure, _ in figures(report).values():
        figure.draw_without_rendering()
        assert figure.axes[0].get_position().width > 0.55
