import contextlib
import shutil

import pytest

from tests.helpers import random_bundle
from transformer_jax.api import Model
from transformer_jax.config.fields import choices
from transformer_jax.config.tree import FIELDS
from transformer_jax.decoding.runtime import Runtime

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = [pytest.mark.browser, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@contextlib.contextmanager
def opened(browser, html, folder, width=1280):
    (folder / "page.html").write_text(html, encoding="utf-8")
    page, problems = browser.new_page(viewport={"width": width, "height": 900}), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    page.goto((folder / "page.html").as_uri())
    yield page
    assert not problems and page.locator("figure").count() == page.locator("figure svg").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()


def percentages(page, selector):
    return [float(text.rstrip("%")) / 100 for text in page.locator(selector).all_text_contents()]


def test_the_controls_show_the_traces_own_numbers(browser, tmp_path):
    trace = Model(Runtime(random_bundle())).trace("the cat sat on the mat", "die Katze saß")
    with opened(browser, trace.page(["cat", "dog"], "one cat"), tmp_path) as page:
        page.select_option("#layer", "1")
        page.focus("#head")
        page.keyboard.press("ArrowDown")
        page.select_option("#query", "2")
        assert percentages(page, ".weight") == pytest.approx(
            trace["decoder.cross_attention.weights"][1, 1, 2], abs=2e-3
        )
        page.select_option("#kind", label="Masked decoder")
        page.locator("#overview image").nth(3).click()
        page.locator("#lines text").nth(1).click()
        assert percentages(page, ".weight") == pytest.approx(
            trace["decoder.self_attention.weights"][0, 3, 1, :2], abs=2e-3
        )

        assert percentages(page, "#next .probability")[0] == pytest.approx(trace["probabilities"][-1].max(), abs=1e-3)
        page.focus("#temperature")
        page.keyboard.press("ArrowLeft")
        page.keyboard.press("ArrowLeft")
        sharpened = trace["probabilities"][-1] ** 2
        assert percentages(page, "#next .probability")[0] == pytest.approx(sharpened.max() / sharpened.sum(), abs=1e-3)

        for button, start in [("SVG", b"<svg"), ("PNG", b"\x89PNG")]:
            with page.expect_download() as download:
                page.locator("#heat button", has_text=button).click()
            assert download.value.path().read_bytes().startswith(start)


@pytest.mark.parametrize("positions", choices(FIELDS["model.positions"]))
def test_any_text_stays_text_in_a_narrow_window_under_every_scheme(browser, tmp_path, positions):
    text = "</script><b>😀 مرحبا 你好"
    model = Model(
        Runtime(random_bundle(encoder_layers=0, positions=positions, num_kv_heads=2, feed_forward=positions != "none"))
    )
    with opened(browser, model.trace(text).page([text]), tmp_path, width=380) as page:
        assert page.text_content("h1") == text and page.locator("b").count() == 0
        assert "part of 😀" in page.text_content("#tokens") and "NaN" not in page.inner_html("main")
