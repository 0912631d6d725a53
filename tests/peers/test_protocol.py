"""Sidecars of different releases are peers."""

import contextlib
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from stallscope.model import snapshot
from stallscope.peers import protocol, protocol_v1, transit
from tests.support import miniature
from tests.support.nodes import settle, spread
from tests.support.processes import Sidecar, free_port, has_evidence, ranks
from tests.support.sidecars import with_wrong_dtype

VERSIONS = pytest.mark.parametrize("version", [protocol, protocol_v1], ids=["named", "format 1"])


def with_unknown_fields(value):
    if isinstance(value, list):
        return list(map(with_unknown_fields, value))
    if not isinstance(value, dict):
        return value
    is_keyed = {"config", "versions", "blind_spot_codes", "hand_overs", "bug_facts"}  # by names that are data
    fields = {key: each if key in is_keyed else with_unknown_fields(each) for key, each in value.items()}
    return {**fields, "added_later": {"a": [1]}}


@VERSIONS
def test_a_process_arrives_whole(a_job, version):
    job = with_wrong_dtype(a_job(tp=2))
    job.ranks[0].waits().is_seen().raises().awaits("rpc")
    sent = [transit.in_brief(process, {}) for process in job.scene().now.processes]

    body = json.loads(version.reading("id", 1.0, False, [sent]))
    [received] = version.Reading.model_validate_json(json.dumps({**body, "age": 0})).processes()

    assert [each._replace(steps=tuple(each.steps)) for each in received] == sent


def test_every_field_of_the_model_is_sent_or_known_to_be_local():
    local = {"origin", "seen", "remote_pid", "observed", "is_counted"}

    assert {name for kind, sent in protocol._FIELDS.items() for name in kind._fields if name not in sent} == local
    assert tuple(protocol._Steps.model_fields) == snapshot.Step._fields


def test_the_fields_of_a_newer_peer_are_ignored(a_job):
    job = with_wrong_dtype(a_job(tp=2))
    nodes = spread(job, [job.ranks[0]], [job.ranks[1]])
    link, ask = nodes[0].links[1], nodes[0].links[1]._ask

    def ask_a_newer_one(route, *rest):
        answer = ask(route, *rest)
        return json.dumps(with_unknown_fields(json.loads(answer))).encode() if route == "snapshot" else answer

    link._ask = ask_a_newer_one

    assert (settle(nodes)[0]["findings"][0]["culprits"], link.failure) == (["rank1"], None)


@pytest.fixture
def released(tmp_path):
    """The environment in which `stallscope` is that of release 0.1.0."""
    command = ["git", "archive", "c9c6df3", "watchdog", "exporters"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    if done.returncode:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (file := tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(archive.extractfile(member).read())
    return {**os.environ, "PYTHONPATH": f"{tmp_path / 'watchdog'}:{tmp_path / 'exporters'}"}


@pytest.mark.slow
def test_a_released_sidecar_and_todays_prove_a_skew_together(tmp_path, released):
    ports = [free_port(), free_port()]
    peers = ",".join(f"127.0.0.1:{port}" for port in ports)
    proxied = {**os.environ, "HTTP_PROXY": f"http://127.0.0.1:{free_port()}", "NO_PROXY": ""}
    with contextlib.ExitStack() as stack:
        old, new = (
            stack.enter_context(Sidecar(tmp_path / str(port), env=env, port=port, peers=peers, token="shared"))
            for port, env in zip(ports, (released, proxied), strict=True)
        )
        assert ["format" in each.get("/peer/snapshot?version=2").json() for each in (old, new)] == [True, False]
        for rank, sidecar in enumerate((old, new)):
            probe = {"PYTHONPATH": released["PYTHONPATH"]}
            miniature.start_rank(stack, sidecar, rank, healthy_steps=60, store=tmp_path / "store", **probe)

        for sidecar in (old, new):
            diagnosis = sidecar.diagnosis_when(lambda each: has_evidence(each) and each["status"] == "hung", 90)
            finding = diagnosis["findings"][0]
            assert (finding["verdict"], finding["culprits"]) == ("collective_mismatch", ["rank1"])
            assert [each["stack_source"] for each in ranks(diagnosis)] == ["py-spy"] * 2


@pytest.mark.slow
def test_a_released_probe_and_todays_are_not_compared(tmp_path, released):
    """They give one GPU operation different forms, so a comparison would prove a mismatch that is none."""
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(tmp_path))
        for rank, path in enumerate((released["PYTHONPATH"], "")):
            miniature.start_rank(stack, sidecar, rank, healthy_steps=miniature.FOR_EVER, PYTHONPATH=path)

        diagnosis = sidecar.diagnosis_when(lambda each: sum(r["steps"]["real"] > 20 for r in ranks(each)) == 2, 90)

        assert (diagnosis["status"], diagnosis["findings"]) == ("unknown", [])
