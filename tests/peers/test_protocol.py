"""Sidecars of different releases are peers."""

import contextlib
import dataclasses
import io
import json
import os
import re
import subprocess
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from stallscope.model import snapshot
from stallscope.peers import protocol
from tests.support import miniature
from tests.support.nodes import settle, spread
from tests.support.processes import Sidecar, free_port, has_evidence, ranks
from tests.support.sidecars import with_wrong_dtype

# A reading that a sidecar of 0.2.0 wrote of a simulated job, with every optional part present.
RELEASED_READING = Path(__file__).with_name("reading-0.2.0.json")
COMMITS = {"0.1.0": "c9c6df3", "0.2.0": "ba0a21e"}


def with_unknown_fields(value):
    if isinstance(value, list):
        return list(map(with_unknown_fields, value))
    if not isinstance(value, dict):
        return value
    is_keyed = {"config", "versions", "blind_spot_codes", "hand_overs", "bug_facts"}  # by names that are data
    fields = {key: part if key in is_keyed else with_unknown_fields(part) for key, part in value.items()}
    return {**fields, "added_later": {"a": [1]}}


def decoded(body):
    return protocol.Reading.model_validate_json(json.dumps({"age": 0, **json.loads(body)})).runs


def leaves(value, path=()):
    """Every number and text in a part of the model or of a message, by the names and positions that lead to it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, protocol.StepColumns):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, str) or not isinstance(value, Mapping | Sequence):
        return {path: value}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {place: leaf for key, part in parts for place, leaf in leaves(part, (*path, key)).items()}


def test_a_process_arrives_whole(a_job):
    job = with_wrong_dtype(a_job(tp=2))
    job.ranks[0].waits().is_seen().raises().awaits("rpc")
    sent = [protocol.in_brief(process, {}) for process in job.scene().now.processes]

    [received] = decoded(protocol.reading("id", 1.0, False, [sent]))

    assert [process._replace(steps=tuple(process.steps)) for process in received] == sent


def test_all_that_the_last_release_sent_is_read_and_still_sent_in_the_same_form():
    released = json.loads(RELEASED_READING.read_text())

    sent = json.loads(protocol.reading("id", 1.0, False, decoded(RELEASED_READING.read_text())))

    dropped = leaves(released["runs"]).items() - leaves(sent["runs"]).items()
    assert {path[2:4] for path, _ in dropped} == {("backlog", "stalled")}  # `outcomes` has taken its place


def test_a_field_that_a_peer_does_not_send_takes_its_default():
    reading = json.loads(RELEASED_READING.read_text())
    del reading["runs"][0][0]["paused"], reading["runs"][0][0]["steps"]["undrafted_length"]

    process = decoded(json.dumps(reading))[0][0]

    assert process.paused is False
    assert {step.undrafted_length for step in process.steps} == {0}


def test_a_peer_cannot_set_what_only_the_receiver_knows():
    reading = json.loads(RELEASED_READING.read_text())
    reading["runs"][0][0] |= {"observed": {}, "remote_pid": 1}

    process = decoded(json.dumps(reading))[0][0]

    assert process.observed is None
    assert process.remote_pid is None


def test_every_time_moves_to_our_clock_and_nothing_else_does():
    for process in decoded(RELEASED_READING.read_text())[0]:
        before, after = leaves(process), leaves(protocol.shifted(process, 1000.0))
        times = {path for path, leaf in before.items() if isinstance(leaf, float) and not path[-1].endswith("_seconds")}

        assert after == {path: leaf + 1000 if path in times and leaf else leaf for path, leaf in before.items()}


def test_a_field_that_is_named_like_a_time_is_a_moment():
    """A time that is a plain float would stay on the peer's clock."""
    fields = [
        field
        for kind in vars(snapshot).values()
        if isinstance(kind, type)
        for field in protocol.sent_fields(kind).items()
    ]
    plain = [name for name, hint in fields if hint in (float, float | None)]

    assert [name for name in plain if re.search(r"(^|_)(at|since|last|began|until)($|_)", name)] == []


def test_the_fields_of_a_newer_peer_are_ignored(a_job):
    job = with_wrong_dtype(a_job(tp=2))
    nodes = spread(job, [job.ranks[0]], [job.ranks[1]])
    link, ask = nodes[0].links[1], nodes[0].links[1]._ask

    def ask_a_newer_one(route, *rest):
        answer = ask(route, *rest)
        return json.dumps(with_unknown_fields(json.loads(answer))).encode() if route == "snapshot" else answer

    link._ask = ask_a_newer_one

    assert (settle(nodes)[0]["findings"][0]["culprits"], link.failure) == (["rank1"], None)


def environment_of(release, tmp_path):
    """The environment in which `stallscope` is that of an earlier release."""
    command = ["git", "archive", COMMITS[release], "watchdog", "exporters"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    if done.returncode:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (file := tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(archive.extractfile(member).read())
    return {**os.environ, "PYTHONPATH": f"{tmp_path / 'watchdog'}:{tmp_path / 'exporters'}"}


@pytest.mark.slow
def test_the_last_releases_sidecar_and_todays_prove_a_skew_together(tmp_path):
    released = environment_of("0.2.0", tmp_path)
    ports = [free_port(), free_port()]
    peers = ",".join(f"127.0.0.1:{port}" for port in ports)
    proxied = {**os.environ, "HTTP_PROXY": f"http://127.0.0.1:{free_port()}", "NO_PROXY": ""}
    with contextlib.ExitStack() as stack:
        old, new = (
            stack.enter_context(Sidecar(tmp_path / str(port), env=env, port=port, peers=peers, token="shared"))
            for port, env in zip(ports, (released, proxied), strict=True)
        )
        assert old.metric("build_info", version="0.2.0") == [1]
        assert new.metric("build_info", version="0.2.0") == []
        for rank, sidecar in enumerate((old, new)):
            probe = {"PYTHONPATH": released["PYTHONPATH"]}
            miniature.start_rank(stack, sidecar, rank, healthy_steps=60, store=tmp_path / "store", **probe)

        for sidecar in (old, new):
            diagnosis = sidecar.diagnosis_when(lambda each: has_evidence(each) and each["status"] == "hung", 90)
            finding = diagnosis["findings"][0]
            assert (finding["verdict"], finding["culprits"]) == ("collective_mismatch", ["rank1"])
            assert [each["stack_source"] for each in ranks(diagnosis)] == ["py-spy"] * 2


@pytest.mark.thorough
def test_the_first_releases_probe_and_todays_are_not_compared(tmp_path):
    """They give one GPU operation different forms, so a comparison would prove a mismatch that is none."""
    released = environment_of("0.1.0", tmp_path)
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(tmp_path))
        for rank, path in enumerate((released["PYTHONPATH"], "")):
            miniature.start_rank(stack, sidecar, rank, healthy_steps=miniature.FOR_EVER, PYTHONPATH=path)

        diagnosis = sidecar.diagnosis_when(lambda each: sum(r["steps"]["real"] > 20 for r in ranks(each)) == 2, 90)

        assert (diagnosis["status"], diagnosis["findings"]) == ("unknown", [])
