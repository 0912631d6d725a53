"""Two ranks whose hosts run ahead of their devices. Each test runs on a real GPU if there is one, and on a stand-in."""

import pytest

from tests.processes import by_name, ranks

pytestmark = pytest.mark.slow


EAGER, GRAPH = "eager+gather", "graph+gather"
USUAL = [GRAPH] * 3


def gist(finding):
    return finding["verdict"], finding["confidence"], finding["culprits"]


def test_eager_graph_and_mixed_runs_are_healthy(run, device):
    plan = [EAGER, GRAPH, [EAGER, GRAPH], [GRAPH, EAGER], f"{GRAPH}+async", [f"{EAGER}+async", f"{GRAPH}+async"]] * 5
    sidecar = run(device, plan)
    sidecar.until(sidecar.finished)

    # The warm-up's five count, and what was only captured does not.
    diagnosis = sidecar.diagnosis_when(lambda d: [each["collectives"]["tp"] for each in ranks(d)] == [5 + 5 * 30] * 2)
    assert (diagnosis["status"], diagnosis["blind_spots"], sidecar.incidents()) == ("healthy", [], [])
    sidecar.until(lambda: sidecar.metric("device_lag") == [0, 0])
    assert [each["device_marks"]["finished"] for each in ranks(sidecar.diagnose())] == [2 * 30] * 2


def test_a_skipped_collective(run, device):
    finding = run(device, [*USUAL, [GRAPH, "short+gather"]]).first_finding()

    assert gist(finding) == ("collective_mismatch", "proved", ["rank1"])
    assert finding["divergence"]["number"] == 5 + 3 * 5 + 4


def test_a_skipped_replay(run, device):
    sidecar = run(device, [*USUAL, ["gather", GRAPH]])

    finding = sidecar.first_finding()
    assert gist(finding) == ("collective_mismatch", "proved", ["rank0"])
    [replayed] = [side for side in finding["divergence"]["sides"] if side["processes"] == ["rank1"]]
    assert (replayed["kind"], bool(replayed["call_site"])) == ("all_reduce", True)
    marks = by_name(sidecar.status_becomes("hung"))["rank1"]["device_marks"]
    assert marks["finished"] == marks["issued"] - 1


def test_a_skipped_replay_that_no_other_collective_follows(run, device):
    sidecar = run(device, ["graph"] * 3 + [["graph", "nothing"], ["graph", "nothing"]])

    assert gist(sidecar.first_finding()) == ("step_skew", "proved", ["rank1"])


def test_a_different_graph(run, device):
    finding = run(device, [*USUAL, [GRAPH, "other_graph+gather"]]).first_finding()

    assert gist(finding) == ("collective_mismatch", "proved", ["rank1"])
    assert "128 x float32" in finding["summary"]


def test_a_long_kernel_under_async_scheduling_is_suspected_and_clears(run, device):
    sidecar = run(device, [*USUAL, f"long_kernel+{GRAPH}+async", f"{GRAPH}+async", f"{GRAPH}+async"])

    assert gist(sidecar.first_finding()) == ("device_stalled", "suspected", ["rank0", "rank1"])
    sidecar.until(sidecar.finished)
    sidecar.status_becomes("healthy")
    assert [(each["verdict"], bool(each["closed"])) for each in sidecar.incidents()] == [("device_stalled", True)]


def test_a_stuck_kernel_on_a_single_gpu(run, device):
    sidecar = run(device, ["nothing", "long_kernel+async"], ranks=1)

    assert gist(sidecar.first_finding()) == ("device_stalled", "suspected", ["rank0"])


def test_a_gpu_that_waits_for_a_sleeping_peer_is_not_blamed(run, device):
    assert gist(run(device, [*USUAL, [GRAPH, "asleep"]]).first_finding()) == ("rank_stalled", "suspected", ["rank1"])


def test_without_marks_all_else_works(run, device):
    sidecar = run(device, [*USUAL, ["gather", GRAPH]], journals="/var/tmp")

    assert gist(sidecar.first_finding()) == ("collective_mismatch", "proved", ["rank0"])
    assert any("must be on a tmpfs" in spot for spot in sidecar.diagnose()["blind_spots"])
