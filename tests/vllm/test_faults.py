"""Faults injected into one rank of real vLLM are caught, and that rank alone is blamed.

A start takes longer than most tests, so the tests of one class share a server. They run from the harmless to the fatal,
and each also passes alone.
"""

import gzip
import io
import json
import os
import re
import signal
import tarfile

import pytest

from tests.support.processes import by_name, has_evidence, ranks
from tests.vllm.checks import (
    PROMPTS,
    assert_in_step,
    assert_traffic_and_idleness_are_healthy,
    gist,
    traffic,
    verdict_of,
)
from tests.vllm.environments import CURRENT
from tests.vllm.servers import DP, SPAWN, TP, TP_ASYNC, BareServer, Server

pytestmark = pytest.mark.release(CURRENT)

# Async scheduling changes what follows a fault, so the two ranks share the two modes between them.
ON_EACH_RANK = pytest.mark.parametrize(("rank", "flags"), [(0, TP), (1, TP_ASYNC)], ids=["rank0-sync", "rank1-async"])
MARKED_PROMPT = "w251 w252 w253 SECRET-IN-A-PROMPT"


def inject(server, fault, rank, after):
    server.complete()
    server.order(fault, rank, after)
    request = server.complete_in_background(MARKED_PROMPT)
    server.struck()
    return request


def logged_events(server, event):
    return server.log.count(f'"event": "{event}"')


def functions(frames):
    return [frame["function"].rpartition(".")[2] for frame in frames]


def assert_nothing_of_the_prompt_is_told(server, incident):
    routes = ("diagnose?stacks=true", "diagnose?format=markdown", "metrics", "incidents", "peer/snapshot")
    told = [server.get(f"/{route}").content for route in routes]
    told += [gzip.decompress(server.get(f"/incidents/{incident}/bundle").content), server.log.encode()]
    told += [file.read_bytes() for file in server.folder.glob("[js]*/**/*") if file.is_file()]
    assert not any(re.search(rb"SECRET|w251|251,\s*252", each) for each in told)


def assert_a_wrong_dtype_is_proved(server, rank):
    inject(server, "wrong_dtype", rank, after=7).text()

    assert verdict_of(server.first_finding()) == ("collective_mismatch", "proved", [f"rank{rank}"])
    assert server.complete()
    assert server.diagnosis_when(has_evidence)["status"] == "degraded"
    assert server.get("/health/vllm").status_code == 200
    assert len(server.incidents()) == 1


def assert_crash_is_explained(server, finding, earlier_incidents=0):
    server.wait()
    status, diagnosis = server.from_journals()
    assert (status, diagnosis["status"], verdict_of(diagnosis["findings"][0])) == (1, "crashed", verdict_of(finding))
    [incident] = server.stored_incidents()[earlier_incidents:]
    assert verdict_of(incident["diagnosis"]["findings"][0]) == verdict_of(finding)
    stored = b"".join(file.read_bytes() for file in server.folder.glob("[js]*/**/*") if file.is_file())
    assert b"SECRET" not in stored
    assert b"251, 252" not in stored
    assert b"251,252" not in stored
    return diagnosis


@pytest.fixture(scope="module")
def answers_without_the_probe(tmp_path_factory):
    with BareServer(tmp_path_factory.mktemp("bare"), TP) as bare:
        return [bare.complete(prompt, 24) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("rank", "flags"),
    [pytest.param(1, TP, id="rank1-sync"), pytest.param(0, TP_ASYNC, id="rank0-async", marks=pytest.mark.thorough)],
    scope="class",
)
class TestTensorParallel:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory, answers_without_the_probe, flags):
        with Server(tmp_path_factory.mktemp("tp"), flags, faults=True) as server:
            yield server

    def test_outputs_are_those_of_a_server_without_the_probe(self, server, answers_without_the_probe, rank, flags):
        assert all(len(set(text.split())) > 4 for text in answers_without_the_probe)
        assert [server.complete(prompt, 24) for prompt in PROMPTS] == answers_without_the_probe

        traffic(server)
        assert assert_in_step(server, "tp")["deployments"][0]["config"]["async_scheduling"] == (flags == TP_ASYNC)
        stacks = ranks(server.get("/diagnose?stacks=true").json())
        assert all("worker_busy_loop" in str(process["stack"]) for process in stacks)
        assert server.log.count(" is on: it records") == 1

    def test_a_skipped_logits_gather(self, server, rank):
        verdict = "collective_mismatch"
        inject(server, "skip_gather", rank, after=3)

        finding = server.first_finding()
        assert verdict_of(finding) == (verdict, "proved", [f"rank{rank}"])
        assert finding["known_bug"] is None
        departure = finding["divergence"]["departure"]
        assert (departure["change"], departure["kind"]) == ("skipped", "all_gather")
        assert departure["call_site"][0]["file"].endswith("logits_processor.py")

        diagnosis = server.diagnosis_when(has_evidence)
        assert "compute_logits" in functions(by_name(diagnosis)[f"rank{1 - rank}"]["stack"])
        for each in ranks(diagnosis):
            assert (each["stack_source"], each["os"]["threads"] > 1) == ("py-spy", True)
            assert each["scheduler_output"]["step"] == departure["step"]
            assert list(each["scheduler_output"]["num_scheduled_tokens"].values()) == [1]

        server.until(lambda: server.get("/health/vllm").status_code == 503)
        assert server.metric("finding", verdict=verdict, confidence="proved") == [1]
        assert server.metric("status", status="hung") == [1]
        assert server.metric("culprit") == server.metric("culprit", process=f"rank{rank}") == [1]
        assert sum(server.metric("incidents_total")) == 1
        [incident] = server.incidents()
        assert (incident["id"], incident["verdict"]) == (finding["incident"], verdict)
        with tarfile.open(fileobj=io.BytesIO(server.get(f"/incidents/{incident['id']}/bundle").content)) as bundle:
            assert has_evidence(json.load(bundle.extractfile(f"{incident['id']}/incident.json"))["diagnosis"])
        server.diagnosis_when(lambda diagnosis: all(each["native_stack"] for each in ranks(diagnosis)))
        assert logged_events(server, "incident_opened") == 1
        assert_nothing_of_the_prompt_is_told(server, incident["id"])
        # Stacks alone cannot say whether one rank skipped an operation or the other added one.
        assert server.from_stacks()[1:3] == (("deadlock", ["rank1"]) if rank else (verdict, ["rank0", "rank1"]))

        # The operator stops the hung server. The journals still tell why it hung.
        server.stop()
        status, diagnosis = server.from_journals()
        assert (status, verdict_of(diagnosis["findings"][0])) == (1, verdict_of(finding))


class TestAsyncScheduling:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        with Server(tmp_path_factory.mktemp("async"), TP_ASYNC, variables=SPAWN, faults=True) as server:
            yield server

    def test_traffic_and_idleness_are_healthy(self, server):
        assert_traffic_and_idleness_are_healthy(server, "tp")

    def test_a_wrong_dtype_is_proved_though_nothing_hangs(self, server):
        assert_a_wrong_dtype_is_proved(server, 1)

    def test_an_error_in_a_workers_output_thread_is_that_workers_and_a_new_incident(self, server):
        earlier = len(server.incidents())
        inject(server, "raise_in_output", 0, after=3)

        failed = server.diagnosis_when(lambda diagnosis: ("rank_failed", ["rank0"]) in gist(diagnosis))
        finding = failed["findings"][0]
        assert verdict_of(finding) == ("rank_failed", "proved", ["rank0"])
        assert "AcceleratorError in get_output" in finding["summary"]
        assert_crash_is_explained(server, finding, earlier)


@pytest.mark.parametrize(
    ("rank", "mode"),
    [(0, "--no-async-scheduling"), pytest.param(1, "--async-scheduling", marks=pytest.mark.thorough)],
    scope="class",
)
class TestDataParallel:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory, mode):
        with Server(tmp_path_factory.mktemp("dp"), [*DP, mode], "moe", faults=True) as server:
            yield server

    def test_traffic_and_idleness_are_healthy(self, server, rank):
        assert_traffic_and_idleness_are_healthy(server, "dp")

    def test_a_skipped_dummy_step(self, server, rank, mode):
        server.complete(replica=1 - rank)
        server.await_idle()
        server.order("skip_dummy_step", rank, after=3)
        server.complete_in_background(replica=1 - rank)
        server.struck()

        assert verdict_of(server.first_finding()) == ("step_skew", "proved", [f"rank{rank}"])
        if mode == "--no-async-scheduling":  # otherwise it serves on, one step out of line
            server.status_becomes("hung")
            assert server.from_stacks()[:2] == (1, "deadlock")
        assert len(server.incidents()) == 1


@ON_EACH_RANK
@pytest.mark.thorough
def test_a_skipped_all_reduce_is_traced_back_to_the_call(tmp_path, rank, flags):
    with Server(tmp_path, flags, faults=True) as server:
        # Five a step: the embedding's, then attention's and the MLP's in two layers.
        inject(server, "skip_all_reduce", rank, after=5 + 2)

        finding = server.first_finding()
        assert verdict_of(finding) == ("collective_mismatch", "proved", [f"rank{rank}"])
        divergence = finding["divergence"]
        assert {side["kind"] for side in divergence["sides"]} == {"all_reduce", "all_gather"}
        assert all(side["call_site"] for side in divergence["sides"])
        assert (divergence["departure"]["change"], divergence["departure"]["number"]) == (
            "skipped",
            divergence["number"] - 2,
        )
        assert server.from_stacks() == (1, "collective_mismatch", ["rank0", "rank1"], None)


@ON_EACH_RANK
@pytest.mark.thorough
def test_a_wrong_size_makes_gloo_abort(tmp_path, rank, flags):
    with Server(tmp_path, flags, faults=True) as server:
        inject(server, "wrong_size", rank, after=7)

        finding = server.first_finding()
        assert verdict_of(finding) == ("collective_mismatch", "proved", [f"rank{rank}"])
        diagnosis = assert_crash_is_explained(server, finding)
        assert diagnosis["findings"][-1]["verdict"] == "rank_failed"


@pytest.mark.thorough
def test_a_wrong_dtype_on_rank_0_without_async_scheduling(tmp_path):
    with Server(tmp_path, TP, faults=True) as server:
        assert_a_wrong_dtype_is_proved(server, 0)


@ON_EACH_RANK
@pytest.mark.thorough
def test_a_worker_that_raises(tmp_path, rank, flags):
    with Server(tmp_path, flags, faults=True) as server:
        inject(server, "raise", rank, after=7)

        finding = server.first_finding()
        assert verdict_of(finding) == ("rank_failed", "proved", [f"rank{rank}"])
        assert "ArithmeticError in _in_all_reduce" in finding["summary"]
        assert finding["known_bug"] == (None, "worker-error-unreported")[rank]
        if rank == 0:  # only this rank's error reaches the engine
            assert_crash_is_explained(server, finding)
        else:
            server.diagnosis_when(lambda diagnosis: diagnosis["status"] in ("hung", "crashed"))
            assert verdict_of(server.from_journals()[1]["findings"][0]) == verdict_of(finding)
            assert len(server.stored_incidents()) == 1


@ON_EACH_RANK
@pytest.mark.thorough
def test_a_worker_that_is_killed(tmp_path, rank, flags):
    with Server(tmp_path, flags, faults=True, variables=SPAWN if rank else None) as server:
        inject(server, "sigkill", rank, after=7)

        finding = server.first_finding()
        assert verdict_of(finding) == ("rank_failed", "proved", [f"rank{rank}"])
        assert_crash_is_explained(server, finding)


@pytest.mark.thorough
def test_a_stopped_worker_is_suspected_until_it_continues(tmp_path):
    with Server(tmp_path, TP_ASYNC, faults=True, stall_seconds=2, hang_seconds=4) as server:
        pids = {name: process["pid"] for name, process in by_name(server.diagnose()).items()}
        for count, (name, in_a_step) in enumerate(
            [("rank0", True), ("rank1", True), ("rank0", False), ("rank1", False), ("engine0", False)], 1
        ):
            if in_a_step:
                request = inject(server, "sigstop", int(name[-1]), after=7)
            else:
                os.kill(pids[name], signal.SIGSTOP)
                request = server.complete_in_background(tokens=4)

            assert verdict_of(server.first_finding()) == ("rank_stalled", "suspected", [name])
            if count == 1:
                stopped = by_name(server.status_becomes("hung"))[name]
                assert (stopped["os"]["state"], stopped["stack_source"]) == ("stopped", "py-spy")
            if count in (1, 4, 5):
                assert server.from_stacks() == (1, "rank_stalled", [name], None)
            os.kill(pids[name], signal.SIGCONT)
            request.text()
            server.status_becomes("healthy")
            incidents = server.incidents()
            assert (len(incidents), incidents[0]["closed"] is not None) == (count, True)
        assert logged_events(server, "incident_opened") == logged_events(server, "incident_closed") == 5

        # Stopping one worker alone is no ordinary stop.
        os.kill(pids["rank1"], signal.SIGTERM)
        server.wait()
        assert verdict_of(server.from_journals()[1]["findings"][0]) == ("rank_failed", "proved", ["rank1"])
