"""The Compose files on a real Docker engine, with real vLLM, Prometheus and Alertmanager."""

import contextlib
import time

import pytest

from tests.deploy.docker_engine import NEEDS_AN_ENGINE, with_a_pager
from tests.support.processes import ROOT, has_evidence, ranks
from tests.vllm.compose_stack import Stack
from tests.vllm.environments import CURRENT
from tests.vllm.servers import START_SECONDS

pytestmark = [pytest.mark.release(CURRENT), *NEEDS_AN_ENGINE]

DOCKER = ROOT / "docker"


@pytest.fixture
def compose(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Stack(stack, tmp_path)


def test_an_outage_is_one_page_through_a_kill_a_restart_that_hangs_and_one_that_serves(compose, tmp_path):
    own = compose.write({"vllm": compose.vllm | {"deploy": None}, **with_a_pager(tmp_path)})
    settings = {"STALLSCOPE_ON_HANG": "terminate", "STALLSCOPE_HANG_SECONDS": "20", "STALLSCOPE_DEPLOYMENT": "tiny"}
    settings["STALLSCOPE_PAGE_URL"] = "http://node.example:9828"
    compose.up(DOCKER / "compose.yaml", DOCKER / "privileges.yaml", own, **settings)
    project = compose.project
    compose.until(compose.completes, START_SECONDS)
    compose.until(lambda: compose.engine.query("stallscope_ready == 1"))
    assert compose.engine.request("GET", "http://localhost:9828/diagnose").status_code == 401

    compose.hang()
    compose.faults.order("no_rendezvous", 1)

    [alert] = compose.until(project.pages)[0]["alerts"]
    [incident] = compose.get("/incidents")["incidents"]
    assert alert["annotations"]["summary"] == "tiny: collective_mismatch (proved), culprit rank1"
    assert alert["annotations"]["incident_url"] == f"http://node.example:9828/?incident={incident['id']}"
    compose.until(lambda: compose.engine.query("stallscope_terminations_total{result='ended'} == 1"))
    project.run("stop", "stallscope")
    time.sleep(12)
    project.run("start", "stallscope")
    compose.diagnosis_when(lambda found: "startup_stalled" in str(found["findings"]), START_SECONDS)
    compose.until(lambda: len(compose.engine.query("stallscope_outage_timestamp_seconds")) == 2)

    project.run("restart", "--timeout=1", "vllm")

    def has_paged_once_until_it_serves():
        pages = project.pages()
        if compose.completes():
            return True
        assert len(pages) == 1, pages
        return False

    compose.until(has_paged_once_until_it_serves, START_SECONDS)
    compose.until(lambda: len(project.pages()) > 1)
    assert [(page["status"], len(page["alerts"])) for page in project.pages()] == [("firing", 1), ("resolved", 1)]
    assert len(compose.engine.query("count_over_time(ALERTS{alertstate='firing'}[1h])")) == 1
    assert [stored["id"] for stored in compose.get("/incidents")["incidents"]] == [incident["id"]]


def test_the_overlay_on_a_service_with_its_own_pythonpath_and_user(compose):
    service = {"image": "vllm/vllm-openai:v0.35.0", "user": "2000:0", "shm_size": "1g", "pid": "host"}
    service |= {"ports": ["127.0.0.1:8000:8000"], **compose.vllm}
    service["environment"]["VLLM_PLUGINS"] = "nogpu0,nogpu1,faults"
    settings = {"STALLSCOPE_HOME": str(ROOT), "STALLSCOPE_ON_HANG": "terminate"}
    compose.up(compose.write({"vllm": service}), DOCKER / "overlay.yaml", **settings)
    project = compose.project
    compose.until(compose.completes, START_SECONDS)
    compose.diagnosis_when(lambda found: found["status"] == "healthy")

    compose.hang()

    diagnosis = compose.diagnosis_when(has_evidence)
    assert diagnosis["findings"][0]["culprits"] == ["rank1"]
    assert {(rank["stack_source"], rank["hot_path"]) for rank in ranks(diagnosis)} == {("probe", "compiled")}
    # It has no privilege to kill, and must not claim a kill.
    compose.until(lambda: 'result="refused_unprivileged"} 1' in compose.get("/metrics"))
    assert 'result="ended"} 0' in compose.get("/metrics")
    assert [stored["terminated"] for stored in compose.get("/incidents")["incidents"]] == [None]

    project.command.append(f"--file={DOCKER / 'privileges.yaml'}")
    project.run("exec", "stallscope", "rm", "-r", "/var/lib/stallscope/incidents")  # so that evidence is taken anew
    project.run("up", "--detach", "stallscope", STALLSCOPE_ON_HANG="report")

    compose.diagnosis_when(lambda found: ranks(found) and all(rank["native_stack"] for rank in ranks(found)))
    doctor = project.run("exec", "stallscope", "stallscope", "doctor", check=False)
    assert ("FAIL" in doctor, "ok   native" in doctor) == (False, True), doctor
