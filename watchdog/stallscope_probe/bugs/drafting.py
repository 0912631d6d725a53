"""Known bugs of speculative decoding."""

from stallscope_probe.bugs.entry import (
    AtDivergence,
    Basis,
    Bug,
    InFinding,
    SidePattern,
    Sign,
    Span,
    above_one,
    upstream,
)


def _drafts_like_eagle(method: bool | int | str) -> bool:
    return str(method).startswith("eagle") or str(method).endswith("mtp")


def _drafts_with_a_model(method: bool | int | str) -> bool:
    return _drafts_like_eagle(method) or method in ("draft_model", "dflash")


MEDUSA_TP = Bug(
    id="medusa-tp",
    title="Only the driver gathers the logits of Medusa heads that are split over the TP group",
    spans=(Span((0, 5, 2), (0, 10, 0), runner="v0"),),
    releases="0.5.2 to 0.9.2, V0 engine",
    needs="Medusa with a draft TP above 1",
    conditions={"spec_method": lambda method: method == "medusa", "draft_tp": above_one},
    fix="No release fixes it; the V1 engine does not have it.",
    workaround="Set the draft model's tensor parallel size to 1.",
    patch="Runs the Medusa heads on the driver alone.",
    signatures=(
        # The driver gathers for the heads while the others wait for its next broadcast.
        AtDivergence(
            some=SidePattern(kinds=("gather", "all_gather"), called_from="medusa"),
            rest=SidePattern(kinds=("broadcast_object",)),
        ),
        InFinding(verdicts=("rank_stalled",), shows=Sign.DRIVER_ALONE_IN_GATHER),
    ),
    signs="At the first request, the driver is in a gather while the others wait for its next broadcast.",
    link=upstream(16477),
)

EAGLE_DP_DUMMY_RUN = Bug(
    id="eagle-dp-dummy-run",
    title="An idle DP rank makes one draft pass while its busy peers make several",
    spans=(Span((0, 8, 3), (0, 12, 0), runner="v1"),),
    releases="0.8.3 to 0.11.2",
    needs="EAGLE or MTP with more than one speculative token, and DP above 1",
    conditions={"spec_method": _drafts_like_eagle, "spec_tokens": above_one, "dp": above_one},
    fix="vLLM 0.12.0 fixes it.",
    fixed_in="0.12.0",
    signs="A busy rank is in its second draft pass, and an idle one has left its dummy step after the first.",
    link=upstream(26217),
    workaround="Use one speculative token, or no data parallelism.",
    patch="Has an idle rank make as many draft passes as a busy one.",
    signatures=(
        # Some ranks are past their first draft pass; the others have left a dummy step after theirs.
        AtDivergence(
            some=SidePattern(has={"step_kind": "real", "draft_pass": 2}),
            rest=SidePattern(has_left_step=True, has={"previous_step_kind": "dummy", "previous_draft_passes": 1}),
            blames_rest=True,
        ),
        # Stacks show only the later deadlock. Where the bug can strike, it does so at the first request.
        AtDivergence(groups=("dp", "dp_engines"), from_stacks=True),
    ),
)

DRAFTER_SKIPPED = Bug(
    id="drafter-skipped-near-max-len",
    title="A DP rank whose request nears the drafter's length limit skips drafting while its peers draft",
    spans=(Span((0, 11, 0), (0, 25, 0), runner="v1"),),
    releases="0.11.0 to 0.24.0",
    needs="a drafter that runs a model (EAGLE, MTP, a draft model), and DP above 1",
    conditions={"spec_method": _drafts_with_a_model, "dp": above_one},
    fix="vLLM 0.25.0 fixes it.",
    fixed_in="0.25.0",
    signs="A rank with a request near the limit has left its step while its peers draft.",
    link=upstream(29422),
    workaround="Keep every request shorter than the drafter's length limit less the speculative tokens.",
    patch="Has a rank that skipped drafting make dummy draft passes.",
    signatures=(
        AtDivergence(
            some=SidePattern(is_drafting=True),
            rest=SidePattern(has_left_step=True, skipped_drafter_near_limit=True),
            blames_rest=True,
        ),
    ),
)

DYNAMIC_DRAFT_COUNT = Bug(
    id="dp-dynamic-draft-count",
    title="Each DP replica picks its number of draft passes by its own batch size",
    spans=(Span((0, 24, 0), (0, 26, 0)),),
    releases="0.24.0 to 0.25.1",
    needs="DP above 1, a drafter that runs a model, and a draft count per batch size",
    conditions={"dp": above_one, "spec_method": _drafts_with_a_model, "dynamic_drafts": bool},
    fix="vLLM 0.26.0 fixes it.",
    fixed_in="0.26.0",
    workaround="Leave num_speculative_tokens_per_batch_size out of --speculative-config.",
    patch="Has every replica draft num_speculative_tokens, whatever its batch size.",
    patch_is_refused=lambda config, _: config.get("runner") == "v2",
    signs="Under unequal load, one replica still drafts while another has begun its next step.",
    signatures=(
        AtDivergence(
            some=SidePattern(is_drafting=True),
            rest=SidePattern(has_left_step=True, has={"previous_undrafted_length": 0}),
            blames_rest=True,
            needs_config=True,
        ),
    ),
    link=upstream(45963),
    basis=(Basis.READ, Basis.RAN, Basis.READ),
)
