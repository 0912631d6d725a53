import ast
import inspect
import sys
import textwrap
from dataclasses import replace
from unittest import mock

import pytest

from stallscope import api
from stallscope.evidence import fingerprint
from stallscope.history import causes, sources
from stallscope.model.diagnosis import ProcessEvidence
from stallscope.model.finding import Confidence, Finding, Verdict
from stallscope.model.snapshot import Frame
from stallscope.watch.webhook import Webhook
from stallscope_probe.recording import call_sites
from tests.support.incidents import FORMATS
from tests.support.processes import samples
from tests.support.sidecars import SteppedSidecar, later
from tests.support.simulation import STEP, SimulatedJob
from tests.support.stories import beats, stalled


@pytest.fixture
def fingerprint_of(tmp_path_factory):
    def run(story, **layout):
        job = SimulatedJob(tmp_path_factory.mktemp("node") / "journals", **layout)
        story(job.warm())
        found = SteppedSidecar(job).step()["findings"][0]["fingerprint"]
        job.close()
        assert len(found) == 12
        return found

    return run


def skips(culprit, position):
    def story(job):
        for number, rank in enumerate(job.ranks):
            rank.opens().forward(STEP[:position] + STEP[position + (number == culprit) :]).gathers().waits()

    return story


def of_stall(*stack, **evidence):
    finding = Finding("tiny", Verdict.RANK_STALLED, Confidence.SUSPECTED, "", ("rank1",), ())
    found = ProcessEvidence(tuple(Frame(*frame) for frame in stack), "py-spy", **evidence)
    return fingerprint.added_to(finding, {"rank1": found}).fingerprint


def test_a_skipped_call_has_one_fingerprint_on_any_rank_and_in_any_layer_and_another_at_another_site(fingerprint_of):
    in_attention = fingerprint_of(skips(culprit=1, position=1), tp=2)

    assert fingerprint_of(skips(culprit=0, position=1), tp=2) == in_attention
    assert fingerprint_of(skips(culprit=2, position=3), tp=4) == in_attention
    assert fingerprint_of(skips(culprit=1, position=2), tp=2) != in_attention


def test_a_failure_is_told_by_its_exception(fingerprint_of):
    out_of_memory = fingerprint_of(lambda job: job.ranks[1].opens().raises("OutOfMemoryError"), tp=2)

    assert fingerprint_of(lambda job: job.ranks[0].opens().raises("OutOfMemoryError"), tp=2) == out_of_memory
    assert fingerprint_of(lambda job: job.ranks[1].opens().raises("KeyError"), tp=2) != out_of_memory


def test_a_failure_is_told_by_where_it_was_raised(a_job):
    job = a_job(tp=2).warm()
    job.ranks[1].opens().marks("raise", error="KeyError", site=[["MLP.forward", "/a/llama.py", 7], ["run", "/b.py", 9]])

    [cause, *_] = job.diagnose()[1]

    site = (Frame("MLP.forward", "/a/llama.py", 7), Frame("run", "/b.py", 9))
    signature = fingerprint.signature(replace(cause, summary="Any other words."), {})
    assert signature == (("rank_failed", "raised KeyError"), (site,))
    summary_of_0_2_0 = "rank1 raised KeyError in MLP.forward (llama.py:7), called from run (b.py:9)."
    stored = replace(cause, failure=None, summary=summary_of_0_2_0)
    assert fingerprint.signature(stored, {}).fingerprint == signature.fingerprint


def test_a_stall_is_told_by_its_functions_and_not_by_lines_folders_or_the_source_of_the_stack():
    caller = ("execute_model", "/opt/vllm/worker.py", 90)
    at_lock = of_stall(("Cache.lock", "/opt/vllm/cache.py", 10), caller)

    assert of_stall(("wait", "/usr/lib/threading.py", 3), ("lock", "/venv/vllm/cache.py", 14), caller) == at_lock
    assert of_stall(("Cache.read", "/opt/vllm/cache.py", 10), caller) != at_lock


def test_a_process_that_a_signal_stopped_has_one_fingerprint_wherever_it_stands():
    stopped = {"os": {"state": "stopped"}}

    assert of_stall(("a", "a.py", 1), **stopped) == of_stall(("b", "b.py", 1), **stopped) != of_stall(("a", "a.py", 1))


class Attention:
    def forward(self):
        return call_sites.describe(sys._getframe())


class MLP:
    @mock.patch.dict({})  # any decorator
    def forward(self):
        return call_sites.describe(sys._getframe())


def recompiled(method):
    """Outside its class and without its decorators, as vLLM does to the layers of Transformers."""
    method, namespace = inspect.unwrap(method), {}
    tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    tree.body[0].decorator_list = []
    exec(
        compile(ast.increment_lineno(tree, method.__code__.co_firstlineno - 1), __file__, "exec"), globals(), namespace
    )
    return namespace["forward"]


@pytest.mark.parametrize("form", [lambda method: method, recompiled], ids=["as written", "recompiled"])
def test_attention_and_the_mlp_differ_though_both_are_called_forward(form):
    attention, mlp = (form(layer.forward)(None) for layer in (Attention, MLP))

    assert (attention[0], mlp[0]) == ("Attention.forward", "MLP.forward")
    assert of_stall(attention) != of_stall(mlp)


@pytest.mark.parametrize("format", ["1", "2"])
def test_an_incident_of_an_earlier_release_gets_a_fingerprint_that_must_never_change(format):
    assert "fingerprint" not in (FORMATS / format / "incident.json").read_text()

    assert api.explain(FORMATS / format / "bundle.tar.gz").findings[0].fingerprint == "f8e926510b12"


def test_a_stall_has_one_fingerprint_from_its_first_event_on_though_its_stack_changes(a_job):
    job, posted = stalled(a_job(tp=2)), []
    sidecar = SteppedSidecar(job)
    webhook = Webhook(sidecar.tracker, lambda name: "unused", lambda incident: "", lambda *_: "")
    webhook._post = lambda url, body: posted.append((body["event"], body["fingerprint"])) or True
    put = sidecar.incidents.put
    sidecar.incidents.put = lambda incident: (put(incident), webhook.deliver())

    def seen_in(function, seconds):
        noted = ProcessEvidence((Frame(function, "/vllm/cache.py", 1),), "probe")
        beats(job, seconds)
        with later(seconds), mock.patch("stallscope.evidence.gather._noted_stack", lambda *_: noted):
            diagnosis = sidecar.step_until_stored()
            metrics = samples(sidecar.http.get("/metrics").text)
        [labels] = (sample.labels for sample in metrics if sample.name == "stallscope_incident_info")
        assert labels["fingerprint"] == diagnosis["findings"][0]["fingerprint"]
        return diagnosis

    first = seen_in("lock", 10)
    with mock.patch("stallscope.watch.evidence_collector._subject", lambda cause: "another suspect"):
        second = seen_in("read", 11)

    expected = of_stall(("lock", "/vllm/cache.py", 1))
    assert "read (cache.py:1)" in second["findings"][0]["summary"]
    assert first["findings"][0]["fingerprint"] == second["findings"][0]["fingerprint"] == expected
    assert posted[0] == ("incident_opened", expected)
    assert sidecar.http.get("/incidents").json()["incidents"][0]["fingerprint"] == expected
    # As an earlier release would have stored it, it gets the same one from its stacks.
    [file] = sidecar.state.glob("*/incident.json")
    file.write_text(file.read_text().replace(f'"{expected}"', "null"))
    [extract] = sources.read(str(file), None, causes.extract)
    assert extract.occurrences[0].fingerprint == expected
