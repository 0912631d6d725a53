"""Known bugs of speculative decoding."""

from stallscope_probe.bugs.entry import (
    AtDivergence,
    Basis,
    Bug,
    Config,
    InFinding,
    Patch,
    SidePattern,
    Sign,
    Span,
    above_one,
)


def _drafts_like_eagle(method: bool | int | str) -> bool:
    return str(method).startswith("eagle") or str(method).endswith("mtp")


def _drafts_with_a_model(method: bool | int | str) -> bool:
    return _drafts_like_eagle(method) or method in ("draft_model", "dflash")


def _obstacle_to_dummy_drafts(config: Config) -> str | bool:
    if config["minor"] == 8:
        return "the drafter has no dummy run before vLLM 0.9.0"
    if above_one(config.get("pp", 1)):
        return "with PP, only the last stage has a drafter"
    if config.get("drafts_in_parallel") and int(config["minor"]) < 20:
        return "before vLLM 0.20.0, the drafter's dummy run makes too many passes for parallel drafting"
    is_a_tree = set(str(config.get("draft_tree", ""))) & set("123456789")  # a chain takes branch 0 at every level
    return int(config["minor"]) >= 12 and bool(is_a_tree) and "the drafter's dummy run does not follow a token tree"


BUGS = (
    Bug(
        id="medusa-tp",
        title="Medusa heads are split over the TP group, but only the driver rank gathers their logits",
        spans=(Span((0, 5, 2), (0, 10, 0), runner="v0"),),
        needs="Medusa with a draft TP above 1",
        conditions={"spec_method": lambda method: method == "medusa", "draft_tp": above_one},
        unusual_fix=(None, "No release fixes it in the V0 engine. The V1 engine does not have it."),
        workaround="Set the draft model's tensor parallel size to 1.",
        patch=Patch(does="runs the Medusa heads on the driver alone", stages=("v0_drafter",)),
        signs="At the first request, the driver is in a gather while the other ranks wait for its next broadcast.",
        signatures=(
            AtDivergence(
                some=SidePattern(kinds=("gather", "all_gather"), called_from="medusa"),
                rest=SidePattern(kinds=("broadcast_object",)),
            ),
            InFinding(verdicts=("rank_stalled",), shows=Sign.DRIVER_ALONE_IN_GATHER),
        ),
        issue=16477,
        basis=(Basis.READ, Basis.RAN, Basis.RAN),
    ),
    Bug(
        id="eagle-dp-dummy-run",
        title="An idle DP rank makes one draft pass while its busy peers make several",
        spans=(Span((0, 8, 3), (0, 12, 0), runner="v1"),),
        needs=(
            "DP above 1, and EAGLE or MTP with more than one speculative token "
            "(from 0.11.1, a MoE drafter under CUDA graphs has it with one token too)"
        ),
        conditions={"spec_method": _drafts_like_eagle, "drafts_unevenly": bool, "dp": above_one},
        workaround=(
            "Use no data parallelism, or one speculative token. "
            'On 0.11.1 and 0.11.2, a MoE drafter also needs "enforce_eager": true in --speculative-config.'
        ),
        patch=Patch(
            does="gives an idle rank as many draft passes as a busy one, and runs a MoE drafter without CUDA graphs",
            stages=("worker",),
            needs_every_rank=True,
            obstacle=_obstacle_to_dummy_drafts,
        ),
        signs="A busy rank is in its second draft pass, while an idle rank has left its dummy step after the first.",
        signatures=(
            AtDivergence(
                some=SidePattern(has={"step_kind": "real", "draft_pass": 2}),
                rest=SidePattern(has_left_step=True, has={"previous_step_kind": "dummy", "previous_draft_passes": 1}),
                blames_rest=True,
            ),
            # Stacks show only the later deadlock. Where the bug can strike, it does so at the first request.
            AtDivergence(groups=("dp", "dp_engines"), from_stacks=True),
        ),
        issue=26217,
        basis=(Basis.READ, Basis.RAN, Basis.RAN),
    ),
    Bug(
        id="drafter-skipped-near-max-len",
        title="A DP rank whose request nears the drafter's length limit skips drafting while its peers draft",
        spans=(Span((0, 11, 0), (0, 25, 0), runner="v1"),),
        needs="a drafter that runs a model (EAGLE, MTP, DFlash or a draft model), and DP above 1",
        conditions={"spec_method": _drafts_with_a_model, "dp": above_one},
        workaround="Keep every request shorter than the drafter's length limit minus the speculative tokens.",
        patch=Patch(
            does="gives dummy draft passes to a rank that has skipped drafting",
            stages=("worker",),
            needs_every_rank=True,
            obstacle=_obstacle_to_dummy_drafts,
        ),
        signs="A rank with a request near the length limit has left its step while its peers still draft.",
        signatures=(
            AtDivergence(
                some=SidePattern(is_drafting=True),
                rest=SidePattern(has_left_step=True, skipped_drafter_near_limit=True),
                blames_rest=True,
            ),
        ),
        issue=29422,
        basis=(Basis.READ, Basis.RAN, Basis.RAN),
    ),
    Bug(
        id="dp-dynamic-draft-count",
        title="Each DP replica picks its number of draft passes by its own batch size",
        spans=(Span((0, 24, 0), (0, 26, 0)),),
        needs="DP above 1, a drafter that runs a model, and a draft count for each batch size",
        conditions={"dp": above_one, "spec_method": _drafts_with_a_model, "dynamic_drafts": bool},
        workaround="Leave num_speculative_tokens_per_batch_size out of --speculative-config.",
        patch=Patch(
            does="makes every replica draft num_speculative_tokens, whatever its batch size",
            stages=("engine",),
            needs_every_rank=True,
            obstacle=lambda config: config["runner"] == "v2" and "the V2 model runner has no graphs for other counts",
        ),
        signs="Under unequal load, one replica still drafts while another has begun its next step.",
        signatures=(
            AtDivergence(
                some=SidePattern(is_drafting=True),
                rest=SidePattern(has_left_step=True, has={"previous_undrafted_length": 0}),
                blames_rest=True,
                needs_config=True,
            ),
        ),
        issue=45963,
        basis=(Basis.READ, Basis.RAN, Basis.READ),
    ),
)
