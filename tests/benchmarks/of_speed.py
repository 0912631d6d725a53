"""How soon the answer comes."""

import contextlib
import json
import re
import statistics
import time
from pathlib import Path

from tests.benchmarks.rows import Row
from tests.peers import two_nodes
from tests.probeless.explaining import SAMPLES
from tests.support.monitoring import Monitoring
from tests.support.processes import STALLSCOPE, Job, has_evidence, ranks, stallscope
from tests.vllm import environments, known_bugs
from tests.vllm.servers import EAGER, ON_CPU_RUNNER, TP, Server


def hang(folder):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(folder, TP, faults=True))
        monitoring = Monitoring(stack, folder, server.port)
        server.until(lambda: monitoring.query("stallscope_status"))
        server.complete()
        server.order("skip_gather", 1, after=5)
        server.complete_in_background()
        struck = server.struck()
        server.first_finding()
        found = time.time() - struck
        server.diagnosis_when(has_evidence)
        shown = time.time() - struck
        paged = server.until(lambda: monitoring.pages)[0]["at"] - struck
    yield Row("from a skipped gather to the finding", f"{found:.2f} s", "1 s", found <= 1)
    yield Row("to every stack and the scheduler output", f"{shown:.2f} s", "3 s", shown <= 3)
    yield Row("to the page at Alertmanager's webhook", f"{paged:.1f} s", "15 s", paged <= 15)


def bugs(folder):
    def drafting(request, patches):
        server = known_bugs.drafting_server(folder / patches, "0.11.0", known_bugs.eagle(3), patches=patches)
        server.complete_in_background(*request)
        return server

    for release in ("0.6.3.post1", "0.11.0"):
        environments.build(release)
    for start in (
        lambda: known_bugs.medusa(folder / "medusa", "0.6.3.post1", tp=2, patches="off"),
        lambda: drafting(known_bugs.SHORT, "off"),
        lambda: drafting(known_bugs.NEAR_THE_LIMIT, "eagle-dp-dummy-run"),
        lambda: known_bugs.external_launcher(folder / "external", "0.11.0", "async", patches="off"),
    ):
        with start() as job:
            finding = known_bugs.diagnosis_of_hang(job)["findings"][0]
            seconds = job.stored_incidents()[0]["opened"] - finding["since"]
            is_named = f'"known_bug": "{finding["known_bug"]}"' in job.log  # in the line that opens the incident
        yield Row(
            f"from the divergence to naming `{finding['known_bug']}`",
            f"{seconds:.2f} s",
            "1 s",
            is_named and seconds <= 1,
        )


def nodes(folder):
    delays = []
    for number in range(3):
        with contextlib.ExitStack() as stack:
            (folder / str(number)).mkdir()
            for sidecar in two_nodes.start(stack, folder / str(number), healthy_steps=80)[1]:
                finding = sidecar.first_finding(90)
                delays.append(sidecar.incidents()[0]["opened"] - finding["since"])
    figures = f"{statistics.median(delays):.2f} s, at worst {max(delays):.2f} s"
    yield Row("from a skew across two nodes to each one's proof", figures, "2 s", max(delays) <= 2)


def by_pid(folder):
    flags = ["-tp", "2", "-dp", "4", "--api-server-count", "1", "--load-format", "dummy", *EAGER, *ON_CPU_RUNNER]
    with Server(folder, flags, "moe") as server:
        pid, began = ranks(server.diagnose())[0]["pid"], time.monotonic()
        diagnosis = json.loads(stallscope("diagnose", "--json", "--pid", pid).stdout)
        seconds = time.monotonic() - began
    assert (diagnosis["status"], len(ranks(diagnosis))) == ("healthy", 8), diagnosis
    yield Row("`diagnose --pid` on 8 ranks and 4 engines", f"{seconds:.1f} s", "10 s", seconds <= 10)


def explain(folder):
    case = SAMPLES / "cases" / "written-healthy-slow-start" / "compose.log"
    usual = b"".join(case.read_bytes().splitlines(keepends=True)[-4:]) * 2000
    ending = (SAMPLES / "cases" / "written-dead-worker-dp2-tp2" / "cri.log").read_bytes()
    for megabytes in (250, 1000):
        with open(folder / "log", "wb") as log:
            log.writelines([case.read_bytes(), *[usual] * (megabytes * 10**6 // len(usual)), ending])
        began, peak = time.monotonic(), 0
        with Job([STALLSCOPE, "explain", folder / "log"], folder / f"{megabytes}.out") as reader:
            while reader.process.poll() is None:
                status = Path(f"/proc/{reader.process.pid}/status").read_text()
                peak = int(found[1]) / 1e3 if (found := re.search(r"VmHWM:\s*(\d+)", status)) else peak
                time.sleep(0.1)
            assert "rank3 died" in reader.log
        seconds = time.monotonic() - began
        yield Row(
            f"`explain` on a log of {megabytes} MB",
            f"{seconds:.0f} s, {peak:.0f} MB",
            "60 s, 200 MB",
            seconds <= 60 and peak <= 200,
        )
