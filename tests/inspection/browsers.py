"""Chromium and Firefox behind the few steps that the tests need of both. Neither can look up a host."""

import contextlib
import shutil
import subprocess

import pytest

from tests.helpers import free_port

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def installed(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")


@contextlib.contextmanager
def chromium():
    program = installed("chromium", "chromium-browser", "google-chrome")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


class ChromiumTab:
    def __init__(self, page):
        self.page, self.go, self.back, self.run = page, page.goto, page.go_back, page.evaluate

    def go_narrow(self, path, width):
        self.page.set_viewport_size({"width": width, "height": 800})
        self.go(path.as_uri())


class FirefoxTab:
    def __init__(self, client):
        self.client, self.go, self.back = client, client.navigate, client.go_back

    def run(self, expression):
        return self.client.execute_script(f"return {expression}")

    def go_narrow(self, path, width):
        """In a frame, since Firefox has no window so narrow."""
        path.with_name("frame.html").write_text(f'<iframe src="{path.name}" width="{width}" height="800"></iframe>')
        self.go(path.with_name("frame.html").as_uri())
        self.client.switch_to_frame(0)


@contextlib.contextmanager
def firefox(profile):
    """By Marionette, since Playwright drives only its own build of Firefox."""
    program, port = installed("firefox-esr", "firefox"), free_port()
    marionette = pytest.importorskip("marionette_driver.marionette")
    preferences = {
        "marionette.port": port,
        "network.dns.disabled": "true",
        "network.proxy.type": 0,
        "network.captive-portal-service.enabled": "false",
        "network.connectivity-service.enabled": "false",
        "datareporting.policy.dataSubmissionEnabled": "false",
        "browser.sessionhistory.max_total_viewers": 0,  # Back loads the page again, as it does when memory is short.
    }
    (profile / "user.js").write_text("".join(f'user_pref("{name}", {x});\n' for name, x in preferences.items()))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            client = marionette.Marionette("127.0.0.1", port)
            client.start_session()
            yield FirefoxTab(client)
            client.delete_session()
        finally:
            process.terminate()
