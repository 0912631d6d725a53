"""What a drill refuses, what it counts as found, and what it says. tests/vllm/test_drill.py has real hangs."""

import itertools
import json
import re
import shlex
import socket
import time
from dataclasses import replace
from unittest import mock

import pytest
from typer.testing import CliRunner

from stallscope.cli.main import app
from stallscope.drill import run, sender, shapes
from stallscope.drill.server import Server
from stallscope.model.diagnosis import DIAGNOSIS
from stallscope.model.finding import Confidence, Status, Verdict
from stallscope.model.scheduled_request import ScheduledRequest
from stallscope_exporters import bug_report
from tests.drill.stand_in import StandIn, a_finding

AT_FAULT = ScheduledRequest(
    id="cmpl-private",
    state="prefill",
    prompt_tokens=41,
    scheduled_tokens=41,
    is_new=True,
    sampling_params={"max_tokens": 5, "top_k": 3, "num_stop": 2},
)


@pytest.fixture
def server(monkeypatch, tmp_path):
    """The drill's waits are a tenth of their length."""
    for module, names in (
        (run, ("_POLL_SECONDS", "_LEAST_WATCH_SECONDS", "_LATE_FINDING_SECONDS", "_SIDECAR_LAG_SECONDS")),
        (sender, ("_SIGHT_SECONDS",)),
        (shapes, ("_IDLE_SECONDS",)),
    ):
        for name in names:
            monkeypatch.setattr(module, name, getattr(module, name) / 10)
    stand_in = StandIn()
    monkeypatch.setenv("STALLSCOPE_DIR", str(tmp_path))
    monkeypatch.setenv("STALLSCOPE_PORT", str(stand_in.server_port))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    yield stand_in
    stand_in.close()


def command(server, *flags):
    return CliRunner().invoke(app, ["drill", server.url, "--quiet-seconds", "0", *map(str, flags)])


def drill(server, **plan):
    options = {"command": str, "progress": lambda text: None}
    return run.run(Server(server.url), server.diagnose, lambda *_: True, run.Plan(quiet_seconds=0, **plan), **options)


def finds_when(server, condition, **finding):
    def on_request(body):
        if condition(body):
            server.findings = server.findings or (a_finding(**finding),)

    server.on_request = on_request


def test_a_clean_drill_lists_what_it_could_not_send_and_proves_nothing(server):
    server.on_request = lambda body: "stop" in body and (400, "no tokenizer\x1b[2J")

    with mock.patch.object(sender, "_BETWEEN_SHAPES_SECONDS", 0):
        done = command(server)

    assert done.exit_code == 0, done.output
    assert "one-replica-busy, unequal-batches: the server has only one DP replica" in done.stdout
    assert re.search(r"stop-conditions \(in part\).*: vLLM answered 400: no tokenizer\\x1b\[2J", done.stdout)
    assert "A clean drill proves nothing" in done.stdout
    assert "Sending mix-9" in done.stderr


def test_it_stops_at_a_finding_and_its_command_sends_just_that_shape_again(server):
    finds_when(server, lambda body: "top_k" in body, known_bug="a-bug")
    server.api_key = "SECRET"

    done = command(server, "--json", "--seed", 5, "--api-key", "SECRET")

    result = json.loads(done.stdout)
    [found] = result["found"]
    assert (done.exit_code, found["verdict"], found["culprits"]) == (1, "step_skew", ["rank1"])
    assert (found["known_bug"], found["incident"]) == ("a-bug", "an-incident")
    assert found["reproduce"] == f"stallscope drill {server.url} --shape top-k-top-p --seed 5"
    assert "logprobs" not in result["ran"]
    server.findings, server.stepped_at = (), 0
    again = CliRunner().invoke(app, [*shlex.split(found["reproduce"])[1:], "--json"], env={"VLLM_API_KEY": "SECRET"})
    assert (again.exit_code, json.loads(again.stdout)["ran"]) == (1, ["top-k-top-p"])


def test_a_shape_that_is_skipped_is_in_no_mix_either(server):
    finds_when(server, lambda body: "presence_penalty" in body)
    others = [word for name in shapes.SHAPES if name != "penalties" for word in ("--skip", name)]

    assert command(server, "--shape", "mix-1", *others, "--skip", "penalties").exit_code == 0
    assert command(server, "--shape", "mix-1", *others).exit_code == 1


def test_a_proof_that_comes_late_is_put_down_to_the_shape_of_its_time(server):
    def on_request(body):
        if len(server.bodies) == 1:
            at_fault.append(a_finding())
        elif len(server.bodies) == 9:
            server.findings = tuple(at_fault)

    at_fault, server.on_request = [], on_request

    assert [found.shape for found in drill(server).found] == ["one-request"]


def test_a_request_without_an_answer_is_found_though_the_sidecar_sees_nothing(server):
    server.on_request = lambda body: body.get("logprobs") == 5 and server.closing.wait() and None

    [found] = drill(server, shape="logprobs", patience_seconds=0.5).found

    assert (found.shape, found.verdict, found.incident) == ("logprobs", Verdict.REQUESTS_UNANSWERED, None)


def test_a_server_that_dies_is_found(server):
    def dies(body):
        server.health = 503
        return 500, "the engine is dead"

    server.on_request = dies

    assert [found.summary for found in drill(server).found] == ["Requests failed, and vLLM's /health answers 503."]


@pytest.mark.parametrize("reason", ["suspicion", "compiling", "long prefill"])
def test_a_wait_that_ends_is_not_found(server, reason):
    def waits(body):
        if len(server.bodies) == 1:
            suspicion = a_finding(Confidence.SUSPECTED, Verdict.RANK_STALLED)
            server.findings = (suspicion,) * (reason == "suspicion")
            server.phase = "compiling" if reason == "compiling" else "serving"
            for _ in range(3 if reason == "suspicion" else 24):
                time.sleep(0.05)
                server.steps += reason == "long prefill"
            server.findings, server.phase = (), "serving"

    server.on_request = waits

    result = drill(server, shape="one-request", patience_seconds=0.8)

    assert (result.found, result.cannot_tell, result.ran) == ((), None, ("one-request",))


def test_it_ends_in_time_and_lists_the_shapes_that_are_left(server):
    server.on_request = lambda body: time.sleep(0.1)

    result = drill(server, seconds=0.5)

    assert (result.found, result.ran[0]) == ((), "one-request")
    assert (result.skipped[-1].shape, result.skipped[-1].reason[:16]) == ("many-long-prompts", "the time ran out")


def test_a_slow_shape_does_not_crowd_out_the_others(server, monkeypatch):
    def slow(traffic):
        return itertools.repeat([traffic.request()])

    monkeypatch.setattr(shapes, "SHAPES", {"slow": slow, "logprobs": shapes.SHAPES["logprobs"]})
    finds_when(server, lambda body: "logprobs" in body)

    result = drill(server, seconds=2)

    assert ([found.shape for found in result.found], result.skipped[0].shape) == (["logprobs"], "slow")


def test_a_server_with_other_traffic_gets_no_request(server):
    server.step()
    looks, diagnose = itertools.count(), server.diagnose
    server.diagnose = lambda: (next(looks) == 20 and server.step()) or diagnose()

    done = command(server, "--quiet-seconds", 30)

    assert (done.exit_code, server.bodies) == (2, [])
    assert "has other traffic" in done.stderr


def test_it_stops_when_other_traffic_begins(server):
    server.on_request = lambda body: setattr(server, "finished", server.finished + 1)

    done = command(server)

    assert (done.exit_code, len(server.bodies)) == (2, 2)
    assert "has other traffic" in done.stderr


@pytest.mark.parametrize(
    ("state", "flags", "status", "words"),
    [
        ({"api_key": "SECRET"}, [], 2, "wants an API key"),
        ({"findings": (a_finding(),)}, [], 2, "already has a finding"),
        ({"status": Status.STARTING}, [], 2, "does not serve now"),
        ({"status": Status.UNKNOWN}, [], 3, "cannot vouch"),
        ({}, ["--deployment", "other"], 3, "No deployment is called 'other'"),
        ({}, ["--shape", "mix-0"], 2, "there is no shape 'mix-0'"),
        ({}, ["--seconds", "nan"], 2, "positive number"),
        ({}, ["--request", "prompt=5,model=other"], 2, "cannot read 'model'"),
        ({}, ["--request", "prompt=5,n=many"], 2, "cannot read 'n'"),
        ({}, ["--request", "prompt=64"], 2, "this server's limit is 64"),
    ],
)
def test_it_sends_nothing_where_it_could_not_judge(server, state, flags, status, words):
    vars(server).update(state)

    done = command(server, *flags)

    assert (done.exit_code, server.bodies) == (status, [])
    assert words in done.output


def test_without_a_sidecar_it_cannot_tell(server, monkeypatch):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("STALLSCOPE_PORT", str(unanswered.getsockname()[1]))

        done = command(server)

    assert (done.exit_code, server.bodies, "--sidecar" in done.stdout) == (3, [], True)


def test_with_the_sidecar_of_another_server_it_cannot_tell(server):
    server.is_watched = False

    done = command(server)

    assert (done.exit_code, len(server.bodies)) == (3, 2)
    assert "the sidecar saw no step" in done.stdout


def test_a_server_that_refuses_everything_is_not_called_clean(server):
    server.on_request = lambda body: (404, "this model does not generate")

    assert "accepted none" in drill(server, shape="one-request").cannot_tell


def test_a_replica_that_cannot_be_chosen_is_left_to_the_server(server):
    server.config["dp"] = 2
    server.on_request = lambda body: body["replica"] == "1" and (400, "out of range")

    result = drill(server, shape="one-replica-busy")

    assert result.ran == ("one-replica-busy",)
    assert "refused the header" in result.skipped[0].reason


@pytest.mark.parametrize(("version", "field"), [("0.10.2", "guided_regex"), ("0.11.0", "structured_outputs")])
def test_a_grammar_goes_in_the_field_that_the_release_reads(server, version, field):
    server.version = version

    drill(server, shape="structured-output")

    assert {"guided_regex", "structured_outputs"} & server.bodies[0].keys() == {field}


@pytest.mark.parametrize(
    ("fingerprint", "status", "words"),
    [("abc", 1, "The same cause came back."), ("def", 1, "This is another one."), (None, 0, "did not come back.")],
)
def test_like_says_whether_the_same_cause_came_back(server, tmp_path, fingerprint, status, words):
    incident = replace(server.diagnose(), findings=(a_finding(requests=(AT_FAULT,)),))
    (tmp_path / "incident").write_bytes(DIAGNOSIS.dump_json(incident))
    finds_when(server, lambda body: fingerprint and body.get("top_k") == 3, fingerprint=fingerprint)

    done = command(server, "--like", tmp_path / "incident")

    assert (done.exit_code, words in done.stdout) == (status, True), done.output
    first = server.bodies[0]
    assert (len(first["prompt"]), first["max_tokens"], len(first["stop"])) == (41, 5, 2)


def test_the_command_in_a_bug_report_runs_as_it_stands(server):
    report = bug_report.markdown(replace(server.diagnose(), findings=(a_finding(requests=(AT_FAULT,)),)))
    typed = report[report.index("stallscope drill") :].partition("\n```")[0]
    finds_when(server, lambda body: (len(body["prompt"]), body.get("top_k")) == (41, 3))

    words = shlex.split(typed.replace("\\\n", "").replace("http://127.0.0.1:8000", server.url))

    assert CliRunner().invoke(app, words[1:]).exit_code == 1
    assert "cmpl-private" not in report
