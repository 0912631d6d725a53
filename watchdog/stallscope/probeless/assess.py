"""Assesses a vLLM without the probe. Logs and stacks prove less than journals, so the rules' findings are narrowed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from stallscope.model.blind_spots import Unseen
from stallscope.model.finding import Confidence, Finding, Status, Verdict, in_order
from stallscope.model.observed import Observed, ObservedPeriod
from stallscope.model.snapshot import UNNUMBERED, UNTIMED
from stallscope.rules import RuleContext, State, causes, messages, verdicts
from stallscope.rules.activity import Activity
from stallscope.rules.context import Effect
from stallscope.rules.verdicts import collective_mismatch
from stallscope.vllm import known_bugs

UNNAMED_GROUP = "unnamed"
"""A group whose operations have numbers, and whose name the log does not give."""

# vLLM logs a wait on a queue after this long, and no healthy step takes as long.
_LONG_WAIT_SECONDS = 60
# vLLM's own limit for a step, which no compile while serving comes near.
_HUNG_SECONDS = 300
# NCCL sets up a communicator in seconds.
_LONG_START_SECONDS = 180
_MAX_TOLD = 5


@dataclass(frozen=True)
class ObservedContext(RuleContext):
    period: ObservedPeriod = ObservedPeriod()  # noqa: RUF009

    @cached_property
    def activities(self) -> Mapping[str, Activity]:
        """A stack does not show whether a process is at work, nor whom it waits for outside of vLLM."""
        unknown = {"is_at_work": False, "awaits_outsider": False, "awaits_unseen_worker": False}
        return {name: activity._replace(**unknown) for name, activity in super().activities.items()}  # type: ignore[arg-type]

    @cached_property
    def may_lack_a_stop(self) -> bool:
        return False


def assess(context: ObservedContext) -> tuple[list[Finding], State, Unseen | None]:
    """The cause if there is one, the state, and the reason if the status is `unknown`."""
    found = verdicts.with_consequences(context, [*collective_mismatch.find(context)])
    findings, period = _supported(context, [cause.finding for cause in found]), context.period
    if findings and period.needs_second_round:
        return [], State(Status.UNKNOWN, is_ready=True), Unseen.UNCONFIRMED
    if not findings:
        if doubt := _doubt(context):
            return [], State(Status.UNKNOWN, is_ready=True), doubt
        is_starting = bool(period.sampled_seconds) and any(p.phase == "loading" for p in context.now.core)
        return [], State(Status.STARTING if is_starting else Status.HEALTHY, is_ready=not is_starting), None
    has_died = any(p.observed and p.observed.ending in ("died", "sizes_differ") for p in context.now.core)
    if has_died or (period.has_exited and findings[0].verdict is Verdict.RANK_FAILED):
        status = Status.CRASHED
    else:
        status = Status.HUNG if _still_seconds(context) >= context.limits.hang_seconds else Status.DEGRADED
    return known_bugs.name(context.now, findings), State(status, is_ready=False, is_down=True), None


def _still_seconds(context: ObservedContext) -> float:
    """Files do not say for how long, but people collect them of a server that they have given up on."""
    period = context.period
    if period.unchanged_seconds is not None:
        return period.unchanged_seconds
    return max(period.sampled_seconds, context.limits.stall_seconds) if period.sampled_seconds else math.inf


def _supported(context: ObservedContext, findings: Sequence[Finding]) -> list[Finding]:
    """The cause alone, if there is one."""
    period, observed = _inputs(context)
    cause = next((each for each in findings if _is_supported(each, context, period, observed)), None)
    # gloo aborts when two ranks send different sizes, though it does not say which two.
    aborted = [name for name, each in observed.items() if each.ending == "sizes_differ"]
    if aborted and not (cause and cause.verdict in (Verdict.COLLECTIVE_MISMATCH, Verdict.RANK_FAILED)):
        who = messages.names(name for name in aborted if not name.startswith("process")) or "a process"
        summary = f"gloo ended {who} because a peer's operation had another size. Either may be at fault."
        cause = causes.proof(context, Verdict.COLLECTIVE_MISMATCH, at=UNTIMED, summary=summary, blamed=()).finding
    return [_as_observed(cause, period, observed)] if cause else _without_culprit(context, period, observed)


def _without_culprit(context: RuleContext, period: ObservedPeriod, observed: dict[str, Observed]) -> list[Finding]:
    """Those that waited in vain show a hang, though not whose it is."""
    ranks = [p.name for p in context.now.core if p.is_worker and observed[p.name].ending == "timed_out"]
    engines = [name for name, each in observed.items() if each.doing == "awaits_reply"]
    if period.sampled_seconds:
        return []
    if ranks:
        summary = (
            f"{messages.names(ranks)} timed out waiting for a peer. Suspect the ranks that did not, and the network."
        )
    elif engines and period.unanswered_seconds >= _HUNG_SECONDS:
        minutes = period.unanswered_seconds / 60
        summary = f"While serving, {messages.names(engines)} waited {minutes:.0f} min for a reply. A worker or a GPU "
        summary += "hangs, and no line says which."
    else:
        return []
    verdict = Verdict.STARTUP_STALLED if period.has_start and not period.has_served else Verdict.RANK_STALLED
    finding = causes.suspicion(
        context, verdict, Effect(drains=True), at=UNTIMED, summary=summary, blamed=(), waiting=ranks or engines
    ).finding
    advice = "Restart the deployment. To find the rank next time, take stacks while it hangs."
    return [replace(finding, advice=advice)]


def _doubt(context: ObservedContext) -> Unseen | None:
    """With no finding: why the deployment still cannot be called healthy."""
    period, by_name = _inputs(context)
    observed = by_name.values()
    if period.sampled_seconds:
        has_worker = any(process.is_worker for process in context.now.core)
        return Unseen.EVIDENCE_FAILED if period.has_gaps else None if has_worker else Unseen.NO_WORKER
    if period.is_other_engine:
        return Unseen.OTHER_ENGINE
    if any(each.ending for each in observed):
        return Unseen.ONLY_VICTIMS
    if period.waited_seconds or period.is_starved:
        return Unseen.SLOW_OR_HUNG
    if period.fails_requests or period.has_exited:
        return Unseen.FAILS_REQUESTS
    if any(each.dumps for each in observed):
        return None if _rests_or_works(context) else Unseen.USUAL_STACKS
    if period.has_served:
        return None
    if period.has_start:
        return Unseen.ENDS_IN_START_UP
    return Unseen.COLLECTIVES_AGREE if any(each.numbered_groups for each in observed) else Unseen.NO_SIGN


def _inputs(context: ObservedContext) -> tuple[ObservedPeriod, dict[str, Observed]]:
    return context.period, {process.name: process.observed for process in context.now.core if process.observed}


def _rests_or_works(context: RuleContext) -> bool:
    dumped = [(p, p.observed.doing) for p in context.now.core if p.observed and p.observed.dumps]
    doings = {doing for _, doing in dumped}
    rests = doings <= {"idle", "awaits_rpc"} and any(process.is_engine for process, _ in dumped)
    works = "moving" in doings and all(doing in ("moving", "awaits_rpc") for p, doing in dumped if p.is_worker)
    return rests or works


def _is_supported(
    finding: Finding, context: RuleContext, period: ObservedPeriod, observed: dict[str, Observed]
) -> bool:
    """One dump of a healthy server also shows ranks that wait. Operations that cannot meet are another matter."""
    verdict = finding.verdict
    if period.sampled_seconds or verdict in (Verdict.RANK_FAILED, Verdict.COLLECTIVE_MISMATCH, Verdict.ENGINE_STALLED):
        return True
    culprits = [observed[name] for name in finding.culprits]
    involved = [observed[name] for name in (*finding.culprits, *finding.waiting)]
    if verdict is Verdict.DEADLOCK and len({each.group for each in involved if each.doing == "collective"}) > 1:
        return True
    doings = {each.doing for each in observed.values() if each.dumps}
    if verdict is Verdict.DEADLOCK and doings >= {"collective", "awaits_rpc", "awaits_reply"}:
        return True  # a rank has left the step that its peer and its engine are still in
    has_two_dumps = any(each.dumps > 1 for each in involved)
    if verdict is Verdict.STARTUP_STALLED:
        is_long = max(period.starting_seconds, period.waited_seconds) >= _LONG_START_SECONDS and "rendezvous" in doings
        return is_long or has_two_dumps or any(each.timed_out_at_rendezvous for each in involved)
    has_numbers = any(each.numbered_groups for each in involved)
    tp = int(context.now.identity.config.get("tp", 1))
    everyone = max(2, tp, sum(bool(each.numbered_groups) for each in observed.values()))
    may_be_more = "tp" not in context.now.identity.config and any(each.ending == "timed_out" for each in culprits)
    if verdict is Verdict.DEVICE_STALLED and has_numbers and (len(culprits) < everyone or may_be_more):
        return False  # the ranks that are not in the log may be the cause
    if not has_numbers and all(each.doing == "unknown" or not each.dumps for each in culprits):
        return False
    if has_numbers and verdict is Verdict.RANK_STALLED:
        return True
    # A healthy GPU server spends most of its time waiting for its GPUs and its queues.
    is_unusual = any(each.doing in ("busy", "collective") for each in involved)
    return period.waited_seconds >= _LONG_WAIT_SECONDS or (has_two_dumps and is_unusual)


def _as_observed(finding: Finding, period: ObservedPeriod, observed: dict[str, Observed]) -> Finding:
    """Proved only by the differing operations themselves, and told without the numbers and times that are not known."""
    finding = replace(finding, since=None, confidence=Confidence.SUSPECTED)
    verdict, divergence, who = finding.verdict, finding.divergence, messages.names(finding.culprits)
    if verdict is Verdict.RANK_FAILED:
        has_raised = any(observed[name].ending == "raised" for name in finding.culprits)
        died = f"{who} died before any other error: killed, or a native crash."
        return replace(finding, summary=finding.summary if has_raised else died, waiting=())
    if verdict is Verdict.ENGINE_STALLED:
        in_vain = f"{who} never rests, so it has requests, yet no worker runs the model."
        return replace(finding, summary=in_vain) if period.sampled_seconds else finding
    numbered = {group for each in observed.values() for group in each.numbered_groups}
    if verdict is Verdict.COLLECTIVE_MISMATCH and (divergence is None or divergence.group in numbered):
        return replace(finding, confidence=Confidence.PROVED)
    if divergence and divergence.group == UNNAMED_GROUP:
        return finding

    idle = [name for name in finding.culprits if observed[name].doing == "awaits_rpc"]
    if idle and len(idle) < len(finding.culprits):  # it left a step that its peers are still in
        waiting = in_order({*finding.waiting, *finding.culprits}.difference(idle))
        finding = replace(finding, culprits=tuple(idle), waiting=waiting)
    if verdict is Verdict.COLLECTIVE_MISMATCH and any(each.ending == "sizes_differ" for each in observed.values()):
        finding = replace(finding, confidence=Confidence.PROVED)
    if divergence:
        sides = (
            replace(side, step=None, operation=side.kind and messages.kind(side.kind)) for side in divergence.sides
        )
        divergence = replace(divergence, number=UNNUMBERED, sides=tuple(sides))
    summary = activities_in_words((name, observed[name].activity) for name in (*finding.culprits, *finding.waiting))
    return replace(finding, summary=summary, divergence=divergence)


def activities_in_words(activities: Iterable[tuple[str, str]]) -> str:
    """Takes each process's name and activity."""
    alike: dict[str, list[str]] = {}
    for name, activity in activities:
        alike.setdefault(activity, []).append(name)
    told = [f"{messages.names(names)} {messages.agree(names, 'is', 'are')} {doing}" for doing, names in alike.items()]
    return "; ".join(told[:_MAX_TOLD]) + "."
