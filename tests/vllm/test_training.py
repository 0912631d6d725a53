"""Real vLLM in a training loop, and while it compiles. What shows work is no incident, and what does not is found."""

import time

import pytest

from tests.support.processes import by_name, free_port
from tests.vllm.checks import gist, says, undo
from tests.vllm.environments import CURRENT
from tests.vllm.servers import DEV_MODE, TRAINABLE, Server
from tests.vllm.trainer import Trainer

pytestmark = pytest.mark.release(CURRENT)

QUICK = {"stall_seconds": 3, "hang_seconds": 4}
LONGER_THAN_A_HANG = 7


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("training"), TRAINABLE, variables=DEV_MODE, faults=True, **QUICK) as server:
        server.complete()
        with Trainer(server) as server.trainer:
            yield server


@pytest.fixture
def server(shared):
    shared.cancel()
    shared.status_becomes("healthy")
    return shared


@pytest.fixture
def no_incident(server):
    before = len(server.incidents())
    yield
    assert server.complete()
    assert server.incidents()[: len(server.incidents()) - before] == []


def phase_becomes(server, phase):
    return server.diagnosis_when(lambda each: each["deployments"][0]["phase"] == phase)


def test_a_long_rpc_that_works_is_a_phase_though_requests_wait(server, no_incident):
    running = server.complete_in_background(tokens=100)
    rpc = server.rpc("checksum_weights", LONGER_THAN_A_HANG)

    diagnosis = server.diagnosis_when(lambda now: by_name(now)["rank1"]["phase"] == "rpc:checksum_weights")
    waiting = server.complete_in_background(tokens=4)

    assert diagnosis["deployments"][0]["phase"] == "rpc:checksum_weights"
    assert rpc.answer()
    assert running.text()
    assert waiting.text()
    phase_becomes(server, "serving")


def test_a_loop_of_sleep_sync_and_wake_up(server, no_incident):
    for _ in range(5):
        server.trainer.take_turn()
        assert server.complete()
    server.post("/sleep?level=1").answer()
    phase_becomes(server, "sleeping")
    server.post("/wake_up").answer()
    phase_becomes(server, "serving")


def test_a_pause_that_keeps_its_requests(server, no_incident):
    kept = server.complete_in_background(tokens=150)
    server.diagnosis_when(lambda each: by_name(each)["engine0"]["requests"])
    server.post("/pause?mode=keep&clear_cache=false").answer()
    new = server.complete_in_background(tokens=4)

    phase_becomes(server, "paused")
    time.sleep(LONGER_THAN_A_HANG)
    server.post("/resume").answer()

    assert kept.text()
    assert new.text()


@pytest.mark.parametrize("asleep", [False, True], ids=["awake", "asleep"])
def test_a_trainer_that_does_not_come(server, asleep):
    if asleep:
        server.post("/sleep?level=1").answer()
    rpc = server.rpc("meet_trainer", port := free_port())

    diagnosis = says(server, "during the RPC meet_trainer")

    assert gist(diagnosis) == [("outside_wait", [])]
    assert diagnosis["findings"][0]["waiting"] == ["rank0", "rank1", "engine0"]
    server.trainer.tell("meet", port)
    assert rpc.answer() == {"results": ["hello", "hello"]}
    if asleep:
        server.post("/wake_up").answer()
    server.status_becomes("healthy")


def test_a_trainer_that_stalls_in_a_sync(server):
    server.trainer.sync()
    rpc = server.rpc("receive_weights")

    assert gist(says(server, "in broadcast")) == [("outside_wait", [])]
    assert gist(server.status_becomes("hung")) == [("outside_wait", [])]
    assert server.from_journals()[1]["findings"][0]["verdict"] == "outside_wait"
    server.trainer.tell("send")
    assert rpc.answer()
    server.status_becomes("healthy")


def test_a_rank_that_is_stuck_in_a_sync_is_still_the_culprit(server):
    server.order("stuck_in_sync", 1)
    server.trainer.tell("send")
    rpc = server.rpc("receive_weights")

    diagnosis = says(server, "rank1 was seen in stuck_in_user_code")

    assert gist(diagnosis) == [("rank_stalled", ["rank1"])]
    assert "during the RPC receive_weights" in diagnosis["findings"][0]["summary"]
    assert gist(server.from_journals()[1]) == gist(diagnosis)
    (server.folder / "struck").unlink()
    assert rpc.answer()


@pytest.mark.needs("g++")
@pytest.mark.thorough
def test_a_cold_compile_in_a_step_is_a_phase(server, no_incident):
    server.order("torch_compile", 1)
    request = server.complete_in_background(tokens=4)

    processes = by_name(phase_becomes(server, "compiling"))

    assert (processes["rank0"]["phase"], processes["rank1"]["phase"]) == ("serving", "compiling")
    assert request.text()
    assert time.time() - server.struck() > QUICK["stall_seconds"]


def test_a_rank_that_waits_on_a_dead_compilers_lock(server):
    server.order("dead_compiler", 1)
    request = server.complete_in_background(tokens=4)

    assert gist(says(server, "a stale lock file")) == [("rank_stalled", ["rank1"])]
    server.status_becomes("hung")
    undo(server, request)
