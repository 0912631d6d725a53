"""Journals of real vLLM 0.35.0, read again under other circumstances. Only the locks and the clock are stood in for."""

import json
import os
import tarfile
import time
from unittest import mock

import pytest

from stallscope.incidents.store import IncidentStore
from stallscope.sources.journal import JournalFile
from tests.recordings.record import HERE, RECORDINGS
from tests.support import golden
from tests.support.nodes import Node, settle
from tests.support.sidecars import SteppedSidecar

MISMATCH = "collective_mismatch"
EXPECTED = {
    "skip_gather-rank0-async": ("hung", MISMATCH, ["rank0"]),
    "skip_all_reduce-rank0": ("hung", MISMATCH, ["rank0"]),
    "wrong_dtype-rank0": ("degraded", MISMATCH, ["rank0"]),
    "raise-rank1": ("hung", "rank_failed", ["rank1"]),
    "sigkill-rank0": ("crashed", "rank_failed", ["rank0"]),
    "hold_gil-rank1-async": ("degraded", "rank_stalled", ["rank1"]),
    "skip_dummy_step-rank1": ("hung", "step_skew", ["rank1"]),
    "healthy-pp": ("healthy",),
}


class Replay:
    """It has what the tests' sidecars need of a simulated job."""

    def __init__(self, name, source, folder):
        self.folder, self.expected = folder, EXPECTED[name]
        self.about = json.loads((source / "about.json").read_text())
        folder.mkdir()
        for file in source.glob("*.journal"):
            os.link(file, folder / file.name)

    def locks(self):
        return mock.patch.object(
            JournalFile, "holder", lambda file: 0 if file.path.stem in self.about["alive"] else None
        )

    def journals(self, role):
        files = {path: JournalFile(path) for path in sorted(self.folder.glob("*.journal"))}
        return [path for path, file in files.items() if role in file.read(0).identity.roles]


@pytest.fixture(scope="module", params=RECORDINGS)
def unpacked(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    with tarfile.open(HERE / f"{request.param}.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return request.param, folder


@pytest.fixture
def replay(unpacked, tmp_path, monkeypatch):
    found, clock = Replay(*unpacked, tmp_path / "journals"), time.monotonic
    began = clock()
    monkeypatch.setattr(time, "monotonic", lambda: found.about["taken"] + clock() - began)
    monkeypatch.setattr("stallscope.evidence.gather._OUTPUT_WAIT_SECONDS", 0)
    return found


def gist(diagnosis):
    return diagnosis["status"], *(cause[key] for cause in diagnosis["findings"][:1] for key in ("verdict", "culprits"))


def test_the_diagnosis_is_the_saved_one(replay, unpacked):
    golden.check("recordings", unpacked[0], golden.lines_of(SteppedSidecar(replay).step_until_stored()))


def test_a_sidecar_that_starts_after_the_fault_and_the_next_one_agree(replay):
    sidecars = [SteppedSidecar(replay)]
    assert gist(sidecars[0].step_until_stored()) == replay.expected

    assert gist(SteppedSidecar(replay).step()) == replay.expected
    assert [each.verdict for each in IncidentStore(sidecars[0].state).summaries()] == list(replay.expected[1:2])


def test_with_the_last_rank_on_another_node(replay, monkeypatch):
    # Recorded ranks stand still, so the clock must not run on while a busy machine keeps this test waiting.
    began = time.process_time()
    monkeypatch.setattr(time, "monotonic", lambda: replay.about["taken"] + time.process_time() - began)
    *_, last = replay.journals("worker")
    others = [path for path in replay.folder.glob("*.journal") if path != last]
    nodes = [Node(replay, number, paths) for number, paths in enumerate((others, [last]))]
    for node in nodes:
        node.meet(nodes)

    assert [gist(each) for each in settle(nodes, rounds=4)] == [replay.expected] * 2


@pytest.mark.parametrize("rank", [0, 1])
def test_without_one_ranks_journal_it_is_neither_healthy_nor_a_proved_skew(replay, rank):
    replay.journals("worker")[rank].unlink()

    diagnosis = SteppedSidecar(replay).step()

    assert diagnosis["status"] != "healthy"
    assert not {MISMATCH, "step_skew"} & {each["verdict"] for each in diagnosis["findings"]}
