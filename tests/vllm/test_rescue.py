"""STALLSCOPE_ON_HANG=rescue, judged by what vLLM's clients get."""

import os
import signal

import pytest

from stallscope.cli import probe_folder
from tests.support.processes import HTTP, Job, Sidecar, answers, free_port, until
from tests.vllm import environments
from tests.vllm.environments import CURRENT
from tests.vllm.known_bugs import SERVE_SMALL, on
from tests.vllm.rescued import CHAT_TEMPLATE, DENSE_DP, KUBELET, Rescued
from tests.vllm.servers import DEV_MODE, TP_ASYNC, BareServer, Server

LONG = 400


def test_one_replica_is_routed_around_taken_back_and_killed_and_then_the_last_one_hangs(tmp_path):
    lose_replicas_one_by_one(tmp_path, CURRENT, DENSE_DP)


@on("0.27.1+cpu", "0.36.0")
def test_other_releases_keep_their_replicas_too(tmp_path, release):
    lose_replicas_one_by_one(tmp_path, release, DENSE_DP)


def lose_replicas_one_by_one(folder, release, flags):
    variables = {"TORCHDYNAMO_DISABLE": "1", **DEV_MODE}
    flags = [*flags, *CHAT_TEMPLATE, "--api-server-count", 1]
    with Rescued(folder, flags, release, variables=variables, hang_seconds=12) as server:
        reference, short = server.ask(LONG, 0).whole(), server.ask(8, 1).whole()
        without_eos = server.ask(LONG, 0, min_tokens=LONG).whole()
        assert len(set(reference.split())) > 20  # so a token that is lost or repeated would show

        plain, penalised = server.ask(LONG, 1, min_tokens=LONG), server.ask(LONG, 1, frequency_penalty=0.5)
        streamed = server.ask(LONG, 1, stream=True, stream_options={"include_usage": True}).begun()
        seeded = server.ask(LONG, 1, stream=True, temperature=1, seed=7).begun()
        several = server.ask(LONG, 1, stream=True, temperature=1, n=2).begun()
        server.order("stuck_in_sampling", 0, after=5, replica=1)
        server.struck()
        not_begun = server.ask(8, 1, stream=True, seed=7)

        assert not_begun.whole() == short
        penalised.assert_refused()
        seeded.assert_cut_short()
        several.assert_cut_short()
        assert [server.ask(8, replica).whole() for replica in (None, 1, None)] == [short] * 3
        assert (server.diagnose()["status"], server.get("/ready").status_code, server.health()) == (
            "degraded",
            200,
            200,
        )
        assert server.get("/ready?replica=1").status_code == 503

        (folder / "struck").unlink()  # now, since the long answers may outlast the time until it would be killed
        assert (plain.whole(), streamed.whole()) == (without_eos, reference)
        assert (streamed.usage["prompt_tokens"], streamed.usage["completion_tokens"]) == (3, LONG)
        server.diagnosis_when(
            lambda now: now["status"] == "healthy" and not any(p["requests"] for p in now["processes"])
        )
        server.until(lambda: serves(server, 1, short))
        server.until(lambda: "incident_closed" in server.events())
        assert (server.events()["requests_moved"], server.events()["requests_failed"]) == (3, 4)

        victims = server.processes()
        streamed = server.ask(LONG, 0, stream=True, messages=[{"role": "user", "content": "w5 w6 w7"}]).begun()
        os.kill(victims["rank0"]["pid"], signal.SIGSTOP)
        call_to_both = HTTP.post(f"{server.vllm_url}/collective_rpc", json={"method": "check_health"}, timeout=60)
        assert call_to_both.status_code == 500
        assert streamed.whole() == reference
        after = server.diagnosis_when(lambda now: now["deployments"][0]["lost_replicas"] and not now["findings"], 60)
        assert (after["status"], after["ready"], after["deployments"][0]["lost_replicas"]) == ("degraded", True, [0])
        server.until(lambda: server.metric("terminations_total", result="replica_killed") == [1])
        server.until(lambda: "is gone, and the other replicas serve on" in server.log)
        assert [server.ask(8, replica).whole() for replica in (None, 0, None)] == [short] * 3
        assert server.metric("replicas", state="usable") == server.metric("replicas", state="lost") == [1]
        assert server.metric("outage") == server.metric("hangs_total") == [0]
        assert HTTP.get(f"{server.vllm_url}/health_generate").status_code in (200, 404)
        server.until(lambda: {"replica_killed", "incident_closed"} <= server.events(1).keys())

        os.kill(victims["rank1"]["pid"], signal.SIGSTOP)
        waiting = server.ask(stream=True)
        server.until(lambda: server.health() == 503)
        assert (server.health(**KUBELET), server.health("?readiness", **KUBELET)) == (200, 503)
        waiting.assert_refused()
        assert server.health(**KUBELET) == 503
        server.ask().assert_refused()
        assert server.wait() == 1
        assert {"requests_failed", "terminating"} <= server.events(2).keys()
        assert len(server.stored_incidents()) == 3


def serves(server, replica, expected):
    def steps():
        return server.processes()[f"rank{replica}"]["steps"]["real"]

    before = steps()
    assert server.ask(8, replica).whole() == expected
    return server.ask(200, 1 - replica).whole() and steps() > before


@pytest.mark.thorough
@pytest.mark.parametrize("streams", [False, True])
def test_an_answer_that_ends_in_the_step_of_a_skipped_gather_is_not_passed_on(tmp_path, streams):
    with Rescued(tmp_path, TP_ASYNC) as server:
        assert server.ask(4).whole()

        server.order("skip_gather", 0, after=3)
        answer = server.ask(4, stream=streams)

        answer.assert_cut_short() if streams else answer.assert_refused()
        server.ask().assert_refused()
        assert server.wait() == 1
        assert server.events()["wrong_answers_stopped"] == 1


@pytest.mark.thorough
def test_requests_get_the_same_error_when_vllm_notices_a_crash_first(tmp_path):
    with Rescued(tmp_path, TP_ASYNC) as server:
        assert server.ask(4).whole()

        server.order("stuck_in_step", 1)
        waiting = [server.ask(4, stream=streams) for streams in (True, False)]
        server.status_becomes("degraded")
        victims = [server.processes()[name]["pid"] for name in ("engine0", "rank0", "rank1")]

        server.process.send_signal(signal.SIGSTOP)  # the sidecar, whose last order still holds
        for pid in victims:
            os.kill(pid, signal.SIGKILL)

        for answer in waiting:
            answer.assert_refused()
        server.process.send_signal(signal.SIGCONT)


@pytest.mark.thorough
def test_ranks_that_serve_on_after_a_mismatch_give_no_answer_and_are_killed(tmp_path):
    with Rescued(tmp_path, TP_ASYNC) as server:
        assert server.ask(4).whole()

        server.order("wrong_dtype", 1)

        server.ask(4).assert_refused()
        assert server.wait() == 1
        assert {"wrong_answers_stopped", "terminating"} <= server.events().keys()


@pytest.mark.thorough
@pytest.mark.parametrize("fault", ["skip_gather", "sigkill", "raise"])
def test_several_api_servers_outlive_a_replica_whose_ranks_go_wrong(tmp_path, fault):
    with Rescued(tmp_path, [*DENSE_DP, "-tp", 2, "--api-server-count", 2], stall_seconds=5) as server:
        reference, short = server.ask(100, 0).whole(), server.ask(8, 1).whole()
        spared = server.ask(100, 0, stream=True)

        server.order(fault, 0, after=40, replica=1)
        hit = server.ask(100, 1, stream=True)

        # After an exception, a token of the step before it may still arrive, and counts as suspect.
        if fault == "skip_gather" or (fault == "raise" and hit.ended().error):
            hit.assert_cut_short()
        else:
            assert hit.whole() == reference
        assert spared.whole() == reference
        server.diagnosis_when(lambda now: now["deployments"][0]["lost_replicas"] == [1] and not now["findings"])
        server.until(lambda: "is gone, and the other replicas serve on" in server.log)
        assert {server.ask(8, replica).whole() for replica in (None, 1) * 8} == {short}
        assert server.ask(300).whole().startswith(reference)
        assert (server.diagnose()["status"], server.health(), len(server.incidents())) == ("degraded", 200, 1)
        assert server.from_journals()[1]["status"] == "degraded"
        server.stop()
        assert len(server.stored_incidents()) == 1


@on("0.11.0")
@pytest.mark.thorough
def test_an_older_release_frees_its_clients_but_keeps_no_single_replica(tmp_path, release):
    with Rescued(tmp_path, ["-dp", 2, *SERVE_SMALL], release, faults=False) as server:
        assert "rescue cannot keep single replicas, since this release's code does not fit" in server.log
        assert server.ask().whole()

        os.kill(server.processes()["rank1"]["pid"], signal.SIGSTOP)

        server.ask(stream=True, replica=1).assert_refused()
        assert server.wait() == 1


@pytest.mark.thorough
def test_a_sidecar_that_dies_drains_nothing(tmp_path):
    probe_folder.write(tmp_path / "probe")
    variables = {"STALLSCOPE_DIR": tmp_path / "journals", "STALLSCOPE_ON_HANG": "rescue", "FAULT_FOLDER": tmp_path}
    variables["PYTHONPATH"] = f"{environments.HERE / 'plugins'}:{tmp_path / 'probe'}"
    with (
        BareServer(tmp_path / "vllm", TP_ASYNC, variables=variables) as server,
        Sidecar(tmp_path, on_hang="rescue", canary_url=server.vllm_url, stall_seconds=2) as sidecar,
    ):
        server.folder, reference = tmp_path, server.complete()
        server.order("stuck_in_step", 1)
        waiting = server.complete_in_background(tokens=8)
        sidecar.until(lambda: not answers(f"{server.vllm_url}/health"))

        sidecar.kill()

        until(lambda: answers(f"{server.vllm_url}/health"))
        (tmp_path / "struck").unlink()
        assert waiting.text() == server.complete() == reference


@pytest.mark.thorough
def test_with_the_rust_front_end_it_says_that_it_falls_back(tmp_path):
    rescue = {"on_hang": "rescue", "canary_url": f"http://127.0.0.1:{(port := free_port())}", "vllm_port": port}
    with Server(tmp_path, TP_ASYNC, variables={"VLLM_USE_RUST_FRONTEND": "1"}, faults=True, **rescue) as server:
        assert "falls back to terminate-confirmed, since the Rust front end loads no probe" in server.log
        server.until(lambda: "no API server of it takes orders" in server.log)

        server.order("skip_gather", 0)
        server.complete_in_background(tokens=1)

        server.until(lambda: server.stored_incidents() and server.stored_incidents()[0]["terminated"])


@pytest.mark.thorough
def test_vllm_preload_gets_no_journal_and_so_is_never_judged_or_killed(tmp_path):
    """Its daemons need a GPU. It makes its config first, which is when a front end gets its journal."""
    probe_folder.write(tmp_path / "probe")
    env = {**environments.variables(CURRENT), "STALLSCOPE_DIR": str(tmp_path / "journals")}
    env["PYTHONPATH"] += f":{tmp_path / 'probe'}"

    with Job(["vllm", "preload", "--model", environments.models() / "llama"], tmp_path / "log", env) as job:
        job.wait()

    assert "does not support CUDA IPC" in job.log
    assert not (tmp_path / "journals").exists()
