"""Two of the fixes cause a hang on code that has them already, so a patch goes on only where all signs agree."""

import contextlib
import sys
from types import SimpleNamespace

import pytest

from stallscope_probe.bugs import EAGLE_DP_DUMMY_RUN
from stallscope_probe.patches import drafter_skipped, dynamic_draft_count, eagle_dp_dummy_run, gate

CONFIG = {"dp": 2, "spec_method": "eagle", "spec_tokens": 3, "runner": "v1"}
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
def test_the_gate(monkeypatch, version, choice, config, drafter, state):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.setenv("STALLSCOPE_PATCHES", choice)
    worker = SimpleNamespace(model_runner=Runner(drafter()))

    decision = gate.decide(EAGLE_DP_DUMMY_RUN, CONFIG | config, lambda: eagle_dp_dummy_run.check_shape(worker))

    assert decision.state == state


def test_a_mistyped_choice_says_what_there_is(monkeypatch, caplog):
    monkeypatch.setenv("STALLSCOPE_PATCHES", "egle")

    assert gate.decide(EAGLE_DP_DUMMY_RUN, CONFIG, lambda: None).state == "off"
    assert "has ['egle']. Use auto, off, or some of: medusa-tp," in caplog.text


def test_applying_twice_changes_nothing_and_every_kind_of_step_drafts_as_long():
    runner = Runner(Drafter())
    for patch in (eagle_dp_dummy_run, drafter_skipped) * 2:
        patch.check_shape(SimpleNamespace(model_runner=runner))
        patch.apply(SimpleNamespace(model_runner=runner))

    for step in (runner._dummy_run, lambda: runner.execute_model(True), lambda: runner.execute_model(False)) * 2:
        runner.drafter.passes = 0
        step()
        assert runner.drafter.passes == 3


class DynamicScheduler:
    def schedule(self):
        return self.dynamic_sd_lookup


@pytest.mark.parametrize(("is_v2", "state"), [(False, "applied"), (True, "refused")])
def test_draft_counts_stay_on_the_v2_runner_whose_graphs_depend_on_them(monkeypatch, is_v2, state):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.25.1"))
    scheduler_config = SimpleNamespace(get_scheduler_cls=lambda: DynamicScheduler)
    engine = SimpleNamespace(vllm_config=SimpleNamespace(use_v2_model_runner=is_v2, scheduler_config=scheduler_config))
    config = CONFIG | {"dynamic_drafts": True}

    decision = gate.decide(dynamic_draft_count.BUG, config, lambda: dynamic_draft_count.check_shape(engine))

    assert (decision.state, "V2 model runner" in decision.reason) == (state, is_v2)
