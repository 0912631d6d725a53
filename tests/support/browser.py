"""A real Chromium, and a sidecar over simulated journals for it to look at."""

import contextlib
import os
import shutil
import threading

import uvicorn
from playwright.sync_api import sync_playwright

from tests.support.processes import free_port, until
from tests.support.sidecars import SteppedSidecar

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PHONE = {"width": 390, "height": 844}


@contextlib.contextmanager
def chromium():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)


@contextlib.contextmanager
def tab(browser):
    """It fails the test on an error in the page's script, on a dialog, and on a request that leaves loopback."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], timezone_id="Asia/Tokyo") as context:
        page, faults, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on(
            "console",
            lambda line: line.type == "error" and "Failed to load" not in line.text and faults.append(line.text),
        )
        page.on("request", lambda request: requests.append(request.url))
        yield page
        assert faults == []
        assert all(url.removeprefix("blob:").startswith("http://127.0.0.1:") for url in requests)


def picture(page, name):
    """Saves a screenshot in the folder that STALLSCOPE_SCREENSHOTS names, if that is set."""
    if folder := os.environ.get("STALLSCOPE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


class ServedSidecar(SteppedSidecar):
    """It listens on loopback, and reads the journals for each diagnosis. Hold `reading` to keep it from that."""

    def __init__(self, *jobs, **settings):
        super().__init__(*jobs, **settings)
        self.port, self.reading = free_port(), threading.RLock()
        self.url = f"http://127.0.0.1:{self.port}"

    def diagnosis(self, **options):
        with self.reading, self.jobs[0].locks(*self.jobs[1:]):
            self.poll()
        return super().diagnosis(**options)

    def listen(self):
        self._server = uvicorn.Server(uvicorn.Config(self.http.app, "127.0.0.1", self.port, log_config=None))
        self._thread = threading.Thread(target=self._server.run, daemon=True)
        self._thread.start()
        until(lambda: self._server.started)

    def go_away(self):
        self._server.should_exit = True
        self._thread.join()
