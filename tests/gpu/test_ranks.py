"""Ranks whose hosts run ahead of their devices, under a sidecar: on a stand-in, and on a real GPU if there is one."""

import tempfile

import pytest

from tests.gpu.ranks.steps import Step
from tests.support.processes import by_name, ranks
from tests.vllm.environments import CURRENT

pytestmark = pytest.mark.slow
ON_THE_STAND_IN = pytest.mark.release(CURRENT)

EAGER, GRAPH, SKIPPED = Step(), Step("graph"), Step("skipped")
AHEAD = Step("graph", runs_ahead=True)
USUAL = [GRAPH] * 3
WARM_UP = 4


def gist(finding):
    return finding["verdict"], finding["confidence"], finding["culprits"]


def test_eager_graph_and_mixed_runs_are_healthy(watched, device):
    sidecar = watched(device, [EAGER, GRAPH, (EAGER, GRAPH), (GRAPH, EAGER), AHEAD, (Step(runs_ahead=True), AHEAD)] * 5)
    sidecar.until(sidecar.run.is_done)

    # The warm-up counts, and what was only captured does not.
    issued = [WARM_UP + 5 * 30] * 2
    diagnosis = sidecar.diagnosis_when(lambda d: [each["collectives"]["tp"] for each in ranks(d)] == issued)
    assert (diagnosis["status"], diagnosis["blind_spots"], sidecar.incidents()) == ("healthy", [], [])
    sidecar.until(lambda: sidecar.metric("device_lag") == [0, 0])
    assert [each["device_marks"]["finished"] for each in ranks(sidecar.diagnose())] == [3 * 30] * 2


def test_a_skipped_collective(watched, device):
    finding = watched(device, [*USUAL, (GRAPH, Step(layers=3))]).first_finding()

    assert gist(finding) == ("collective_mismatch", "proved", ["rank1"])
    assert finding["divergence"]["number"] == WARM_UP + 3 * 5 + 4


def test_a_skipped_replay(watched, device):
    sidecar = watched(device, [*USUAL, (SKIPPED, GRAPH)])

    finding = sidecar.first_finding()
    assert gist(finding) == ("collective_mismatch", "proved", ["rank0"])
    [replayed] = [side for side in finding["divergence"]["sides"] if side["processes"] == ["rank1"]]
    assert (replayed["kind"], [each["function"] for each in replayed["call_site"]]) == (
        "all_reduce",
        ["row_parallel", "block"],
    )
    marks = by_name(sidecar.status_becomes("hung"))["rank1"]["device_marks"]
    assert marks["finished"] < marks["issued"]


def test_a_skipped_replay_that_no_other_collective_follows(watched, device):
    graph, nothing = Step("graph", gathers=False), Step("skipped", gathers=False)

    sidecar = watched(device, [graph] * 3 + [(graph, nothing)] * 2)

    assert gist(sidecar.first_finding()) == ("step_skew", "proved", ["rank1"])


def test_a_different_graph(watched, device):
    finding = watched(device, [*USUAL, (GRAPH, Step("graph", 16))]).first_finding()

    assert gist(finding)[:2] == ("collective_mismatch", "proved")
    assert "rank1 issues all-reduce (256 x float32, SUM, over pynccl)" in finding["summary"]


def test_a_long_kernel_under_async_scheduling_is_suspected_and_clears(watched, device):
    sidecar = watched(device, [*USUAL, AHEAD._replace(kernel_seconds=4), AHEAD, AHEAD])

    assert gist(sidecar.first_finding()) == ("device_stalled", "suspected", ["rank0", "rank1"])
    sidecar.until(sidecar.run.is_done)
    sidecar.status_becomes("healthy")
    assert [(each["verdict"], bool(each["closed"])) for each in sidecar.incidents()] == [("device_stalled", True)]


def test_a_stuck_kernel_on_a_single_gpu(watched, device):
    sidecar = watched(device, [EAGER, Step(kernel_seconds=20, runs_ahead=True)], layout="single")

    assert gist(sidecar.first_finding()) == ("device_stalled", "suspected", ["rank0"])


@ON_THE_STAND_IN
@pytest.mark.swallows("CUDA refused a GPU progress mark")
def test_a_gpu_that_is_stuck_and_then_refuses_a_mark(watched):
    sidecar = watched("stand-in", [*USUAL, Step(kernel_seconds=60, mishap="marks_refused")])

    assert gist(sidecar.first_finding()) == ("device_stalled", "suspected", ["rank0", "rank1"])
    assert any("CUDA refused a GPU progress mark" in spot for spot in sidecar.diagnose()["blind_spots"])


def test_a_gpu_that_waits_for_a_sleeping_peer_is_not_blamed(watched, device):
    sidecar = watched(device, [*USUAL, (GRAPH, Step(mishap="asleep"))])

    assert gist(sidecar.first_finding()) == ("rank_stalled", "suspected", ["rank1"])


@pytest.mark.swallows("CUDA refused the journal")
def test_without_marks_all_else_works(watched, device):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as on_disk:
        sidecar = watched(device, [*USUAL, (SKIPPED, GRAPH)], folder=on_disk)

        assert gist(sidecar.first_finding()) == ("collective_mismatch", "proved", ["rank0"])
        assert any("must be on a tmpfs" in spot for spot in sidecar.diagnose()["blind_spots"])


@ON_THE_STAND_IN
@pytest.mark.needs("g++")
@pytest.mark.thorough
def test_under_inductor_the_call_site_is_the_models_layer(watched):
    compiled = Step("compiled")

    finding = watched("stand-in", [compiled] * 3 + [(compiled, SKIPPED)]).first_finding(120)

    assert gist(finding) == ("collective_mismatch", "proved", ["rank1"])
    site = [
        (each["function"], each["file"].rpartition("/")[2]) for each in finding["divergence"]["departure"]["call_site"]
    ]
    assert site == [("row_parallel", "layers.py"), ("block", "models.py")]


@ON_THE_STAND_IN
def test_ranks_that_send_an_all_reduce_through_different_backends(watched):
    custom = Step(backend="custom")

    finding = watched("stand-in", [custom] * 3 + [(custom, custom._replace(is_strided=True))]).first_finding()

    assert gist(finding) == ("collective_mismatch", "proved", ["rank1"])
    assert "over custom-kernel) while rank1 issues all-reduce (128 x float32, SUM, over pynccl)" in finding["summary"]


@ON_THE_STAND_IN
def test_replicas_that_disagree_on_sizes(watched):
    few, more = Step(tokens=3, backend="modular"), Step(tokens=5, backend="modular")

    finding = watched("stand-in", [(few, more)] * 3 + [(few, more._replace(sizes=[4, 5]))], "ep").first_finding()

    assert gist(finding) == ("collective_mismatch", "proved", ["rank1"])
    assert "all-gatherv (144 x float32, split #" in finding["summary"]
    assert "They disagree on how many tokens each rank has." in finding["summary"]


@ON_THE_STAND_IN
def test_a_replica_whose_batch_has_changed_is_not_blamed_for_a_peers_stale_sizes(watched):
    few, more = Step(tokens=3), Step(tokens=5)

    sidecar = watched("stand-in", [(few, more)] * 3 + [(Step(tokens=4), more._replace(sizes=[3, 5]))], "ep")

    assert gist(sidecar.first_finding()) == ("collective_mismatch", "proved", ["rank0", "rank1"])


@ON_THE_STAND_IN
def test_a_long_pass_that_works_is_no_stall_and_a_decode_step_that_never_ends_is(watched):
    prefill = Step(tokens=64, kernel_seconds=4, kernel_works=True)
    sidecar = watched("stand-in", [*USUAL, prefill, *USUAL, Step(tokens=1, kernel_seconds=600, kernel_works=True)])

    diagnosis = sidecar.diagnosis_when(lambda diagnosis: diagnosis["findings"])

    assert gist(diagnosis["findings"][0]) == ("device_stalled", "suspected", ["rank0", "rank1"])
    assert [rank["recent_steps"][-1]["tokens"] for rank in ranks(diagnosis)] == [1, 1]
    assert len(sidecar.until(sidecar.incidents)) == 1
