"""The page in a real Chromium."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import miniature
from tests.processes import Sidecar, has_evidence

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "<img src=x onerror=alert(1)>&\"'"
TOKEN = "open-sesame"

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium", found=CHROMIUM)]


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(tmp_path_factory.mktemp("page"), token=TOKEN))
        miniature.start(stack, sidecar, "miniature-eagle", "eagle")
        miniature.start(stack, sidecar, HOSTILE, healthy_steps=miniature.FOR_EVER)
        sidecar.until(lambda: has_evidence(sidecar.get("/diagnose?deployment=miniature-eagle").json()), 90)
        sidecar.diagnosis_when(lambda each: [d["status"] for d in each["deployments"]] == ["hung", "healthy"], 90)
        yield sidecar


@pytest.fixture
def page(sidecar):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        faults, requests = [], []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        assert page.goto(sidecar.url).status == 401
        page.get_by_label("STALLSCOPE_TOKEN").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text("hung")
        yield page
        assert faults == []
        assert all(url.startswith(sidecar.url) for url in requests)


def test_a_hang_at_a_glance(page):
    expect(page.get_by_role("heading", level=1)).to_contain_text("rank1 opens a new dummy step")
    expect(page.locator("#finding .culprit")).to_have_text("rank1")
    expect(page.locator(".lane")).to_have_count(2)
    expect(page.locator(".lane .divergence")).to_have_count(2)
    assert page.locator(".lane").nth(1).locator("rect.dummy").count() == 2
    expect(page.locator("#processes tbody tr").first.locator("td").nth(1)).to_have_text("rank1")
    left, right = (each.bounding_box() for each in page.locator("#stack-groups .columns > div").all())
    assert (left["y"], left["x"] < right["x"]) == (right["y"], True)
    expect(page.locator("#stack-groups .parts")).to_have_count(2)
    expect(page.locator("#scheduler")).to_contain_text("request-0")
    if picture := os.environ.get("STALLSCOPE_SCREENSHOT"):
        page.screenshot(path=picture, full_page=True)

    page.get_by_role("button", name="Copy bug report").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert "### Cause: step\\_skew" in page.evaluate("navigator.clipboard.readText()")

    page.locator("#incidents a").click()
    expect(page.get_by_role("alert")).to_contain_text("stored incident")
    expect(page.locator("#finding .culprit")).to_have_text("rank1")


def test_a_healthy_deployment_moves_and_its_name_stays_text(page):
    page.get_by_role("link", name=HOSTILE).click()

    expect(page.get_by_role("heading", level=1)).to_have_text("The ranks are in step.")
    counters = page.locator("#processes tbody tr").first
    expect(counters).not_to_have_text(counters.text_content())
    page.get_by_role("button", name="Take stacks").click()
    expect(page.locator("#stack-groups")).to_contain_text("rank.py", timeout=15000)
    assert page.locator("img").count() == 0

    page.route("**/diagnose*", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(page.get_by_role("status")).to_have_text("unknown")
