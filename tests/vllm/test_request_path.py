"""Wherever a request is held on its way through real vLLM, that process is named. Each fault here can be undone."""

import json
import os
import signal
import time

import pytest

from tests.support.processes import by_name
from tests.vllm.checks import gist, says, undo
from tests.vllm.environments import CURRENT
from tests.vllm.servers import DP, EAGER, LOST_KV, ON_CPU_RUNNER, TP_ASYNC, Server

pytestmark = pytest.mark.release(CURRENT)

QUICK = {"stall_seconds": 2, "hang_seconds": 3}
LONGER_THAN_A_HANG = 5


class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def shared(tmp_path_factory):
        flags = [*TP_ASYNC, *LOST_KV, "--middleware", "faults.BlockLoop", "--no-enable-prefix-caching"]
        flags += ["--max-num-batched-tokens", "64"]  # so that a long prompt takes several steps
        with Server(tmp_path_factory.mktemp("path"), flags, faults=True, **QUICK) as server:
            server.complete()
            yield server

    @pytest.fixture
    def server(self, shared):
        shared.cancel()
        shared.status_becomes("healthy")
        return shared

    def test_every_hand_over_is_watched_and_a_long_queue_is_no_finding(self, server):
        queue = [server.complete_in_background(tokens=60) for _ in range(80)]
        while by_name(server.diagnose())["engine0"]["oldest_request_seconds"] < 3 * QUICK["stall_seconds"]:
            assert queue.pop(0).text()
            queue += (server.complete_in_background(tokens=60) for _ in range(2))

        processes = by_name(server.diagnose())
        assert list(processes["frontend0"]["hand_overs"]) == ["accept", "deliver"]
        assert list(processes["engine0"]["hand_overs"]) == ["receive", "admit", "send"]
        assert server.incidents() == []
        assert "no longer recording" not in server.log

    @pytest.mark.parametrize(
        ("fault", "verdict", "culprit", "words"),
        [
            ("block_loop", "frontend_stalled", "frontend0", "its event loop is blocked"),
            ("block_input", "engine_stalled", "engine0", "its input thread is stuck"),
            ("block_output", "engine_stalled", "engine0", "its output thread is stuck"),
            ("block_admission", "engine_stalled", "engine0", "its main loop does not pass them"),
        ],
    )
    def test_a_blocked_hand_over(self, server, fault, verdict, culprit, words):
        hangs = server.metric("hangs_total")[0]
        server.order(fault, 0)
        request = server.complete_in_background(tokens=4)
        server.struck()

        diagnosis = says(server, f"{culprit} was seen in stuck_in_user_code (faults.py")

        assert gist(diagnosis) == [(verdict, [culprit])]
        assert words in diagnosis["findings"][0]["summary"]
        server.status_becomes("hung")
        assert server.get("/health/vllm").status_code == 503
        assert server.metric("hangs_total") == [hangs + 1]
        [*_, event] = (json.loads(line) for line in server.log.splitlines() if '"status_changed"' in line)
        assert (event["previous"], event["status"], event["verdict"]) == ("degraded", "hung", verdict)
        undo(server, request)

    def test_a_stopped_api_server(self, server):
        pid = by_name(server.diagnose())["frontend0"]["pid"]
        os.kill(pid, signal.SIGSTOP)
        try:
            assert gist(says(server, "it is stopped by a signal")) == [("frontend_stalled", ["frontend0"])]
            server.status_becomes("hung")
        finally:
            os.kill(pid, signal.SIGCONT)

    def test_a_stalled_rank_is_reported_with_its_rpc_and_its_frame(self, server):
        server.order("stuck_in_step", 1)
        request = server.complete_in_background(tokens=4)

        diagnosis = says(server, "rank1 was seen in stuck_in_user_code (faults.py")

        assert gist(diagnosis) == [("rank_stalled", ["rank1"])]
        assert diagnosis["findings"][0]["summary"].endswith("during the RPC execute_model.")
        undo(server, request)

    def test_one_lost_request_is_named_among_others_and_is_no_hang_alone(self, server):
        server.complete_in_background("w9 " * 40, request_id="gone", kv_transfer_params={"lost": True})

        diagnosis = server.until(lambda: server.complete() and (found := server.diagnose())["findings"] and found)

        assert gist(diagnosis) == [("request_stalled", ["engine0"])]
        [request] = diagnosis["findings"][0]["requests"]
        assert (request["state"], request["kv_connector"]) == ("WAITING_FOR_REMOTE_KVS", "LostKV")
        assert "gone" in request["id"]
        assert request["age_seconds"] >= request["still_seconds"] >= QUICK["stall_seconds"]
        time.sleep(LONGER_THAN_A_HANG)
        assert (server.diagnose()["status"], gist(server.diagnose())) == ("degraded", gist(diagnosis))
        assert [event["status"] for event in server.incidents()[0]["events"]] == ["degraded"]

        for word in ("w10 ", "w11 ", "w12 "):
            server.complete_in_background(word * 40, kv_transfer_params={"lost": True})
        assert gist(server.status_becomes("hung")) == gist(diagnosis)
        server.complete()
        server.status_becomes("degraded")

        server.cancel()
        time.sleep(QUICK["stall_seconds"])
        assert "when its client gave up" in server.diagnose()["findings"][0]["summary"]
        server.complete_in_background(tokens=4, kv_transfer_params={"lost": False}).text()
        server.status_becomes("healthy")

    def test_a_scheduler_that_only_preempts(self, server):
        server.order("thrash", 0)
        request = server.complete_in_background("w7 " * 200, tokens=4)

        assert gist(says(server, "only preempted and recomputed")) == [("engine_stalled", ["engine0"])]
        server.status_becomes("hung")
        undo(server, request)


@pytest.mark.thorough
def test_a_dead_coordinator_of_replicas_in_lockstep(tmp_path):
    with Server(tmp_path, DP, "moe", **QUICK) as server:
        server.complete()
        server.await_idle()
        pid = by_name(server.status_becomes("healthy"))["coordinator0"]["pid"]
        os.kill(pid, signal.SIGSTOP)
        assert gist(says(server, "has been stopped")) == [("frontend_stalled", ["coordinator0"])]
        os.kill(pid, signal.SIGCONT)
        server.status_becomes("healthy")

        os.kill(pid, signal.SIGKILL)
        server.complete_in_background()

        diagnosis = server.status_becomes("hung")
        assert gist(diagnosis) == [("frontend_stalled", ["coordinator0"])]
        assert not by_name(diagnosis)["coordinator0"]["alive"]
        assert diagnosis["deployments"][0]["replicas"] == {"0": "hung", "1": "hung"}


@pytest.mark.thorough
def test_independent_replicas_behind_two_api_servers_are_judged_apart(tmp_path):
    flags = ["-dp", "2", "--api-server-count", "2", *EAGER, *ON_CPU_RUNNER]
    with Server(tmp_path, flags, faults=True, **QUICK) as server:
        servers = server.until(
            lambda: (
                len(found := [p for p in server.diagnose()["processes"] if "accept" in p["hand_overs"]]) == 2 and found
            )
        )
        server.order("block_input", 1)
        request = server.complete_in_background(tokens=4, replica=1)

        [finding] = server.status_becomes("hung")["findings"]

        assert (finding["culprits"], "This holds up only replica 1." in finding["summary"]) == (["engine1"], True)
        assert server.complete(replica=0)
        answers = [server.get(f"/health/vllm?replica={number}") for number in range(3)]
        assert [(each.status_code, each.json()["status"]) for each in answers] == [
            (200, "healthy"),
            (503, "hung"),
            (404, "unknown"),
        ]
        undo(server, request)

        os.kill(servers[0]["pid"], signal.SIGSTOP)
        assert gist(says(server, "1 other API server still serves")) == [("frontend_stalled", [servers[0]["name"]])]
        time.sleep(LONGER_THAN_A_HANG)
        assert server.diagnose()["status"] == "degraded"
        assert server.complete()
