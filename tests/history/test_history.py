import contextlib
import json
import os
import sys

import pytest
from typer.testing import CliRunner

from stallscope.cli.main import app
from stallscope.history import sources
from tests.support import miniature
from tests.support.browser import ServedSidecar
from tests.support.incidents import DAY, FORMATS, stored_incident, write_bundle
from tests.support.processes import Sidecar, free_port, stallscope
from tests.support.sidecars import SteppedSidecar, watch, with_wrong_dtype
from tests.support.stories import hung


def history(*arguments):
    return CliRunner().invoke(app, ["history", *map(str, arguments)], catch_exceptions=False)


def groups(*arguments):
    done = history("--json", *arguments)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)["groups"]


@pytest.fixture
def week(tmp_path):
    """One cause follows a GPU, one came with a release, and one strikes anywhere."""
    for day in range(7):
        version = "0.9.2" if day < 3 else "0.35.0"
        write_bundle(tmp_path, stored_incident(day, host="node-12", gpu="GPU-3", rank=day % 2, version=version))
    for day in range(7, 10):
        write_bundle(tmp_path, stored_incident(day, site="sample", host=f"node-{day}", version=f"0.{28 + day}.0"))
    for day, version in ((10, "0.9.2"), (11, "0.37.0")):
        write_bundle(tmp_path / "b", stored_incident(day, site="load", host=f"n{day}", rank=day % 2, version=version))
    return tmp_path


def test_causes_are_counted_with_what_they_have_in_common(week):
    on_gpu, of_release, anywhere = groups(week)

    assert {key: value for key, value in on_gpu.items() if key not in ("fingerprint", "summary")} == {
        "count": 7,
        "verdict": "collective_mismatch",
        "known_bug": None,
        "first": 1_800_000_000,
        "last": 1_800_000_000 + 6 * DAY,
        "versions": ["0.9.2", "0.35.0"],
        "hosts": ["node-12"],
        "gpus": ["GPU-3"],
        "in_common": ["all 7 on GPU-3 of node-12", "only up to vLLM 0.35.0"],
        "incidents": [f"incident-{day}" for day in range(7)],
    }
    assert of_release["in_common"] == ["all 3 blame rank1", "only since vLLM 0.35.0"]
    assert anywhere["in_common"] == []


def test_the_table_says_the_same_and_text_from_an_incident_cannot_steer_the_terminal(week):
    write_bundle(week, stored_incident(12, site="other", host="\x1b[2Jnode"))

    table = history(week).stdout

    assert table.splitlines()[1].split()[2:] == (
        "collective_mismatch 2027-01-15 08:00 2027-01-21 08:00 0.9.2, 0.35.0 node-12 GPU-3".split()  # noqa: SIM905
    )
    assert "In common: all 7 on GPU-3 of node-12; only up to vLLM 0.35.0." in table
    assert "\\x1b[2Jnode" in table


def test_the_same_fault_as_stored_by_every_earlier_release_is_one_group():
    [group] = groups(FORMATS / "1" / "bundle.tar.gz", FORMATS / "2" / "incident.json", (FORMATS / "2").as_uri())

    assert group["count"] == 2


def test_an_old_incident_joins_the_new_ones_that_have_its_lines(tmp_path):
    write_bundle(tmp_path, stored_incident(0, site="forward"))
    new = stored_incident(1, site="MLP.forward")
    new["diagnosis"]["findings"][0]["fingerprint"] = "0123456789ab"
    write_bundle(tmp_path, new)

    assert [(group["fingerprint"], group["count"]) for group in groups(tmp_path)] == [("0123456789ab", 2)]


def test_one_hang_on_two_nodes_counts_once(tmp_path):
    for node, own in enumerate(("rank0", "rank1")):
        incident = stored_incident() | {"id": f"on-node-{node}"}
        for process in incident["diagnosis"]["processes"]:
            is_local = process["name"] == own
            process |= {"host": f"node-{node if is_local else 1 - node}", "peer": None if is_local else "10.0.0.1:9828"}
        write_bundle(tmp_path, incident)

    [group] = groups(tmp_path)

    assert (group["count"], group["hosts"], group["incidents"]) == (1, ["node-1"], ["on-node-0", "on-node-1"])


def test_each_failed_start_of_an_outage_counts_under_its_own_cause(a_job):
    def raising(job):
        job.warm().ranks[0].opens().raises("OutOfMemoryError").dies()
        return job

    sidecar = SteppedSidecar(hung(a_job(tp=2).warm()))
    for story in (raising, raising, None):
        watch(sidecar)
        for process in sidecar.jobs[-1].processes:
            process.dies()
        sidecar.jobs += [story(a_job(tp=2))] if story else []
    watch(sidecar)

    assert len(sidecar.incidents.summaries()) == 1
    found = [(group["verdict"], group["count"]) for group in groups(sidecar.state)]
    assert found == [("rank_failed", 2), ("collective_mismatch", 1)]


def test_a_damaged_bundle_is_skipped_with_a_note(tmp_path, monkeypatch):
    whole = write_bundle(tmp_path, stored_incident()).read_bytes()
    damaged = {"empty": b"", "text": b"hello", "cut": whole[:-200], "checksum": whole[:-8] + bytes(8)}
    for name, content in damaged.items():
        (tmp_path / f"{name}.tar.gz").write_bytes(content)
    write_bundle(tmp_path, stored_incident(1) | {"id": "newer", "verdict": "of_the_future"})
    write_bundle(tmp_path, stored_incident(2) | {"id": "huge", "summary": "x" * (1 << 20)})
    (tmp_path / "notes.txt").write_text("This is no bundle, and needs no note.")
    monkeypatch.setattr(sources, "MAX_INCIDENT_BYTES", 1 << 20)

    done = history(tmp_path, "--json")

    answer = json.loads(done.stdout)
    assert done.exit_code == 0
    assert [group["incidents"] for group in answer["groups"]] == [["incident-0"]]
    names = {os.path.basename(file["name"]).removesuffix(".tar.gz") for file in answer["skipped"]}
    assert names == {*damaged, "stallscope-newer", "stallscope-huge"}
    assert f"skipped {tmp_path}/cut.tar.gz: it is damaged, or is not a bundle." in done.stderr


def test_a_sidecar_and_its_state_folder_give_the_same_and_the_default_is_this_nodes(a_job, tmp_path, monkeypatch):
    monkeypatch.setenv("STALLSCOPE_STATE_DIR", str(tmp_path / "own"))
    assert history().stdout == f"No incident was found in {tmp_path}/own/incidents.\n"
    sidecar = ServedSidecar(with_wrong_dtype(a_job(tp=2)), state=tmp_path / "own" / "incidents", token="sesame")
    sidecar.http.headers["Authorization"] = "Bearer sesame"
    [cause] = sidecar.step_until_stored()["findings"]
    sidecar.listen()
    try:
        refused = history(sidecar.url)
        monkeypatch.setenv("STALLSCOPE_TOKEN", "sesame")
        found = [groups(), groups(sidecar.url), groups(f"127.0.0.1:{sidecar.port}", tmp_path / "own")]
    finally:
        sidecar.go_away()

    assert [(group["fingerprint"], group["count"]) for [group] in found] == [(cause["fingerprint"], 1)] * 3
    assert refused.exit_code == 2
    assert "needs a token" in refused.stderr


@pytest.mark.parametrize(
    ("source", "message"), [("typo", "'typo' does not exist"), ("ftp://x/y", "s3://BUCKET"), (None, "cannot reach")]
)
def test_a_source_that_cannot_be_read_is_an_error_that_does_not_hide_the_others(source, message):
    done = history(source or f"127.0.0.1:{free_port()}", FORMATS / "1")

    assert done.exit_code == 2
    assert message in done.stderr
    assert "collective_mismatch" in done.stdout


# Runs a rank of the demo, with the first argument as the rank at fault.
WITH_CULPRIT = """
import dataclasses, sys
from stallscope.demo import rank, scenarios
culprit, name, number, store, steps = sys.argv[1], *sys.argv[-4:]
scenarios.SCENARIOS[name] = dataclasses.replace(scenarios.SCENARIOS[name], culprit=culprit)
rank.main(name, int(number), store, int(steps))
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_real_hangs_of_two_causes_on_different_ranks_in_four_starts_of_one_deployment_give_two_groups(tmp_path):
    starts = [("skipped-all-reduce", "rank0"), ("eagle", "rank1"), ("skipped-all-reduce", "rank1"), ("eagle", "rank0")]
    seen = {}
    with Sidecar(tmp_path) as sidecar:
        for start, (scenario, culprit) in enumerate(starts):

            def is_hung_anew(diagnosis):
                return diagnosis["status"] == "hung" and diagnosis["deployments"][0]["run"] not in seen

            with contextlib.ExitStack() as stack:
                options = {"store": tmp_path / f"{start}.store", "under": [sys.executable, "-c", WITH_CULPRIT, culprit]}
                for rank in (0, 1):
                    miniature.start_rank(stack, sidecar, rank, scenario, start, STALLSCOPE_DEPLOYMENT="one", **options)
                diagnosis = sidecar.diagnosis_when(is_hung_anew, 120)
            seen[diagnosis["deployments"][0]["run"]] = diagnosis["findings"][0]
        found = json.loads(stallscope("history", "--json", sidecar.url).stdout)["groups"]

    assert [cause["culprits"] for cause in seen.values()] == [[culprit] for _, culprit in starts]
    assert [group["count"] for group in found] == [2, 2]
    assert {group["fingerprint"] for group in found} == {cause["fingerprint"] for cause in seen.values()}
