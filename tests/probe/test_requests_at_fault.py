"""A finding lists the requests of the step in which it happened: from the probe's note to the stored incident."""

import contextlib
import json
import threading
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from stallscope.model.diagnosis import DIAGNOSIS
from stallscope_exporters import bug_report, report
from stallscope_probe.hooks.vllm import recent_outputs, scheduler_output
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import StepKind
from tests.support.browser import CHROMIUM, ServedSidecar, chromium, picture, tab
from tests.support.sidecars import SteppedSidecar, later

SECRET = 424242
GREEDY = SimpleNamespace(max_tokens=16, temperature=0.0, top_p=1.0, top_k=0, seed=None, stop=[])
EVERYTHING = SimpleNamespace(
    **dict.fromkeys(("top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"), 1 / 3),
    **dict.fromkeys(("max_tokens", "n", "min_tokens", "top_k", "seed", "logprobs", "prompt_logprobs"), 2**62),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), (SECRET, SECRET)),
    **dict.fromkeys(("stop", "bad_words"), (str(SECRET),)),
    logit_bias={SECRET: 1.0},
    temperature=float("nan"),
    structured_outputs=SimpleNamespace(json=None, regex=str(SECRET)),
)


def an_output(new=None, running=None, finished=(), params=GREEDY):
    """`new` has the length of each new request's prompt, and `running` the computed tokens of each other request."""
    new, running = new or {}, running or {}
    return SimpleNamespace(
        total_num_scheduled_tokens=sum(new.values()) + len(running),
        num_scheduled_tokens=dict.fromkeys(running, 1) | new,
        scheduled_new_reqs=[
            SimpleNamespace(req_id=name, prompt_token_ids=[SECRET] * n, num_computed_tokens=0, sampling_params=params)
            for name, n in new.items()
        ],
        scheduled_cached_reqs=SimpleNamespace(req_ids=list(running), num_computed_tokens=list(running.values())),
        scheduled_spec_decode_tokens={},
        finished_req_ids=set(finished),
    )


def opens(rank, output):
    tokens, requests, kept = scheduler_output.keep(output)
    rank.runs().recorder.open_step(StepKind.REAL, tokens, requests)
    rank.recorder.outputs.append((rank.recorder.step, kept))
    return rank


def all_step(job, output):
    for rank in job.ranks:
        opens(rank, output).forward().gathers()


def note_of(rank):
    offset, _ = layout.NOTES["scheduler"]
    length, _ = layout.FRAME.unpack_from(rank.journal.memory, offset)
    return rank.journal.memory[offset + 8 : offset + 8 + length].decode()


@pytest.fixture
def watched():
    """Gives the cause that a sidecar stores, while a thread does what each probe's helper thread does."""
    done = threading.Event()

    def cause(job):
        def look():
            while not done.wait(0.02):
                for process in (process for process in job.processes if process.alive):
                    recent_outputs.of(process.recorder).look()

        threading.Thread(target=look).start()
        sidecar = SteppedSidecar(job)
        live = sidecar.step_until_stored()["findings"][0]
        stored = sidecar.http.get(f"/incidents/{live['incident']}").json()
        assert stored["findings"][0]["requests"] == live["requests"]
        return stored

    yield cause
    done.set()


def ids(diagnosis):
    return [request["id"] for request in diagnosis["findings"][0]["requests"]]


def test_a_mismatch_that_does_not_hang_lists_the_requests_of_its_step(a_job, watched):
    job = a_job(tp=2)
    all_step(job, an_output({"cmpl-old": 5}))
    for computed in range(5, 40):  # long enough for its first step to be dropped
        all_step(job, an_output(running={"cmpl-old": computed}))
        for rank in job.ranks:
            recent_outputs.of(rank.recorder).look()
    assert len(job.ranks[0].recorder.outputs) < 20
    at_fault = an_output({"cmpl-bad": 9}, {"cmpl-old": 40}, params=EVERYTHING)
    opens(job.ranks[0], at_fault).forward().gathers()
    opens(job.ranks[1], at_fault).issue(site="embedding", dtype="float16").forward(["attention", "mlp"] * 2).gathers()
    for number in range(50):
        all_step(job, an_output({f"cmpl-later{number}": 3}))

    diagnosis = watched(job)

    old, bad = diagnosis["findings"][0]["requests"]
    assert old == {
        "id": "cmpl-old",
        "state": "decode",
        "replica": 0,
        "step": 37,
        "is_new": False,
        "draft_tokens": 0,
        "prompt_tokens": 5,
        "computed_tokens": 40,
        "scheduled_tokens": 1,
        "sampling_params": {"max_tokens": 16, "temperature": 0.0},
    }
    assert (bad["id"], bad["state"], bad["prompt_tokens"], bad["scheduled_tokens"]) == ("cmpl-bad", "prefill", 9, 9)
    assert bad["sampling_params"].items() >= {"num_stop": 1, "structured_outputs": "regex", "seed": 2**62}.items()
    assert str(SECRET) not in json.dumps(diagnosis["findings"]) + note_of(job.ranks[0])
    line = "cmpl-old: decode, prompt=5, computed=40, scheduled=1, max_tokens=16, temperature=0.0"
    assert line in report.text(DIAGNOSIS.validate_python(diagnosis))
    public = bug_report.markdown(DIAGNOSIS.validate_python(diagnosis))
    assert "  --request prompt=5,computed=40,scheduled=1,max_tokens=16,temperature=0.0 \\\n" in public
    assert "cmpl-" not in public


def test_a_rank_that_raised_and_went_on_lists_the_step_that_raised(a_job, watched):
    job = a_job(tp=2)
    all_step(job, an_output({"first": 5}))
    for rank in job.ranks:
        opens(rank, an_output({"bad": 7}))
    job.ranks[1].raises().recorder.marks.add("raise")
    recent_outputs.of(job.ranks[1].recorder).dump()
    for number in range(9):
        opens(job.ranks[1], an_output({f"later{number}": 3}))
    recent_outputs.of(job.ranks[1].recorder).dump()

    assert ids(watched(job)) == ["bad"]


def test_the_engine_gives_the_requests_of_a_lone_rank_that_was_killed(a_job, watched):
    job = a_job()
    outputs = [an_output({name: 5}) for name in ("first", "bad", "scheduled-ahead")]
    job.engines[0].recorder.outputs.extend(enumerate((scheduler_output.keep(output)[2] for output in outputs), 1))
    job.engines[0].recorder.scheduled(5)
    opens(job.ranks[0], outputs[0]).opens(StepKind.DUMMY)
    opens(job.ranks[0], outputs[1]).recorder.begin_work()
    job.ranks[0].dies()

    assert ids(watched(job)) == ["bad"]


def test_a_rank_that_dies_while_idle_blames_no_request(a_job, watched):
    job = a_job(tp=2)
    all_step(job, an_output({"finished": 5}))
    for rank in job.ranks:
        rank.recorder.empty_step()
        recent_outputs.of(rank.recorder).dump()
    job.ranks[1].dies()

    assert ids(watched(job)) == []


def test_a_step_that_ended_too_early_is_at_fault_and_not_the_next(a_job, watched):
    job = a_job(dp=2)
    busy, idle = job.ranks
    idle.dp_step(StepKind.DUMMY, draft_passes=2)
    opens(busy, an_output({"undrafted": 60})).issue(group="dp", site="gpu_model_runner.py:execute_model", size=2)
    busy.dp_step(StepKind.DUMMY)

    assert ids(watched(job)) == ["undrafted"]


def test_requests_that_finish_unseen_do_not_pile_up(a_job):
    [rank] = a_job().ranks
    recent = recent_outputs.of(rank.recorder)
    opens(rank, an_output({"long": 7}))
    for number in range(2000):
        opens(rank, an_output({f"short{number}": 1}, {"long": 7 + number}))
        recent.look()
    recent.dump()

    assert len(recent._older_requests) < 100
    assert json.loads(note_of(rank))[-1]["requests"]["long"]["prompt_tokens"] == 7


def test_a_dump_of_the_largest_batches_fits_and_holds_no_token(a_job):
    [rank] = a_job().ranks
    names = [f"{'é' * 300}\x1b{number}" for number in range(2000)]
    for first in (0, 64):
        opens(rank, an_output(dict.fromkeys(names[first : first + 64], 3), params=EVERYTHING))
    output = an_output(dict.fromkeys(names[1000:], 3), dict.fromkeys(names[:1000], 100_000), names, EVERYTHING)
    output.scheduled_spec_decode_tokens = dict.fromkeys(names, (SECRET, SECRET))
    for _ in range(7):
        opens(rank, output)

    recent_outputs.of(rank.recorder).dump()

    last = json.loads(note_of(rank))[-1]
    assert (last["step"], last["num_requests"], last["truncated"], len(last["requests"])) == (9, 2000, True, 128)
    assert last["scheduled_new_reqs"][0]["prompt_token_ids_len"] == 3
    assert str(SECRET) not in note_of(rank)


@pytest.mark.slow
@pytest.mark.needs("chromium", found=CHROMIUM)
def test_the_web_page_lists_the_requests_at_fault(a_job):
    job = a_job(tp=2)
    for rank, dtype in zip(job.ranks, ("bfloat16", "float16"), strict=True):
        opens(rank, an_output({"<b>bad</b>": 7})).issue(dtype=dtype)
        recent_outputs.of(rank.recorder).dump()
    sidecar = ServedSidecar(job)
    with later(2):
        sidecar.step_until_stored()
        sidecar.listen()
        with contextlib.ExitStack() as stack:
            stack.callback(sidecar.go_away)
            page = stack.enter_context(tab(stack.enter_context(chromium())))
            page.goto(sidecar.url)

            row = page.get_by_role("row").filter(has_text="max_tokens=16, temperature=0")
            expect(row.get_by_role("cell").first).to_have_text("<b>bad</b>", timeout=20_000)
            picture(page, "requests-at-fault")
