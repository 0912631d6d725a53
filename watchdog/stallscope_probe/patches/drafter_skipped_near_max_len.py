"""Has a rank that skipped `propose` make dummy draft passes, just before the step's next DP-wide work."""

from typing import Any

from stallscope_probe.patches import eagle_dp_dummy_run
from stallscope_probe.patches.shape import AlreadyFixed, Source
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap


def check_shape(worker: Any) -> None:
    runner = type(worker.model_runner)
    step = Source(runner, "sample_tokens" if hasattr(runner, "sample_tokens") else "execute_model")
    if step.calls("dummy_run"):
        raise AlreadyFixed("a rank that skips the drafter makes a dummy run")
    step.expect(step.mentions("input_fits_in_drafter"), "does not skip the drafter by length")
    step.expect(step.calls("eplb_step") == 1, "does not end in one eplb_step")
    step.expect(not step.calls("across_dp", "all_reduce"), "synchronises DP ranks itself")
    step.expect(step.calls("propose_draft_token_ids"), "does not draft")
    eagle_dp_dummy_run.makes_one_dummy_pass(worker.model_runner)


def apply(worker: Any) -> None:
    runner = worker.model_runner
    runs = eagle_dp_dummy_run.draft_passes(runner) if eagle_dp_dummy_run.makes_one_dummy_pass(runner) else 1
    has_drafted = False

    def note(propose: Function) -> Function:
        def propose_and_note(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_drafted
            has_drafted = True
            return propose(*args, **kwargs)

        return propose_and_note

    def fill_in(eplb_step: Function) -> Function:
        def draft_before_eplb_step(is_dummy: bool = False, *args: Any, **kwargs: Any) -> Any:
            nonlocal has_drafted
            if not is_dummy and not has_drafted:
                for _ in range(runs):
                    # Through the class, so that it is the same whether or not the other patch repeats dummy runs.
                    type(runner.drafter).dummy_run(runner.drafter, 1)
            has_drafted = False
            return eplb_step(is_dummy, *args, **kwargs)

        return draft_before_eplb_step

    wrap(runner, "propose_draft_token_ids", note, purpose=__name__)
    wrap(runner, "eplb_step", fill_in, purpose=__name__)
