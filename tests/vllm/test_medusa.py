"""medusa-tp, and the V0 engine."""

import pytest

from tests.support.processes import by_name, stallscope
from tests.vllm.known_bugs import SERVE_SMALL, assert_no_incident, diagnosis_of_hang, medusa, on, patch_states
from tests.vllm.servers import Server

ON_V0 = on("0.6.3.post1", "0.9.2")


@ON_V0
def test_without_its_patch_the_bug_is_named(tmp_path, release):
    with medusa(tmp_path, release, tp=2, patches="off") as job:
        diagnosis = diagnosis_of_hang(job)
        assert job.from_stacks() == (1, "collective_mismatch", ["rank0"], "medusa-tp")

    finding = diagnosis["findings"][0]
    assert (finding["verdict"], finding["confidence"]) == ("collective_mismatch", "proved")
    assert (finding["known_bug"], finding["culprits"]) == ("medusa-tp", ["rank0"])
    assert "patch for it is off" in finding["advice"]
    driver = by_name(diagnosis)["rank0"]
    assert sorted(driver["roles"]) == ["engine", "frontend", "worker"]
    assert any(frame["file"].endswith("medusa.py") for frame in driver["stack"])
    assert len(driver["scheduler_output"]["num_scheduled_tokens"]) == 2


@ON_V0
def test_patched_it_gives_the_tokens_and_drafts_of_one_rank(tmp_path, release):
    with medusa(tmp_path / "one", release, tp=1) as job:
        expected = job.result()
        assert patch_states(assert_no_incident(job)) == {}
    assert len({str(draft) for draft in expected["drafts"]}) > 4

    with medusa(tmp_path, release, tp=2) as job:
        assert job.result() == expected
        assert patch_states(assert_no_incident(job)) == {"medusa-tp": "applied"}
        assert job.metric("patch", id="medusa-tp", state="applied") == [1]
        assert "in llama: applied" in stallscope("patches", env=job.env).stdout
        assert job.log.count("applied the patch medusa-tp") == 2  # once by each rank
        assert job.finish() == 0
        assert job.from_journals()[1]["findings"] == job.stored_incidents() == []


@ON_V0
@pytest.mark.thorough
def test_a_v0_server_is_healthy_through_traffic_and_a_stop(tmp_path, release):
    with Server(tmp_path, ["-tp", "2", "--disable-custom-all-reduce", *SERVE_SMALL], release=release) as server:
        requests = [server.complete_in_background(tokens=tokens) for tokens in (30, 5, 12)]
        assert [len(request.text().split()) for request in requests] == [30, 5, 12]
        server.await_idle()
        processes = by_name(assert_no_incident(server))
        assert processes["rank0"]["collectives"] == processes["rank1"]["collectives"]
        assert processes["rank0"]["steps"] == processes["rank1"]["steps"]
        server.stop()
        assert server.from_journals()[1]["findings"] == server.stored_incidents() == []
