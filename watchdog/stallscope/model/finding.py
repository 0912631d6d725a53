"""What the rules conclude."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from stallscope.model.scheduled_request import ScheduledRequest
from stallscope.model.snapshot import Frame, StalledRequest
from stallscope_probe.journal.codes import Code


class Verdict(Code):
    COLLECTIVE_MISMATCH = "collective_mismatch"
    STEP_SKEW = "step_skew"
    DEADLOCK = "deadlock"
    RANK_FAILED = "rank_failed"
    RANK_STALLED = "rank_stalled"
    DEVICE_STALLED = "device_stalled"
    ENGINE_STALLED = "engine_stalled"
    STARTUP_STALLED = "startup_stalled"
    STRAGGLER = "straggler"
    FRONTEND_STALLED = "frontend_stalled"
    REQUEST_STALLED = "request_stalled"
    OUTSIDE_WAIT = "outside_wait"
    REQUESTS_UNANSWERED = "requests_unanswered"


ADVICE = {
    Verdict.COLLECTIVE_MISMATCH: (
        "Restart the deployment. The ranks will not get back in step, and if they do not hang, their outputs may be "
        "wrong. Then compare the call sites. The usual cause is a branch that only some ranks take."
    ),
    Verdict.STEP_SKEW: (
        "Restart the deployment. The ranks are matching up collectives of different steps, so they will hang or give "
        "wrong outputs. Then look for code that gives one rank fewer or more forward passes than the others."
    ),
    Verdict.DEADLOCK: (
        "Restart the deployment. The ranks wait for each other, and will do so until a timeout. Then look at what the "
        "culprit did in the step at fault."
    ),
    Verdict.RANK_FAILED: (
        "Restart the deployment. Then read the culprit's lines in vLLM's log, since the other ranks' errors only "
        "follow from its failure. If it logged nothing, look in `dmesg` for the out-of-memory killer or an Xid error."
    ),
    Verdict.RANK_STALLED: (
        "Read the culprit's stack. If it is only slow, this finding clears when it moves on. If it is stopped by a "
        "signal, send it SIGCONT. If it waits for a lock or a disk, check shared caches and network storage."
    ),
    Verdict.DEVICE_STALLED: (
        "If a kernel is only slow, this finding clears when it finishes. Otherwise check the GPU's errors and "
        "throttling in this report, `dmesg` for Xid errors, and the links between the GPUs. Then restart the "
        "deployment."
    ),
    Verdict.ENGINE_STALLED: (
        "Read the engine's stack. If its requests wait for remote KV, check the prefill servers and the KV connector. "
        "Otherwise check free KV blocks, LoRA slots and grammar compilation."
    ),
    Verdict.STARTUP_STALLED: (
        "Read the culprit's stack. If it waits at the rendezvous or for NCCL, check that every rank was started and "
        "can reach the others. If it waits for Ray, run `ray status`. If it loads or downloads weights, check the "
        "storage and the network. Otherwise look for a stale lock file in a shared cache."
    ),
    Verdict.STRAGGLER: (
        "The deployment still serves, but only as fast as this rank. Check whether its GPU is throttled, which CPUs "
        "it is pinned to, and what else runs on them."
    ),
    Verdict.FRONTEND_STALLED: (
        "Look in the culprit's stack for a blocking call in a middleware, a tokenizer or a logger. If it is stopped "
        "by a signal, send it SIGCONT. If the DP coordinator is dead, restart the deployment, since vLLM will not "
        "restart it."
    ),
    Verdict.REQUEST_STALLED: (
        "Other requests may be served as usual. If the request waits for remote KV, check the prefill servers and the "
        "KV connector. If the scheduler passes it over, check its size and the free LoRA slots. It stays stuck until "
        "its client gives up."
    ),
    Verdict.REQUESTS_UNANSWERED: (
        "The culprit's asyncio tasks show where the requests wait. Its threads show what they wait for, such as the "
        "tokenizer or a download. This finding clears when such a request is answered. If none is, restart the "
        "deployment."
    ),
    Verdict.OUTSIDE_WAIT: (
        "vLLM is not at fault. Check the trainer, or whichever process should take part: is it running, where is it "
        "stuck, and does it use the same address, world size and list of weights? This finding clears when that "
        "process joins."
    ),
}


class Confidence(Code):
    PROVED = "proved"
    SUSPECTED = "suspected"


class Status(Code):
    """From the worst to the best."""

    CRASHED = "crashed"
    HUNG = "hung"
    DEGRADED = "degraded"
    UNKNOWN = "unknown"
    STARTING = "starting"
    HEALTHY = "healthy"


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=list(Status).index, default=Status.UNKNOWN)


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Without repeats, ranks first, and rank2 before rank10."""
    return tuple(sorted(set(names), key=_place_in_order))


@functools.lru_cache(4096)
def _place_in_order(name: str) -> tuple[bool, str]:
    return not name.startswith("rank"), re.sub(r"\d+", lambda number: number[0].zfill(9), name)


@dataclass(frozen=True)
class Side:
    """What some of a group's members did where the group diverged."""

    processes: tuple[str, ...]
    operation: str | None
    """In words; None for members that never issued it."""
    kind: str | None = None
    call_site: tuple[Frame, ...] = ()
    step: int | None = None
    step_kind: str | None = None
    opens_step: bool = False
    draft_pass: int = 0
    previous_step_kind: str | None = None
    previous_draft_passes: int = 0
    previous_undrafted_length: int = 0
    """The longest request of the previous step, if that step skipped its drafter."""
    follows_empty_step: bool = False


@dataclass(frozen=True)
class Departure:
    """Where a culprit first left the path of earlier steps. Equal operations pair up silently after that."""

    change: str
    """`skipped`, `added` or `changed`."""
    kind: str
    number: int
    call_site: tuple[Frame, ...]
    step: int


@dataclass(frozen=True)
class Divergence:
    group: str
    number: int
    sides: tuple[Side, ...]
    departure: Departure | None = None


@dataclass(frozen=True)
class Failure:
    """How the culprit of `rank_failed` failed."""

    ending: Literal["died", "exited", "raised"]
    error: str | None = None
    call_site: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class KnownBug:
    title: str
    releases: str
    fix: str
    workaround: str
    patch_state: str | None
    link: str = ""
    basis: str = ""
    """What of this was run, read or inferred."""


@dataclass(frozen=True)
class BugExposure:
    """A known bug that a release and config have, or may have."""

    id: str
    exposure: Literal["exposed", "possible", "note", "patched"]
    reason: str
    workaround: str
    fixed_in: str | None
    title: str
    signs: str
    link: str
    basis: str


@dataclass(frozen=True)
class Finding:
    deployment: str
    verdict: Verdict
    confidence: Confidence
    summary: str
    culprits: tuple[str, ...]
    waiting: tuple[str, ...]
    known_bug: str | None = None
    advice: str = ""
    incident: str | None = None
    since: float | None = None
    """When the fault happened or the wait began, in seconds since the epoch. A death leaves no time."""
    divergence: Divergence | None = None
    known_bug_details: KnownBug | None = None
    outlived: bool = False
    """True for a proof if the ranks have all finished steps since, so that it does not explain a later wait."""
    requests: tuple[StalledRequest | ScheduledRequest, ...] = ()
    """The requests of the step at fault. For a finding about requests, those that have stood still the longest."""
    fingerprint: str | None = None
    """The same for the same cause on any rank, node or day. None until the culprit's stack is in, if it needs that."""
    failure: Failure | None = None

    @property
    def is_proof(self) -> bool:
        return self.confidence is Confidence.PROVED

    @property
    def holds_as_proof(self) -> bool:
        return self.is_proof and not self.outlived

    @property
    def kind(self) -> tuple[Verdict, str | None]:
        """The verdict, and the group that diverged."""
        return self.verdict, self.divergence.group if self.divergence and self.verdict is not Verdict.DEADLOCK else None

    @property
    def fault(self) -> tuple[object, ...]:
        """What stays the same when the same ranks go wrong in the same way again."""
        return *self.kind, self.culprits

    @property
    def subject(self) -> tuple[object, ...]:
        """What tells one finding of an incident from another."""
        if not self.is_proof:
            return self.verdict, self.culprits
        return *self.kind, self.divergence.number if self.divergence else None
