"""Traffic and checks that several tests of real vLLM share."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import ranks

LONGER_THAN_A_STALL = 6
PROMPTS = [f"w{5 + i} w{60 + i} w{7 * i + 3}" for i in range(6)]


def traffic(server):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(server.complete, PROMPTS, (40, 3, 17, 1, 70, 9)))


def assert_in_step(server, group):
    server.await_idle()
    diagnosis = server.diagnose()
    assert (diagnosis["status"], diagnosis["findings"]) == ("healthy", [])
    one, other = ranks(diagnosis)
    assert (one["name"], other["name"]) == ("rank0", "rank1")
    assert one["collectives"] == other["collectives"]
    assert not any(one["sequence_lag"].values())
    assert list(one["transfers"].values()) == list(other["transfers"].values())[::-1]
    assert (one["transfers"]["sent"] if group == "pp" else one["collectives"][group]) > 10
    assert one["steps"]["real"] + one["steps"]["dummy"] == other["steps"]["real"] + other["steps"]["dummy"] > 10
    assert server.get("/health/vllm").status_code == 200
    assert server.incidents() == []
    return diagnosis


def assert_traffic_and_idleness_are_healthy(server, group):
    traffic(server)
    time.sleep(LONGER_THAN_A_STALL)
    diagnosis = assert_in_step(server, group)
    assert diagnosis["blind_spots"] == []
    return diagnosis


def gist(diagnosis):
    return [(finding["verdict"], finding["culprits"]) for finding in diagnosis["findings"]]


def says(server, words):
    return server.diagnosis_when(lambda each: each["findings"] and words in each["findings"][0]["summary"])


def undo(server, request):
    (server.folder / "struck").unlink()
    assert request.text()
    server.status_becomes("healthy")


def assert_is_watched(job):
    """The script has stopped at `await last`, and generates once more after that."""
    job.reaches("last")
    job.status_becomes("healthy")
    assert job.incidents() == []
    job.order("skip_all_reduce", 1, after=7)
    job.passes("last")

    diagnosis = job.status_becomes("hung")
    assert gist(diagnosis)[0] == ("collective_mismatch", ["rank1"])
    return diagnosis


def verdict_of(finding):
    return finding["verdict"], finding["confidence"], finding["culprits"]
