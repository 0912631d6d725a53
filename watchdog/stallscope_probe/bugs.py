"""The known bugs: one entry each, with its releases, its config and its signature. Probe and sidecar both read this."""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Config = Mapping[str, bool | int | str]
Release = tuple[int, int, int]


class Exposure(enum.Enum):
    AFFECTED = enum.auto()
    UNAFFECTED = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Span:
    first: Release
    until: Release
    """The first release without the bug."""
    runner: str | None = None


@dataclass(frozen=True, kw_only=True)
class SidePattern:
    """What some ranks do at the operation where their group diverges. Whatever is left out may have any value."""

    kinds: tuple[str, ...] = ()
    called_from: str = ""
    """Part of the call site's file name or folder."""
    has: Mapping[str, object] = field(default_factory=dict)
    """Fields of a divergence's side, with their values."""
    is_drafting: bool = False
    has_left_step: bool = False
    asks_if_unfinished: bool = False
    skipped_drafter_near_limit: bool = False


@dataclass(frozen=True, kw_only=True)
class AtDivergence:
    """Some of a divergence's sides fit `some`, and all the others, of which there must be one, fit `rest`."""

    some: SidePattern = field(default_factory=SidePattern)
    rest: SidePattern | None = None
    """None where every side fits `some`."""
    blames_rest: bool = False
    groups: tuple[str, ...] = ()
    from_stacks: bool = False
    """Only for a divergence that stacks show. Stacks say little, so the config must be known to fit."""


@dataclass(frozen=True, kw_only=True)
class InFinding:
    """Any finding, by its verdict and its culprits. That says little, so release and config must be known to fit."""

    verdicts: tuple[str, ...]
    role: str | None = None
    error: str | None = None
    """The type of the exception that a culprit raised."""
    waits: str | None = None
    """`collective`, `read`, `write` or `rendezvous`."""


@dataclass(frozen=True)
class Bug:
    id: str
    title: str
    spans: tuple[Span, ...]
    releases: str
    needs: str
    conditions: Mapping[str, Callable[[bool | int | str], bool]]
    fix: str
    workaround: str
    patch: str = ""
    """What the bundled patch does, if there is one."""
    signatures: tuple[AtDivergence | InFinding, ...] = ()
    """A finding that fits any of them gets the bug's name."""

    def exposure(self, version: str | None, runner: object = None) -> Exposure:
        found = re.match(r"v?(\d+)\.(\d+)\.(\d+)(rc|a|b|\.dev)?", version or "")
        if found is None:
            return Exposure.UNKNOWN
        release = (int(found[1]), int(found[2]), int(found[3]))
        for span in self.spans:
            # A candidate or development build of the fixing release may be from before the fix.
            within = span.first <= release < span.until or (release == span.until and found[4])
            if within and (span.runner is None or runner in (None, span.runner)):
                return Exposure.AFFECTED
        return Exposure.UNAFFECTED

    def fits(self, config: Config) -> bool:
        """The config is known to be one that the bug needs."""
        return all(name in config and holds(config[name]) for name, holds in self.conditions.items())

    def is_ruled_out_by(self, config: Config) -> bool:
        return any(name in config and not holds(config[name]) for name, holds in self.conditions.items())


def _above_one(value: bool | int | str) -> bool:
    return isinstance(value, int) and value > 1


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
    conditions={"spec_method": lambda method: method == "medusa", "draft_tp": _above_one},
    fix="No release fixes it; the V1 engine does not have it.",
    workaround="Set the draft model's tensor parallel size to 1.",
    patch="Runs the Medusa heads on the driver alone.",
    signatures=(
        # The driver gathers for the heads while the others wait for its next broadcast.
        AtDivergence(
            some=SidePattern(kinds=("gather", "all_gather"), called_from="medusa"),
            rest=SidePattern(kinds=("broadcast_object",)),
        ),
    ),
)

EAGLE_DP_DUMMY_RUN = Bug(
    id="eagle-dp-dummy-run",
    title="An idle DP rank makes one draft pass while its busy peers make several",
    spans=(Span((0, 8, 3), (0, 12, 0), runner="v1"),),
    releases="0.8.3 to 0.11.2",
    needs="EAGLE or MTP with more than one speculative token, and DP above 1",
    conditions={"spec_method": _drafts_like_eagle, "spec_tokens": _above_one, "dp": _above_one},
    fix="vLLM 0.12.0 fixes it.",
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
    conditions={"spec_method": _drafts_with_a_model, "dp": _above_one},
    fix="vLLM 0.25.0 fixes it.",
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

EMPTY_STEP = Bug(
    id="external-launcher-empty-step",
    title="Under the external launcher, a step with no tokens skips the DP all-reduce",
    spans=(Span((0, 11, 0), (0, 11, 1)), Span((0, 12, 0), (0, 34, 0), runner="v2")),
    releases="0.11.0; with the V2 model runner, 0.12.0 to 0.33.0",
    needs="the external launcher with DP above 1",
    conditions={"executor": lambda executor: executor == "external_launcher", "dp": _above_one},
    fix="vLLM 0.11.1 fixes it, and 0.34.0 for the V2 model runner.",
    workaround="Run DP with `vllm serve` instead of the external launcher.",
    patch="Follows a step that has no tokens with a dummy step.",
    signatures=(
        AtDivergence(
            some=SidePattern(asks_if_unfinished=True, has={"follows_empty_step": True}),
            rest=SidePattern(has={"opens_step": True}),
        ),
    ),
)

BUGS = (MEDUSA_TP, EAGLE_DP_DUMMY_RUN, DRAFTER_SKIPPED, EMPTY_STEP)
