"""The page in a real Chromium."""

import contextlib
import copy
import os
import shutil
import tarfile

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import miniature
from tests.support.processes import Sidecar, has_evidence

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = "<img src=x onerror=alert(1)>&\"'"
TOKEN = "open-sesame"
PHONE = {"width": 390, "height": 844}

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


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)


@pytest.fixture
def locked(browser, sidecar):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults, requests = context.new_page(), [], []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        assert page.goto(sidecar.url).status == 401
        yield page
        assert faults == []
        assert all(url.removeprefix("blob:").startswith(sidecar.url) for url in requests)


@pytest.fixture
def page(locked):
    log_in(locked, TOKEN)
    expect(locked.get_by_role("status")).to_have_text("hung")
    expect(locked.locator("#finding .culprit").first).to_have_text("rank1")
    return locked


def log_in(page, token):
    page.get_by_label("STALLSCOPE_TOKEN").fill(token)
    page.keyboard.press("Enter")


def picture(page, name):
    """Kept in the folder that STALLSCOPE_SCREENSHOTS names."""
    if folder := os.environ.get("STALLSCOPE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def with_64_ranks(diagnosis):
    """The real hang, with its culprit renamed rank41, its other rank repeated, and a GPU for each."""
    innocent, culprit = (next(each for each in diagnosis["processes"] if each["name"] == f"rank{n}") for n in (0, 1))
    others = [f"rank{number}" for number in range(64) if number != 41]
    gpu = {
        "uuid": "GPU-5e1f",
        "utilization": 1,
        "memory_activity": 0,
        "power_watts": 118,
        "throttled_by": [],
        "xids": {},
    }
    diagnosis["processes"] = [
        {**copy.deepcopy(culprit if n == 41 else innocent), "name": f"rank{n}", "host": f"node{n // 8}", "gpu": gpu}
        | {"waits_for": [] if n == 41 else ["rank41"]}
        for n in range(64)
    ]
    cause = diagnosis["findings"][0]
    for group in (*diagnosis["stack_groups"], *cause["divergence"]["sides"]):
        group["processes"] = ["rank41"] if group["processes"] == ["rank1"] else others
    cause |= {"culprits": ["rank41"], "waiting": others, "summary": cause["summary"].replace("rank1", "rank41")}
    return diagnosis


def test_a_hang_at_a_glance(page, sidecar):
    expect(page.get_by_role("heading", level=1)).to_contain_text("rank1 opens a new dummy step")
    expect(page.locator("#finding")).to_contain_text("Waiting: rank0")
    expect(page.locator("#finding .side")).to_contain_text([".py:", ".py:"])
    expect(page.locator(".lane .divergence")).to_have_count(2)
    assert page.locator(".lane").first.locator("rect.dummy").count() == 2
    expect(page.locator("#processes tbody td").first).to_have_text("rank1")
    left, right = (each.bounding_box() for each in page.locator("#stack-groups .columns > div").all())
    assert (left["y"], left["x"] < right["x"]) == (right["y"], True)
    expect(page.locator("#stack-groups .parts")).to_have_count(2)
    expect(page.locator("#stack-groups h3").first).to_have_text("rank1 from py-spy")
    expect(page.locator("#scheduler td[data-heading=request]").first).to_have_text("request-0")
    alone = sidecar.get("/diagnose?deployment=miniature-eagle").json()
    page.route(lambda url: url.endswith("/diagnose?"), lambda route: route.fulfill(json=alone))
    expect(page.locator("#deployments a")).to_have_count(1)
    picture(page, "2-laptop")
    page.set_viewport_size(PHONE)
    picture(page, "2-phone")

    page.get_by_role("button", name="Copy bug report").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert "### Cause: step\\_skew" in page.evaluate("navigator.clipboard.readText()")


def test_the_bundle_downloads_with_a_token(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download bundle").click()

    with tarfile.open(download.value.path()) as bundle:
        assert download.value.suggested_filename == f"stallscope-{bundle.getnames()[0].partition('/')[0]}.tar.gz"


def test_a_token_outside_latin_1_can_be_corrected(locked):
    log_in(locked, "пароль")
    expect(locked.get_by_role("alert")).to_have_text("That token was refused.")

    log_in(locked, TOKEN)

    expect(locked.get_by_role("status")).to_have_text("hung")


def test_a_healthy_deployment_moves_and_does_not_hide_its_hung_neighbour(page):
    page.get_by_role("link", name=HOSTILE).click()

    expect(page.get_by_role("heading", level=1)).to_have_text("The ranks are in step.")
    expect(page.get_by_role("status")).to_have_text("hung")
    expect(page.get_by_role("alert")).to_have_text("miniature-eagle is now hung")
    page.get_by_role("button", name="Take stacks").click()
    expect(page.locator("#taken-stacks")).to_contain_text("rank.py", timeout=15000)
    counters = page.locator("#processes tbody tr").first
    expect(counters).not_to_have_text(counters.text_content())
    assert page.locator("img").count() == 0

    page.route("**/diagnose*", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(page.get_by_role("status")).to_have_text("unknown")
    expect(page.get_by_role("heading", level=1)).to_have_text("The state of vLLM is not known.")


def test_a_hidden_tab_keeps_its_title_true(page):
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")

    page.route("**/diagnose*", lambda route: route.fulfill(json={"status": "crashed"}))

    expect(page).to_have_title("crashed · stallscope", timeout=15000)


def test_a_closed_incident_looks_past_and_tells_its_story(page, sidecar):
    [summary] = sidecar.incidents()
    stored, end = sidecar.get(f"/incidents/{summary['id']}").json(), summary["opened"] + 30
    stored["events"] += [
        {"time": end - 9, "event": "terminating", "detail": "the hang is proved"},
        *({"time": end - 8, "event": "process_ended", "process": name} for name in ("rank0", "rank1")),
        {"time": end, "event": "incident_closed", "detail": "it was started again"},
    ]
    page.route("**/incidents/*", lambda route: route.fulfill(json=stored))
    page.route("**/incidents?*", lambda route: route.fulfill(json={"incidents": [{**summary, "closed": end}]}))

    page.locator("#incidents a").click()

    expect(page.get_by_role("alert")).to_contain_text("This incident is over")
    expect(page.locator("body")).to_have_class("past")
    story = ["It opened as", "stallscope ended the deployment, since the hang", "rank0, rank1 ended", "It closed"]
    expect(page.locator("#events td[data-heading=event]")).to_contain_text(story)
    picture(page, "closed")


def test_64_ranks_read_like_two_also_on_a_phone(page, sidecar):
    many = with_64_ranks(sidecar.get("/diagnose?deployment=miniature-eagle").json())

    page.route("**/diagnose*", lambda route: route.fulfill(json=many))

    folded = ["rank41", "rank0\u201340, rank42\u201363"]
    for names in ("#processes > table td:first-child", ".lane > span:first-child", "#gpus td:first-child"):
        expect(page.locator(names)).to_have_text(folded)
    expect(page.locator("#gpus")).to_contain_text("118 W")
    picture(page, "64-laptop")
    page.set_viewport_size(PHONE)
    picture(page, "64-phone")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert page.locator(".lane svg").first.bounding_box()["width"] > 0.8 * PHONE["width"]

    page.get_by_text("All 64 processes").click()
    page.evaluate("scrollTo(0, 3000)")
    many["processes"][0]["activity"] = "a later reading"
    expect(page.locator("#processes details")).to_contain_text("a later reading")
    assert page.evaluate("[document.querySelector('#processes details').open, scrollY > 2500]") == [True, True]
