"""The web page in a real Chromium: on a real hang of gloo ranks, and then on simulated journals."""

import contextlib
import re
import tarfile
import time
from dataclasses import replace
from unittest import mock

import pytest
from playwright.sync_api import expect

from stallscope.model.diagnosis import Gpu
from stallscope.model.finding import ADVICE, Verdict
from tests.support import miniature
from tests.support.browser import CHROMIUM, PHONE, ServedSidecar, chromium, picture, tab
from tests.support.processes import Sidecar, has_evidence
from tests.support.stories import hung

HOSTILE = "<img src=x onerror=alert(1)>&\"'"
TOKEN = "open-sesame"
TO = "\u2013"

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium", found=CHROMIUM)]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with tab(browser) as page:
        yield page


@pytest.fixture
def wait(monkeypatch):
    """Moves the sidecar's clocks forward."""

    def forward(seconds):
        for name in ("monotonic", "time"):
            monkeypatch.setattr(time, name, lambda clock=getattr(time, name): clock() + seconds)  # noqa: B008

    return forward


@pytest.fixture
def serve(wait):  # the server must end before its clock is put back, or it would sleep for the difference
    sidecars = []

    def start(*jobs, **settings):
        sidecars.append(sidecar := ServedSidecar(*jobs, **settings))
        sidecar.step_until_stored()
        sidecar.listen()
        return sidecar

    yield start
    for sidecar in sidecars:
        sidecar.go_away()


def log_in(page, token):
    page.get_by_label("STALLSCOPE_TOKEN").fill(token)
    page.keyboard.press("Enter")


def badge(page):
    return page.get_by_role("status")


def headline(page):
    return page.get_by_role("heading", level=1)


def column(page, section, heading):
    return page.locator(f"#{section} > table td[data-heading='{heading}']")


def with_copies_of_its_incident(sidecar, count):
    [summary] = sidecar.incidents.summaries()
    incident = sidecar.incidents.get(summary.id)
    for age in range(1, count + 1):
        opened = incident.opened - 3600 * age
        sidecar.incidents.put(replace(incident, id=f"old-{age}", run=f"run-{age}", opened=opened, closed=opened + 60))
    return sidecar


def hung_at_tp8_by_dp8(a_job):
    """rank41 all-reduces in the wrong type. The other replicas go on to the next step, and wait there."""
    with mock.patch("stallscope_probe.journal.folder._is_locked"):  # to one process, its own journals look dead
        job = a_job(tp=8, dp=8)
    for _ in range(3):
        for rank in job.ranks:
            rank.opens().issue(group="dp", site="batch", size=8).forward()
    for number, rank in enumerate(job.ranks):
        rank.opens().issue(group="dp", site="batch", size=8)
        if number // 8 == 5:
            rank.issue(site="embedding", dtype="float16" if number == 41 else "bfloat16").waits()
        else:
            rank.forward().opens().issue(group="dp", site="batch", size=8).waits()
    return job


class TestOnRealRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def sidecar(cls, tmp_path_factory):
        with contextlib.ExitStack() as stack:
            sidecar = stack.enter_context(Sidecar(tmp_path_factory.mktemp("page"), token=TOKEN))
            miniature.start(stack, sidecar, "miniature-eagle", "eagle")
            miniature.start(stack, sidecar, HOSTILE, healthy_steps=miniature.FOR_EVER)
            sidecar.until(lambda: has_evidence(sidecar.get("/diagnose?deployment=miniature-eagle").json()), 120)
            sidecar.diagnosis_when(lambda seen: [d["status"] for d in seen["deployments"]] == ["hung", "healthy"], 120)
            yield sidecar

    @pytest.fixture(autouse=True)
    def _logged_in(self, page, sidecar):
        assert page.goto(sidecar.url).status == 401
        log_in(page, TOKEN)
        expect(badge(page)).to_have_text("hung")

    def test_a_hang_at_a_glance(self, page):
        expect(headline(page)).to_contain_text("rank1 opens a new dummy step")
        expect(page.locator("#finding .culprit").first).to_have_text("rank1")
        expect(page.locator("#finding")).to_contain_text("Waiting: rank0")
        expect(page.locator("#finding")).to_contain_text("/ready answers 503")
        expect(page.locator("#finding .side")).to_contain_text([".py:", ".py:"])
        expect(page.locator(".lane .divergence")).to_have_count(2)
        assert page.locator(".lane").first.locator("rect.dummy").count() == 2
        expect(page.locator("#processes tbody td").first).to_have_text("rank1")
        left, right = (stack.bounding_box() for stack in page.locator("#stack-groups > .columns > div").all())
        assert left["y"] == right["y"]
        assert left["x"] < right["x"]
        expect(page.locator("#stack-groups .parts")).to_have_count(2)
        expect(page.locator("#stack-groups h3").first).to_have_text("rank1 from py-spy")
        expect(page.locator("#scheduler td[data-heading=request]").first).to_have_text("request-0")
        picture(page, "2-laptop")
        page.get_by_text(re.compile("threads? of rank1")).click()
        expect(page.locator("#stack-groups details[open]")).to_contain_text(".py:")
        page.set_viewport_size(PHONE)
        picture(page, "2-phone")

    def test_the_bug_report_is_copied_and_the_bundle_downloads_with_a_token(self, page):
        page.get_by_role("button", name="Copy bug report").click()
        expect(page.locator("#outcome")).to_have_text("The bug report is on your clipboard.")
        assert "rank1 opens a new dummy step" in page.evaluate("navigator.clipboard.readText()")

        with page.expect_download() as download:
            page.get_by_role("button", name="Download bundle").click()

        with tarfile.open(download.value.path()) as bundle:
            assert download.value.suggested_filename == f"stallscope-{bundle.getnames()[0].partition('/')[0]}.tar.gz"

    def test_a_healthy_deployment_moves_gives_stacks_and_does_not_hide_its_hung_neighbour(self, page):
        page.get_by_role("link", name=HOSTILE).click()

        expect(headline(page)).to_have_text("The ranks are in step.")
        expect(badge(page)).to_have_text("healthy")
        expect(page.get_by_role("alert")).to_have_text("miniature-eagle is now hung")
        page.get_by_role("button", name="Take stacks").click()
        expect(page.locator("#outcome")).to_contain_text("Got the stacks of 2 of 2 processes")
        expect(page.locator("#taken-stacks")).to_contain_text("rank.py")
        expect(page.locator("#taken-stacks")).to_be_in_viewport()
        counters = page.locator("#processes tbody tr").first
        expect(counters).not_to_have_text(counters.text_content())
        assert page.locator("img").count() == 0
        picture(page, "healthy")


@pytest.mark.parametrize("silence", ["refused", "frozen"])
def test_nothing_reads_healthy_without_a_fresh_answer(page, serve, a_job, silence):
    sidecar = serve(a_job(name="qwen-8000").warm(steps=()), a_job(name="qwen-8001").warm(steps=()))
    page.clock.install()
    page.goto(sidecar.url)
    expect(page.locator("#deployments")).to_contain_text("qwen-8001 (healthy)")

    with sidecar.reading if silence == "frozen" else contextlib.nullcontext():
        if silence == "frozen":
            page.wait_for_event("request")
            page.clock.fast_forward(7000)
        else:
            sidecar.go_away()

        expect(badge(page)).to_have_text("unknown", timeout=5000)
        expect(headline(page)).to_have_text("The state of vLLM is not known.")
        expect(page.get_by_role("alert")).to_contain_text("The sidecar does not answer.")
        assert "healthy" not in page.title() + page.locator("body").inner_text()
    if silence == "refused":
        sidecar.listen()
    expect(badge(page)).to_have_text("healthy")


def test_a_hidden_tab_keeps_its_title_true(page, serve, a_job):
    sidecar = serve(job := a_job(tp=2).warm())
    page.clock.install()
    page.goto(sidecar.url)
    expect(page).to_have_title("healthy · tiny · stallscope")
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")

    job.ranks[1].dies()

    expect(page).to_have_title("crashed · tiny · stallscope")


def test_the_badge_and_the_title_are_those_of_what_is_shown(page, serve, a_job):
    crashed = a_job(tp=2, name="llama").warm()
    for process in crashed.processes:
        process.dies()
    sidecar = serve(crashed, a_job(name="qwen").warm(steps=()))
    assert sidecar.step()["status"] == "healthy"
    [incident] = sidecar.incidents.summaries()

    for query, title in {
        "": "healthy · qwen",
        "?deployment=llama": "crashed · llama",
        f"?incident={incident.id}": "crashed · llama",
        "?deployment=typo": "unknown · typo",
    }.items():
        page.goto(sidecar.url + query)
        expect(page).to_have_title(f"{title} · stallscope")
        expect(badge(page)).to_have_text(title.split()[0])
    expect(page.locator("#finding")).to_contain_text(
        "No deployment is called 'typo'. The sidecar sees these: qwen, llama."
    )


def test_a_folded_row_shows_the_range_of_its_ranks(page, serve, a_job):
    job = a_job(dp=16, has_groups=False)
    for number, rank in enumerate(job.ranks):
        for _ in range(186 if number < 9 else 3):
            rank.opens()
        rank.awaits("rpc")
    sidecar = serve(job)
    read = sidecar.diagnosis

    def with_gpus():
        diagnosis = read()
        processes = (
            replace(process, gpu=Gpu(uuid="GPU-5e1f", power_watts=100 + int(process.name[4:])))
            if "worker" in process.roles
            else process
            for process in diagnosis.processes
        )
        return replace(diagnosis, processes=tuple(processes))

    sidecar.diagnosis = with_gpus
    page.goto(sidecar.url)

    expect(page.locator("#processes > table tr", has_text=f"rank0{TO}15")).to_contain_text(f"real 3{TO}186")
    expect(page.locator(".lane", has_text=f"rank0{TO}15")).to_contain_text(f"step 3{TO}186")
    expect(column(page, "gpus", "power")).to_have_text([f"100 W{TO}115 W"])
    picture(page, "ranges")


def test_in_a_collective_mismatch_the_innocent_rank_waits_for_the_culprit(page, serve, a_job):
    page.goto(serve(hung(a_job(tp=2).warm())).url)

    expect(page.locator("#finding h2")).to_contain_text("collective_mismatch")
    expect(column(page, "processes", "process")).to_contain_text(["rank1", "rank0"])
    expect(column(page, "processes", "waits for")).to_contain_text(["disagrees with rank0", "rank1"])


def test_at_tp8_by_dp8_every_wait_leads_to_the_culprit_and_64_ranks_read_like_two(page, serve, a_job):
    page.goto(serve(hung_at_tp8_by_dp8(a_job)).url)

    ranks = page.locator("#processes > table tr", has=page.locator("td:first-child", has_text="rank"))
    expect(ranks.locator("td:nth-child(1)")).to_have_text(
        ["rank41", f"rank0{TO}39, rank48{TO}63", f"rank40, rank42{TO}47"]
    )
    expect(ranks.locator("td:nth-child(2)")).to_have_text([f"disagrees with rank40, rank42{TO}47", "rank41", "rank41"])
    picture(page, "64-laptop")
    page.set_viewport_size(PHONE)
    picture(page, "64-phone")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert page.locator(".lane svg").first.bounding_box()["width"] > 0.8 * PHONE["width"]


def test_an_open_incidents_link_says_how_long_it_has_hung_by_now(page, serve, wait, a_job):
    sidecar = serve(hung(a_job(tp=2).warm()))
    [incident] = sidecar.incidents.summaries()
    wait(600)

    page.goto(f"{sidecar.url}?incident={incident.id}")

    expect(page.locator(".lane")).to_contain_text(["last progress 10 min ago"] * 2)
    expect(page.get_by_role("alert")).to_contain_text("This incident has been open for 10 min.")


def test_two_idle_minutes_are_drawn_as_a_pause_and_not_as_a_step(page, serve, wait, a_job):
    job, clock = a_job(tp=2).warm(steps=[1] * 8), time.monotonic_ns
    wait(120)
    with mock.patch("stallscope_probe.recording.recorder.monotonic_ns", lambda: clock() + 120 * 10**9):
        job.warm(steps=[1] * 8)

    page.goto(serve(job).url)

    expect(page.locator("#timeline")).to_contain_text(re.compile("no step began for (2 min|120 s)"))
    lane = page.locator(".lane").first
    expect(lane.locator(".pause")).to_have_count(1)
    widths = [float(bar.get_attribute("width")[:-1]) for bar in lane.locator("rect").all()]
    assert widths[7] <= sorted(widths)[-3]
    picture(page, "idle")


def test_a_closed_incident_looks_past_and_tells_its_story(page, serve, a_job):
    sidecar = serve(job := hung(a_job(tp=2).warm()))
    [incident] = sidecar.incidents.summaries()
    for process in job.processes:
        process.dies()
    sidecar.step()
    sidecar.jobs.append(a_job(tp=2).warm())
    sidecar.step()

    page.goto(f"{sidecar.url}?incident={incident.id}")

    expect(page.get_by_role("alert")).to_contain_text("This incident is over")
    expect(badge(page)).to_have_text("closed")
    expect(column(page, "events", "event")).to_contain_text(
        ["The incident opened as", "rank0, rank1", "The incident closed"]
    )
    assert " ago" not in page.locator("main").inner_text()
    picture(page, "closed")


def test_when_the_sidecar_goes_away_the_cause_stays_and_each_button_says_that_it_failed(page, serve, a_job):
    sidecar = serve(hung(a_job(tp=2).warm()))
    page.goto(sidecar.url)
    expect(headline(page)).to_contain_text("At collective")

    sidecar.go_away()

    expect(badge(page)).to_have_text("unknown")
    expect(headline(page)).to_contain_text("At collective")
    expect(page.locator("#finding h2")).to_contain_text("as of")
    for label in ("Copy bug report", "Download bundle", "Take stacks"):
        page.get_by_role("button", name=label).click()
        page.wait_for_event("requestfailed")  # a refresh must not wipe the message
        expect(page.locator("#outcome")).to_have_text(f'"{label}" failed. The sidecar does not answer.')
    picture(page, "gone")


@pytest.mark.thorough
def test_160_incidents_and_64_hung_ranks_load_on_a_slow_link_and_then_cost_little(page, serve, wait, a_job):
    sidecar = with_copies_of_its_incident(serve(hung_at_tp8_by_dp8(a_job)), 159)
    wait(2)
    sidecar.step_until_stored()
    network = page.context.new_cdp_session(page)
    link = {"offline": False, "latency": 400, "downloadThroughput": 50_000, "uploadThroughput": 50_000}
    network.send("Network.enable")
    network.send("Network.emulateNetworkConditions", link)

    def next_refresh():
        return page.wait_for_event("requestfinished", lambda request: "changes" in request.url).sizes()

    page.goto(f"{sidecar.url}?incident={sidecar.incidents.summaries()[0].id}", wait_until="commit")

    assert next_refresh()["responseBodySize"] < 30_000
    assert min(next_refresh()["responseBodySize"] for _ in range(2)) < 500
    expect(column(page, "incidents", "opened")).to_have_count(20)
    page.get_by_role("button", name="Older").click()
    expect(page.locator(".paging")).to_contain_text(f"21{TO}40 of 160")
    expect(page.locator("#incidents a").first).to_have_attribute("href", "?incident=old-20")


def test_a_link_to_an_unknown_incident_leads_on(page, serve, a_job):
    page.goto(serve(hung(a_job(tp=2).warm())).url + "?incident=20260101T000000Z-abcdef")

    expect(headline(page)).to_have_text("This sidecar has no incident 20260101T000000Z-abcdef.")
    expect(badge(page)).to_have_text("unknown")
    picture(page, "unknown-incident")
    page.locator("#incidents a").click()
    expect(headline(page)).to_contain_text("At collective")


def test_a_refresh_and_a_reload_keep_the_scroll_position_and_the_open_folds(page, serve, a_job):
    page.goto(serve(hung(a_job(tp=2).warm()), a_job(dp=16, has_groups=False, name="wide")).url + "?deployment=wide")
    page.get_by_text("All 33 processes").click()
    page.evaluate("scrollTo(0, 400)")
    page.wait_for_event("requestfinished")

    page.reload()

    expect(page.locator("#processes details")).to_have_attribute("open", "")
    assert page.evaluate("scrollY") == 400


def test_the_token_is_asked_for_once_in_a_field_that_has_the_focus(page, serve, a_job):
    sidecar = serve(a_job().warm(steps=()), token=TOKEN)
    page.goto(sidecar.url)
    expect(page.get_by_label("STALLSCOPE_TOKEN")).to_be_focused()
    log_in(page, "пароль")
    expect(page.get_by_role("alert")).to_contain_text("That token was refused.")
    log_in(page, TOKEN)
    expect(badge(page)).to_have_text("healthy")

    second = page.context.new_page()
    second.goto(sidecar.url)

    expect(badge(second)).to_have_text("healthy")
    second.get_by_role("button", name="Forget token").click()
    expect(second.get_by_label("STALLSCOPE_TOKEN")).to_be_visible()
    second.goto(f"{sidecar.url}/?deployment=tiny#token={TOKEN}")
    expect(badge(second)).to_have_text("healthy")
    assert second.url == f"{sidecar.url}/?deployment=tiny"


def test_times_have_a_zone_links_can_be_clicked_and_buttons_fit_a_thumb(page, serve, a_job, monkeypatch):
    link = "https://example.invalid/issues/1"
    monkeypatch.setitem(ADVICE, Verdict.COLLECTIVE_MISMATCH, f"See {link}. <b>Then</b> restart.")
    page.set_viewport_size(PHONE)

    page.goto(with_copies_of_its_incident(serve(hung(a_job(tp=2).warm())), 20).url)

    expect(column(page, "events", "time").first).to_contain_text("GMT+9")
    expect(column(page, "incidents", "opened").first).to_contain_text("GMT+9")
    expect(page.locator("#finding").get_by_role("link")).to_have_attribute("href", link)
    expect(page.locator("#finding")).to_contain_text("<b>Then</b> restart.")
    targets = page.locator("button:visible, header a, #incidents a").all()
    assert min(target.bounding_box()["height"] for target in targets) >= 44
