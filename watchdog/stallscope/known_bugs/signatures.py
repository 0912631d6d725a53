"""What each known bug looks like at the point where the ranks part. Each function gives the culprits, or nothing."""

from collections.abc import Callable, Iterable, Sequence

from stallscope.model.finding import UNNUMBERED, Divergence, Side
from stallscope.model.snapshot import ENGINE_GROUP, Config
from stallscope_probe import bugs

Signature = Callable[[Divergence, Config], Sequence[str]]


def medusa_tp(divergence: Divergence, config: Config) -> Sequence[str]:
    """The driver gathers for the Medusa heads while the others wait for its next broadcast."""
    gathering = [s for s in divergence.sides if s.kind in ("gather", "all_gather") and _called_from(s, "medusa")]
    others = [side for side in divergence.sides if side not in gathering]
    return _names(gathering) if others and all(side.kind == "broadcast_object" for side in others) else ()


def eagle_dp_dummy_run(divergence: Divergence, config: Config) -> Sequence[str]:
    """Some ranks are past their first draft pass; the others have left a dummy step after theirs."""
    if divergence.number == UNNUMBERED:
        # Stacks show only the later deadlock. Where the bug can strike it does so at the first request.
        is_between_replicas = divergence.group in ("dp", ENGINE_GROUP)
        return _names(divergence.sides) if is_between_replicas and bugs.EAGLE_DP_DUMMY_RUN.fits(config) else ()
    drafting = [side for side in divergence.sides if side.step_kind == "real" and side.draft_pass == 2]
    others = [side for side in divergence.sides if side not in drafting]
    left_early = all(
        _has_left_step(side) and (side.previous_step_kind, side.previous_draft_passes) == ("dummy", 1)
        for side in others
    )
    return _names(others) if drafting and left_early else ()


def drafter_skipped(divergence: Divergence, config: Config) -> Sequence[str]:
    """Some ranks begin to draft; the others have left a real step without drafting, with a request near the limit."""
    drafting = [side for side in divergence.sides if side.draft_pass or _called_from(side, "/spec_decode/")]
    others = [side for side in divergence.sides if side not in drafting]
    limit = int(config.get("draft_max_model_len") or config.get("max_model_len") or 0)
    # Under async scheduling a request's length is known only to within one step's drafts.
    reach = 2 * int(config.get("spec_tokens", 1))
    skipped = all(
        _has_left_step(side) and side.previous_undrafted_length and side.previous_undrafted_length + reach > limit
        for side in others
    )
    return _names(others) if drafting and skipped else ()


def empty_step(divergence: Divergence, config: Config) -> Sequence[str]:
    """Some ranks open a step; the others, after a step with no tokens, already ask whether anyone is unfinished."""
    asking = [
        side
        for side in divergence.sides
        if side.follows_empty_step and any("has_unfinished" in frame.function for frame in side.call_site)
    ]
    others = [side for side in divergence.sides if side not in asking]
    return _names(asking) if others and all(side.opens_step for side in others) else ()


def _called_from(side: Side, fragment: str) -> bool:
    return any(fragment in "/".join(("", *frame.file.split("/")[-2:])) for frame in side.call_site)


def _has_left_step(side: Side) -> bool:
    return side.opens_step or side.operation is None or any("has_unfinished" in f.function for f in side.call_site)


def _names(sides: Iterable[Side]) -> list[str]:
    return [name for side in sides for name in side.processes]


CATALOGUE: tuple[tuple[bugs.Bug, Signature], ...] = (
    (bugs.MEDUSA_TP, medusa_tp),
    (bugs.EAGLE_DP_DUMMY_RUN, eagle_dp_dummy_run),
    (bugs.DRAFTER_SKIPPED, drafter_skipped),
    (bugs.EMPTY_STEP, empty_step),
)
