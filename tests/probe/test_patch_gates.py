"""Two of the fixes cause a hang on code that has them already, so a patch goes on only where all signs agree."""

import collections
import contextlib
import sys
from types import SimpleNamespace

import pytest

from stallscope_probe.bugs import BUGS
from stallscope_probe.patches import drafter_skipped_near_max_len, eagle_dp_dummy_run, gate, rollout

BY_ID = {bug.id: bug for bug in BUGS}
EAGLE = BY_ID["eagle-dp-dummy-run"]
CONFIG = {"tp": 1, "dp": 2, "spec_method": "eagle", "spec_tokens": 3, "runner": "v1"}
set_forward_context = contextlib.nullcontext


class Drafter:
    num_speculative_tokens = 3
    passes = 0

    def propose(self):
        with set_forward_context():
            self.passes += 1
        for _ in range(self.num_speculative_tokens - 1):
            with set_forward_context():
                self.passes += 1

    def dummy_run(self, tokens):
        with set_forward_context():
            self.passes += 1


class BackportedDrafter(Drafter):
    def dummy_run(self, tokens):
        for _ in range(self.num_speculative_tokens):
            with set_forward_context():
                self.passes += 1


class RewrittenDrafter(Drafter):
    def dummy_run(self, tokens):
        self.run_passes()


class Runner:
    def __init__(self, drafter):
        self.drafter = drafter

    def execute_model(self, input_fits_in_drafter):
        if input_fits_in_drafter:
            self.propose_draft_token_ids()
        self.eplb_step()

    def _dummy_run(self):
        self.drafter.dummy_run(1)
        self.eplb_step(is_dummy=True)

    def propose_draft_token_ids(self):
        self.drafter.propose()

    def eplb_step(self, is_dummy=False):
        pass


@pytest.mark.parametrize(
    ("version", "choice", "config", "drafter", "state"),
    [
        ("0.11.0", "", {}, Drafter, "applied"),
        ("0.11.0", " Medusa-TP, eagle-dp-dummy-run", {}, Drafter, "applied"),
        ("0.11.0", "off", {}, Drafter, "off"),
        ("0.11.0", "medusa-tp", {}, Drafter, "off"),
        ("0.11.0", "", {"dp": 1}, Drafter, "not_needed"),
        ("0.11.0", "", {"spec_tokens": 1}, Drafter, "not_needed"),
        ("0.11.0", "", {"elastic_ep": True}, Drafter, "refused"),
        ("0.11.0", "", {"pp": 2}, Drafter, "refused"),
        ("0.8.5", "", {}, Drafter, "refused"),
        ("0.11.0", "", {"spec_tokens": 1, "draft_moe": True}, Drafter, "not_needed"),
        ("0.11.2", "", {"spec_tokens": 1, "draft_moe": True}, Drafter, "applied"),
        ("0.11.2", "", {"spec_tokens": 1, "draft_moe": True, "draft_eager": True}, Drafter, "not_needed"),
        ("0.11.2", "", {"spec_tokens": 1, "draft_moe": False}, Drafter, "not_needed"),
        ("0.11.0", "", {}, BackportedDrafter, "not_needed"),
        ("0.11.0", "", {}, RewrittenDrafter, "refused"),
        ("0.11.0", "", {}, object, "refused"),
        ("0.12.0rc1", "", {}, Drafter, "applied"),
        ("0.12.0rc1", "", {}, BackportedDrafter, "not_needed"),
        ("0.12.0", "", {}, Drafter, "not_needed"),
        ("0.1.dev1+gabc", "", {}, Drafter, "refused"),
        ("0.1.dev1+gabc", "eagle-dp-dummy-run", {}, Drafter, "applied"),
        ("0.1.dev1+gabc", "eagle-dp-dummy-run", {}, RewrittenDrafter, "refused"),
    ],
)
def test_the_gate(version, choice, config, drafter, state):
    worker, variables = SimpleNamespace(model_runner=Runner(drafter())), {"STALLSCOPE_PATCHES": choice}

    decision = gate.decide(EAGLE, CONFIG | config, version, variables, lambda: eagle_dp_dummy_run.check_shape(worker))

    assert decision.state == state


class Worker:
    """Two of these with one store are the ranks of a DP group."""

    def __init__(self):
        parallel = SimpleNamespace(tensor_parallel_size=1, data_parallel_size=2)
        drafting = SimpleNamespace(method="eagle", num_speculative_tokens=3)
        self.vllm_config = SimpleNamespace(parallel_config=parallel, speculative_config=drafting)
        self.model_runner = Runner(Drafter())

    def load_model(self):
        return "loaded"

    def compile_or_warm_up_model(self):
        return "warm"

    def dummy_passes(self):
        self.model_runner._dummy_run()
        return self.model_runner.drafter.passes


@pytest.fixture
def start(monkeypatch):
    """Starts one worker for each value of STALLSCOPE_PATCHES, each as if in a process of its own."""
    votes = collections.Counter()
    store = SimpleNamespace(add=lambda key, amount: votes.update({key: amount}) or votes[key])
    c10d = SimpleNamespace(_get_default_store=lambda: store, get_world_size=lambda: 2)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.11.0"))
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", c10d)

    def start_workers(*settings):
        workers = [Worker() for _ in settings]
        for worker, setting in zip(workers, settings, strict=True):
            monkeypatch.setenv("STALLSCOPE_PATCHES", setting)
            monkeypatch.setattr(rollout, "_ballots", collections.Counter())
            rollout.adopt_worker(worker)
            assert worker.load_model() == "loaded"
        assert {worker.compile_or_warm_up_model() for worker in workers} == {"warm"}
        return workers

    return start_workers


@pytest.mark.parametrize(("settings", "passes"), [(("auto", "auto"), [3, 3]), (("auto", "off"), [1, 1])])
def test_a_patch_goes_on_every_rank_or_on_none(start, settings, passes):
    assert [worker.dummy_passes() for worker in start(*settings)] == passes


@pytest.mark.swallows("applying it raised ZeroDivisionError")
@pytest.mark.parametrize("broken", ["_worker_config", "_voters"])
def test_an_error_in_the_vote_refuses_the_patch_and_never_reaches_vllm(start, monkeypatch, caplog, broken):
    monkeypatch.setattr(rollout, broken, lambda worker: 1 / 0)

    assert [worker.dummy_passes() for worker in start("auto", "auto")] == [1, 1]
    assert "eagle-dp-dummy-run is refused: applying it raised ZeroDivisionError" in caplog.text


def test_a_mistyped_choice_says_what_there_is(start, caplog):
    assert [worker.dummy_passes() for worker in start("egle", "egle")] == [1, 1]
    assert caplog.text.count("has ['egle']. Use auto, off, or some of: medusa-tp,") == 1


def test_applying_twice_changes_nothing_and_every_kind_of_step_drafts_as_long():
    runner = Runner(Drafter())
    for patch in (eagle_dp_dummy_run, drafter_skipped_near_max_len) * 2:
        patch.check_shape(SimpleNamespace(model_runner=runner))
        patch.apply(SimpleNamespace(model_runner=runner))

    for step in (runner._dummy_run, lambda: runner.execute_model(True), lambda: runner.execute_model(False)) * 2:
        runner.drafter.passes = 0
        step()
        assert runner.drafter.passes == 3


@pytest.mark.parametrize(("runner", "state"), [("v1", "applied"), ("v2", "refused")])
def test_draft_counts_stay_on_the_v2_runner_whose_graphs_depend_on_them(runner, state):
    config = CONFIG | {"dynamic_drafts": True, "runner": runner}

    decision = gate.decide(BY_ID["dp-dynamic-draft-count"], config, "0.25.1", {}, lambda: None)

    assert decision.state == state
    assert ("V2 model runner" in decision.reason) == (runner == "v2")
