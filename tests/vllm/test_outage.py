"""What a load balancer and a pager are told through two faults, a stop, a restart and a kill of everything."""

import contextlib
import json
import os
import signal

import httpx
import pytest

from tests.support.processes import answers, free_port, has_evidence, stallscope
from tests.vllm.checks import verdict_of
from tests.vllm.environments import CURRENT
from tests.vllm.servers import START_SECONDS, TP, Server

pytestmark = [pytest.mark.release(CURRENT), pytest.mark.thorough]


def await_ready(server):
    server.until(lambda: server.get("/ready").status_code == 200, START_SECONDS)
    assert answers(f"{server.vllm_url}/health"), "it was ready before vLLM listened"


def test_an_outage_lasts_until_vllm_serves_again(tmp_path):
    settings = {"faults": True, "waits": False, "port": free_port()}
    variables = {"STALLSCOPE_DEPLOYMENT": "tiny"}
    with Server(tmp_path, TP, variables=variables, **settings) as server:
        await_ready(server)
        server.complete()
        server.order("wrong_dtype", 1, after=7)
        server.complete(tokens=20)
        server.diagnosis_when(lambda diagnosis: has_evidence(diagnosis) and diagnosis["findings"][0]["outlived"])
        assert server.get("/ready").json() == {"ready": False, "status": "degraded"}

        server.order("skip_gather", 0, after=3)
        server.complete_in_background()
        hang, *_, earlier = server.status_becomes("hung")["findings"]
        assert (verdict_of(hang), earlier["culprits"]) == (("collective_mismatch", "proved", ["rank0"]), ["rank1"])
        assert hang["incident"] != earlier["incident"]
        on_the_node = json.loads(stallscope("diagnose", "--json", env=server.env).stdout)
        assert on_the_node["findings"][0]["incident"] == hang["incident"]

        server.cancel()
        server.process.send_signal(signal.SIGTERM)
        with contextlib.suppress(httpx.TransportError):
            server.until(lambda: server.get("/ready").status_code != 503 and pytest.fail("it was ready again"), 90)
        server.wait()

    (tmp_path / "order").unlink(missing_ok=True)
    with Server(tmp_path, TP, variables=variables, **settings) as server:
        assert server.metric("outage") == [1]
        await_ready(server)
        server.until(lambda: server.metric("outage") == [0])
        [outage] = (incident for incident in server.incidents() if incident["id"] == hang["incident"])
        assert [event["event"] for event in outage["events"][-2:]] == ["restarted", "incident_closed"]

        for pid in [process["pid"] for process in server.diagnose()["processes"]]:
            os.kill(pid, signal.SIGKILL)
        server.wait()

    *_, crash = sorted(server.stored_incidents(), key=lambda incident: incident["opened"])
    assert verdict_of(crash["diagnosis"]["findings"][0]) == ("rank_failed", "proved", [])
    assert "died together" in crash["summary"]
