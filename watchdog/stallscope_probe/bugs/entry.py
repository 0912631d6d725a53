"""The types of an entry in the table of known bugs: the bug, its releases, its signatures and its patch."""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Config = Mapping[str, bool | int | str]
Conditions = Mapping[str, Callable[[bool | int | str], bool]]
Release = tuple[int, int, int]
Stage = Literal["v0_drafter", "worker", "engine", "scheduler"]
"""When a patch is decided on: before V0 builds its drafter, when a worker has loaded its model, before an engine has a
scheduler, or when it has one."""

NO_FIX: Release = (999, 0, 0)
NEWEST_EXAMINED: Release = (0, 36, 0)


def release_of(version: str | None) -> Release | None:
    found = re.match(r"v?(\d{1,3})\.(\d{1,3})\.(\d{1,3})", version or "")
    return (int(found[1]), int(found[2]), int(found[3])) if found else None


def is_nightly(version: str | None) -> bool:
    return "dev" in (version or "").partition("+")[0]


def dotted(release: Release) -> str:
    return ".".join(map(str, release))


class Basis(str, enum.Enum):
    """How a claim is known."""

    RAN = "tested"
    READ = "read in vLLM's source"
    THREAD = "reported in the issue"
    INFERRED = "inferred"


class Sign(enum.Enum):
    """What a deployment shows. `stallscope.vllm.signatures` looks for each."""

    UNREAD_MESSAGE = enum.auto()
    UNREPORTED_ERROR = enum.auto()
    DUMMY_STEP_BESIDE_TASK = enum.auto()
    NOTHING_RUNS = enum.auto()
    ONLY_PREEMPTS = enum.auto()
    DRIVER_ALONE_IN_GATHER = enum.auto()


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
    is_examined: bool = True
    """False if nobody knows whether these releases have the bug."""

    def __str__(self) -> str:
        major, minor, micro = self.until
        last = f" to {major}.{minor}.{micro - 1}" if micro else f" to {major}.{minor - 1}.x"
        end = " and later" if self.until == NO_FIX else "" if self.first == (major, minor, micro - 1) else last
        runner = f" with the {self.runner.upper()} model runner" if self.runner else ""
        return f"{dotted(self.first)}{end}{runner}"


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
    needs_config: bool = False
    """Other faults look the same, so the config must be known to fit."""


@dataclass(frozen=True, kw_only=True)
class InFinding:
    """Matches a finding by its verdict and culprits. That says little, so release and config must be known to fit."""

    verdicts: tuple[str, ...]
    role: str | None = None
    error: str | None = None
    """The type of the exception that a culprit raised."""
    waits: str | None = None
    """`collective`, `read`, `write` or `rendezvous`."""
    shows: Sign | None = None
    in_stack: tuple[str, ...] = ()
    """Parts of function or file names, all of which one process has in its stack."""


@dataclass(frozen=True, kw_only=True)
class Patch:
    """A bundled patch. Its `check_shape` and `apply` are in `stallscope_probe.patches`, in the bug's own file."""

    does: str
    """What the patch does, as a sentence that goes on from "The patch"."""
    stages: tuple[Stage, ...]
    needs_every_rank: bool = False
    """True if it adds or removes collectives. The ranks then vote, and apply it one stage later or not at all."""
    is_optional: bool = False
    """True if it goes on only when STALLSCOPE_PATCHES names it."""
    obstacle: Callable[[Config], str | bool] = lambda config: False
    """Says why a config rules the patch out. It may look up a fact that is not known; the patch then stays off."""


@dataclass(frozen=True, kw_only=True)
class Bug:
    id: str
    title: str
    spans: tuple[Span, ...]
    needs: str
    """The conditions and triggers in words, as a noun phrase."""
    conditions: Conditions
    triggers: Conditions = field(default_factory=dict)
    """What sets the bug off, such as some traffic. While a trigger is not known, the bug is only possible."""
    workaround: str
    unusual_fix: tuple[str | None, str] | None = None
    """The values of `fixed_in` and `fix`, where the end of the last span is not the whole story."""
    patch: Patch | None = None
    signs: str
    """The signatures in words."""
    signatures: tuple[AtDivergence | InFinding, ...] = ()
    """A finding that fits any of these gets the bug's name."""
    issue: int
    """The number of vLLM's issue or pull request."""
    basis: tuple[Basis, Basis, Basis] = (Basis.READ, Basis.THREAD, Basis.INFERRED)
    """How the releases, the signature and the workaround are known."""
    hangs_a_restart: bool = False
    follows_a_failure: bool = False
    """True if the bug causes nothing by itself, and only turns another failure into a hang."""

    @property
    def releases(self) -> str:
        return ", and ".join(str(span) for span in self.spans if span.is_examined)

    @property
    def fixed_in(self) -> str | None:
        last = max(span.until for span in self.spans)
        return self.unusual_fix[0] if self.unusual_fix else None if last == NO_FIX else dotted(last)

    @property
    def fix(self) -> str:
        usual = f"vLLM {self.fixed_in} fixes it." if self.fixed_in else "No release fixes it yet."
        return self.unusual_fix[1] if self.unusual_fix else usual

    @property
    def link(self) -> str:
        return f"https://github.com/vllm-project/vllm/issues/{self.issue}"  # GitHub redirects to a pull request

    @property
    def how_known(self) -> str:
        parts = zip(("affected releases", "symptoms", "workaround"), self.basis, strict=True)
        return "; ".join(f"{part}: {basis.value}" for part, basis in parts)

    @property
    def patch_setting(self) -> str:
        return "STALLSCOPE_PATCHES=auto" + (f",{self.id}" if self.patch and self.patch.is_optional else "")

    def exposure(self, version: str | None, runner: object = None) -> Exposure:
        if (release := release_of(version)) is None:
            return Exposure.UNKNOWN
        is_early = re.match(r"v?\d+\.\d+\.\d+(rc|a|b|\.dev)", version or "")
        for span in self.spans:
            # A candidate or development build of the fixing release may be from before the fix.
            within = span.first <= release < span.until or (release == span.until and is_early)
            if within and (span.runner is None or runner in (None, span.runner)):
                return Exposure.AFFECTED if span.is_examined else Exposure.UNKNOWN
        return Exposure.UNAFFECTED

    def fits(self, config: Config) -> bool:
        """True if the config is known to meet every condition."""
        return all(name in config and holds(config[name]) for name, holds in self.conditions.items())

    def is_ruled_out_by(self, config: Config) -> bool:
        return any(name in config and not holds(config[name]) for name, holds in self.conditions.items())


def up_to(fixed: Release) -> tuple[Span, ...]:
    """The spans of a bug that 0.15.0 already has. Earlier releases of the V1 engine were not examined."""
    return Span((0, 15, 0), fixed), Span((0, 8, 0), (0, 15, 0), runner="v1", is_examined=False)


def above_one(value: bool | int | str) -> bool:
    return isinstance(value, int) and value > 1
