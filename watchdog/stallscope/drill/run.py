"""Runs a drill: checks that the server may be drilled, has the shapes sent, and stops at the first finding."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stallscope.drill import like, shapes
from stallscope.drill.oracle import CannotTell, Diagnose, Oracle, Prefer
from stallscope.drill.result import PROVES_NOTHING, DrillResult, Found, Skipped
from stallscope.drill.sender import OTHER_TRAFFIC, Sender
from stallscope.drill.traffic import Target
from stallscope.model.errors import InputError
from stallscope.model.finding import Finding, Verdict
from stallscope.model.scheduled_request import ScheduledRequest

_LIKE = "like"
_TRAFFIC_SECONDS = 70.0  # with the waits before and after it, a drill ends within two minutes
_PATIENCE_SECONDS = 30.0
_POLL_SECONDS = 0.2
_LEAST_WATCH_SECONDS = 1.0
_LATE_FINDING_SECONDS = 1.5
_SIDECAR_LAG_SECONDS = 8.0
_EVIDENCE_SECONDS = 4.0
_CLOCK_ERROR_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class Plan:
    seed: int = 0
    shape: str | None = None
    """Only this one."""
    skip: Sequence[str] = ()
    """Not these, also not in the mixes."""
    requests: Sequence[ScheduledRequest] = ()
    """Only a step with these."""
    cause: Finding | None = None
    """Of the incident that `requests` are from."""
    seconds: float | None = None
    """For how long to send. If it is given, mixes go on until then."""
    quiet_seconds: float = 10.0
    patience_seconds: float = _PATIENCE_SECONDS
    """For how long no token may come before the requests count as unanswered."""

    def __post_init__(self) -> None:
        if self.shape is not None and self.requests:
            raise InputError("give a shape or a step to rebuild, not both.")
        names = [*self.skip, *([] if self.shape is None else [self.shape])]
        if unknown := [name for name in names if not shapes.exists(name)]:
            raise InputError(f"there is no shape {unknown[0]!r}. Choose from: {', '.join(shapes.SHAPES)}, mix-N.")
        if not (0 < (1 if self.seconds is None else self.seconds) < math.inf and 0 <= self.quiet_seconds < math.inf):
            raise InputError("a time must be a positive number of seconds.")


def run(
    target: Target,
    diagnose: Diagnose,
    prefer: Prefer,
    plan: Plan,
    *,
    command: Callable[[str], str],
    progress: Callable[[str], None],
    shares_clock: bool = False,
) -> DrillResult:
    """`command` gives what sends a shape again. It raises InputError for a server that must not be drilled."""
    try:
        oracle = Oracle(diagnose, prefer, shares_clock=shares_clock)
        _check_health(oracle)
        layout = oracle.layout(target.max_model_len())
        if plan.requests:
            like.check_fit(plan.requests, layout)
        limits = ", ".join(f"{name} {value}" for name, value in vars(layout).items())
        progress(f"Drilling {oracle.name} ({limits})")
        progress("Checking that it has no other traffic")
        _await_quiet(oracle, target, plan.quiet_seconds)
    except CannotTell as error:
        return DrillResult(seed=plan.seed, cannot_tell=str(error))

    sender = Sender(target, layout, plan.seed, target.largest(oracle.real_steps), progress)
    try:
        _start(sender, plan)
        found = _watch(oracle, sender, target, plan)
        result = DrillResult(found=(replace(found, reproduce=command(found.shape)),) if found else ())
    except CannotTell as error:
        result = DrillResult(cannot_tell=str(error))
    finally:
        ran, skipped = tuple(sender.ran), tuple(sender.skipped)
        sender.stopped.set()
        sender.cancelled.set()
        sender.is_seen.set()
        sender.is_done.wait(_LATE_FINDING_SECONDS)
    if plan.cause and not result.cannot_tell:
        result = replace(result, same_cause=any(_is_same(plan.cause, found) for found in result.found))
    ran = tuple(dict.fromkeys((*ran, *(found.shape for found in result.found))))
    note = None if result.found or result.cannot_tell else PROVES_NOTHING
    return replace(result, ran=ran, skipped=skipped, seed=plan.seed, note=note)


def _check_health(oracle: Oracle) -> None:
    end = time.monotonic() + _SIDECAR_LAG_SECONDS
    while oracle.phase != "serving" and time.monotonic() < end:  # a start may have ended a moment ago
        time.sleep(_POLL_SECONDS)
        oracle.look()
    if cause := oracle.cause:
        raise InputError(f"this vLLM already has a finding ({cause.verdict}). Restart it before a drill.")
    oracle.check_sight()
    if oracle.phase != "serving":
        raise InputError(f"this vLLM does not serve now: its phase is {oracle.phase}. Run the drill once it does.")


def _await_quiet(oracle: Oracle, target: Target, seconds: float) -> None:
    steps = oracle.real_steps
    end = time.monotonic() + max(_LEAST_WATCH_SECONDS, seconds - max(0.0, oracle.idle_seconds))
    is_in_use = target.has_other_requests()
    while not is_in_use and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)
        oracle.look()
        is_in_use = oracle.real_steps != steps
    if is_in_use or oracle.has_requests or target.has_other_requests():
        raise InputError(OTHER_TRAFFIC)
    _check_health(oracle)


def _start(sender: Sender, plan: Plan) -> None:
    seconds = plan.seconds or _TRAFFIC_SECONDS
    mix = functools.partial(shapes.mix, seed=plan.seed, without=plan.skip)
    if plan.requests:
        sender.start({_LIKE: like.shape(plan.requests)}, (), seconds)
    elif plan.shape:
        sender.start({plan.shape: shapes.SHAPES.get(plan.shape) or mix(plan.shape)}, (), seconds)
    else:
        numbers = itertools.count(1) if plan.seconds else range(1, shapes.MIXES_PER_ROUND + 1)
        mixes = ((name, mix(name)) for name in map("mix-{}".format, numbers) if name not in plan.skip)
        sender.skipped += (Skipped(name, "it was left out on request") for name in plan.skip)
        sender.start({name: shape for name, shape in shapes.SHAPES.items() if name not in plan.skip}, mixes, seconds)


def _watch(oracle: Oracle, sender: Sender, target: Target, plan: Plan) -> Found | None:
    moved_at = target.progress_at = time.monotonic()
    steps = oracle.real_steps
    while not sender.is_done.wait(_POLL_SECONDS):
        oracle.look()
        now = time.monotonic()
        if oracle.is_certain:
            return _found(oracle, sender)
        if oracle.real_steps != steps:
            steps = oracle.real_steps
            sender.is_seen.set()
            moved_at = moved_at if oracle.cause else now  # a long prefill gives no token
        if oracle.is_compiling:
            moved_at = now
        silent = now - max(moved_at, target.progress_at)
        if silent > plan.patience_seconds:
            return _found(oracle, sender, f"No request got a token or an answer for {silent:.0f} s.")
        # A wave that has stalled is not given up, since it may be the hang.
        if now > sender.shape_deadline and silent < 2 * _POLL_SECONDS and not oracle.is_compiling:
            sender.cancelled.set()
        if now > sender.deadline + plan.patience_seconds + 1:
            raise CannotTell(f"vLLM was still at work on {sender.started[-1][1]} at the end. Give more --seconds.")
    return _conclude(oracle, sender, steps)


def _conclude(oracle: Oracle, sender: Sender, steps: int) -> Found | None:
    """All has been sent. The sidecar's finding comes a moment after its step."""
    end = time.monotonic() + (_SIDECAR_LAG_SECONDS if sender.failure or sender.error else _LATE_FINDING_SECONDS)
    if isinstance(sender.error, InputError):
        raise sender.error
    while not oracle.is_certain and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)
        oracle.look()
    if oracle.is_certain or sender.failure:
        return _found(oracle, sender, f"Requests failed, and {sender.failure}.")
    if sender.error:
        raise sender.error
    oracle.check_sight()
    if not sender.ran:
        raise CannotTell("vLLM accepted none of the drill's requests.")
    if not sender.is_seen.is_set() and oracle.real_steps == steps:
        raise CannotTell("vLLM answered, but the sidecar saw no step. Give the sidecar that watches this server.")
    return None


def _found(oracle: Oracle, sender: Sender, otherwise: str = "") -> Found:
    """`otherwise` is what the drill saw itself, for when the sidecar has no finding."""
    sender.stopped.set()
    shape = sender.started[-1][1]
    end = time.monotonic() + _EVIDENCE_SECONDS
    cause = oracle.cause
    incident = cause.incident if cause else None  # only a sidecar knows it, and that may end with vLLM
    while cause and not oracle.has_evidence and not oracle.error and time.monotonic() < end:
        time.sleep(_POLL_SECONDS)
        oracle.look()
        cause = oracle.cause or cause
    if cause is None:
        return Found(shape=shape, verdict=Verdict.REQUESTS_UNANSWERED, summary=otherwise, reproduce="")
    if cause.is_proof and cause.since:  # ranks that diverge may go on serving, so later shapes may have begun
        at = cause.since - oracle.clock_offset + _CLOCK_ERROR_SECONDS
        shape = next((name for began, name in reversed(sender.started) if began <= at), sender.started[0][1])
    return Found(
        shape=shape,
        verdict=cause.verdict,
        summary=cause.summary,
        culprits=cause.culprits,
        known_bug=cause.known_bug,
        incident=cause.incident or incident,
        fingerprint=cause.fingerprint,
        requests=cause.requests,
        reproduce="",
    )


def _is_same(cause: Finding, found: Found) -> bool:
    if cause.fingerprint and found.fingerprint:
        return cause.fingerprint == found.fingerprint
    return (cause.verdict, cause.known_bug) == (found.verdict, found.known_bug)
