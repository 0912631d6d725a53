"""What an entry in the table of known bugs holds."""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Config = Mapping[str, bool | int | str]
Conditions = Mapping[str, Callable[[bool | int | str], bool]]
Release = tuple[int, int, int]

NO_FIX: Release = (999, 0, 0)


def release_of(version: str | None) -> Release | None:
    found = re.match(r"v?(\d{1,3})\.(\d{1,3})\.(\d{1,3})", version or "")
    return (int(found[1]), int(found[2]), int(found[3])) if found else None


class Basis(str, enum.Enum):
    """How a claim is known."""

    RAN = "ran"
    READ = "read in the source"
    THREAD = "read in the thread"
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
    """Otherwise nobody knows whether these releases have it."""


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
    """Any finding, by its verdict and its culprits. That says little, so release and config must be known to fit."""

    verdicts: tuple[str, ...]
    role: str | None = None
    error: str | None = None
    """The type of the exception that a culprit raised."""
    waits: str | None = None
    """`collective`, `read`, `write` or `rendezvous`."""
    shows: Sign | None = None
    in_stack: tuple[str, ...] = ()
    """Parts of function or file names, all of which one process has in its stack."""


@dataclass(frozen=True)
class Bug:
    id: str
    title: str
    spans: tuple[Span, ...]
    releases: str
    needs: str
    conditions: Conditions
    fix: str
    workaround: str
    patch: str = ""
    """What the bundled patch does, if there is one."""
    signatures: tuple[AtDivergence | InFinding, ...] = ()
    """A finding that fits any of them gets the bug's name."""
    triggers: Conditions = field(default_factory=dict)
    """What sets it off, such as some traffic. While one is not known, the bug is only possible."""
    signs: str = ""
    """The signature, for people."""
    link: str = ""
    basis: tuple[Basis, Basis, Basis] = (Basis.READ, Basis.RAN, Basis.RAN)
    """Of the releases, the signature and the workaround."""
    fixed_in: str | None = None
    patch_is_optional: bool = False
    """It goes on only when STALLSCOPE_PATCHES names it."""
    patch_is_local: bool = False
    """It is safe on a process whose peers lack it."""
    patch_is_refused: Callable[[Config, Release], object] = lambda config, release: False
    """Where the probe will find code that the patch was not written for, as far as a launch shows."""
    hangs_a_restart: bool = False
    follows_a_failure: bool = False
    """It causes nothing by itself, and is only why another failure hangs."""

    @property
    def how_known(self) -> str:
        parts = zip(("releases", "signature", "workaround"), self.basis, strict=True)
        return "; ".join(f"{part}: {basis.value}" for part, basis in parts)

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
        """The config is known to be one that the bug needs."""
        return all(name in config and holds(config[name]) for name, holds in self.conditions.items())

    def is_ruled_out_by(self, config: Config) -> bool:
        return any(name in config and not holds(config[name]) for name, holds in self.conditions.items())


def up_to(fixed: Release) -> tuple[Span, ...]:
    """For a bug that 0.15.0 already has. Earlier releases of the V1 engine were not examined."""
    return Span((0, 15, 0), fixed), Span((0, 8, 0), (0, 15, 0), runner="v1", is_examined=False)


def upstream(number: int) -> str:
    return f"https://github.com/vllm-project/vllm/issues/{number}"  # GitHub leads from there to a pull request


def above_one(value: bool | int | str) -> bool:
    return isinstance(value, int) and value > 1
