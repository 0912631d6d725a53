"""Which requests get no answer, and what that means for serving. Both verdicts about requests rest on this."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stallscope.model.canary import CanaryKind
from stallscope.model.outcomes import RequestKind, Stage, UnansweredRequest
from stallscope.model.snapshot import Process
from stallscope.rules import activity
from stallscope.rules.activity import Doing
from stallscope.rules.context import Effect, RuleContext

# One or two lost requests on a quiet server say nothing about the next.
_SEVERAL = 3
_LEAST_WAIT_SECONDS = 0.25
# A drained server gets no traffic that could show it to serve again. So it is given some after this long.
_DRAINED_SECONDS = 10.0
# An engine looks at its queue about once a second, so it may never have seen a request that waited less than this.
_BRIEF_SECONDS = 2.0
# The rules that can say why an engine does not serve get this much time to do so first.
_HEAD_START_SECONDS = 3.0

# On a decode server every request has remote KV, so that is no special kind.
_ORDINARY = (RequestKind.ORDINARY, RequestKind.REMOTE_KV)
# These take seconds to prepare on a healthy server.
_SLOW = (RequestKind.MEDIA, RequestKind.LARGE, RequestKind.TOOL)
_CANARIES: dict[tuple[str, bool], CanaryKind] = {
    ("", False): "request",
    ("/v1/completions", False): "request",
    ("/v1/completions", True): "stream",
    ("/v1/chat/completions", False): "chat",
    ("/v1/chat/completions", True): "chat stream",
}


class Waited(NamedTuple):
    """The part of a request's wait that nothing excuses."""

    process: Process
    request: UnansweredRequest
    since: float
    until: float

    @property
    def seconds(self) -> float:
        return self.until - self.since


def of(context: RuleContext, processes: Iterable[Process], stage: Stage | None = None) -> list[Waited]:
    """The waits that these processes report, in one stage or in all, in the order of arrival."""
    found, excused_until = [], functools.cache(functools.partial(_engines_worked_at, context))
    for process in processes:
        requests = process.outcomes.unanswered if process.alive and process.outcomes else ()
        for request in (request for request in requests if stage in (None, request.stage)):
            until = request.given_up or min(context.now.taken, process.heartbeat)
            since = request.since
            if request.stage is Stage.IN_ENGINE:
                since = max(since, excused_until(is_brief=until - since < _BRIEF_SECONDS))
            if until - since >= _LEAST_WAIT_SECONDS:
                found.append(Waited(process, request, since, until))
    return sorted(found, key=lambda waited: waited.request.arrived)


def stuck(context: RuleContext, waits: Sequence[Waited]) -> list[Waited]:
    """The requests that have waited too long, alone or together with similar ones whose clients gave up."""
    alike: dict[object, list[Waited]] = {}
    for waited in waits:
        request = waited.request
        key = request if request.is_overtaken else (request.kind, request.route, request.streams)
        alike.setdefault(key, []).append(waited)
    groups = [group for group in alike.values() if _is_series(context, group)]
    groups.append([waited for waited in waits if _is_overdue(context, waited)])
    # Clients that ask in many ways may have no two requests alike.
    if _is_series(context, row := _in_a_row(waits, [waited.process for waited in waits])):
        groups.append(row)
    chosen = {waited.request for group in groups for waited in group}
    return [waited for waited in waits if waited.request in chosen]


def _in_a_row(waits: Sequence[Waited], counters: Sequence[Process]) -> list[Waited]:
    """The ordinary requests that arrived after the last one that any of `counters` served."""
    counts = [process.outcomes for process in counters if process.outcomes]
    answered = max((outcomes.answered_arrival for outcomes in counts), default=0.0)
    moving = max((outcomes.moving_arrival for outcomes in counts), default=0.0)

    def is_last(request: UnansweredRequest) -> bool:
        # Where requests are stuck after their last token, a newer one's tokens show nothing.
        return request.arrived > (answered if request.stage is Stage.ANSWERING else max(answered, moving))

    return [waited for waited in waits if waited.request.kind in _ORDINARY and is_last(waited.request)]


def effect(context: RuleContext, waits: Sequence[Waited], counters: Sequence[Process]) -> Effect:
    """It drains while several ordinary requests in a row get no answer, and something shows that this still holds."""
    row = _in_a_row(waits, counters)
    latest = row[-1].request if row else None
    is_like_a_canary = latest is not None and latest.kind is RequestKind.ORDINARY
    canary = _CANARIES.get((latest.route, latest.streams)) if latest and is_like_a_canary else None
    is_series = _is_series(context, row)
    drains = is_series and any(_is_current(context, waited) for waited in row)
    hangs = drains and context.age(min(waited.since for waited in row)) >= context.limits.hang_seconds
    return Effect(drains=drains, hangs=hangs, canary=canary, is_on_trial=is_series and not drains)


def _is_overdue(context: RuleContext, waited: Waited) -> bool:
    return waited.seconds >= _patience(context, waited.request)


def _is_series(context: RuleContext, waits: Sequence[Waited]) -> bool:
    """Whether several requests have gone unanswered, and one of them, or all that were given up, for too long."""
    if len(waits) >= _SEVERAL and any(_is_overdue(context, waited) for waited in waits):
        return True
    if len(given_up := [waited for waited in waits if waited.request.given_up]) < _SEVERAL:
        return False
    span = max(waited.until for waited in given_up) - min(waited.since for waited in given_up)
    return span >= min(_patience(context, waited.request) for waited in given_up)


def _is_current(context: RuleContext, waited: Waited) -> bool:
    if waited.request.given_up is None:
        return _is_overdue(context, waited) or _is_behind_a_blocked_pool(waited)
    return context.age(waited.until) < _DRAINED_SECONDS or _is_behind_a_blocked_pool(waited)


def _is_behind_a_blocked_pool(waited: Waited) -> bool:
    pool = waited.process.outcomes.blocked_pool if waited.process.outcomes else None
    return pool is not None and pool.since <= waited.until + _BRIEF_SECONDS


def _patience(context: RuleContext, request: UnansweredRequest) -> float:
    if request.stage is Stage.IN_ENGINE:
        return context.limits.stall_seconds + _HEAD_START_SECONDS
    return context.limits.stall_seconds * (2 if request.kind in _SLOW else 1)


def _engines_worked_at(context: RuleContext, *, is_brief: bool) -> float:
    """The last moment at which the engines had a good reason to give a request no token."""
    # What waited for a replica that rescue has removed says nothing about the replicas that are left.
    removals = (at for p in context.now.retired for at in (p.heartbeat, *(mark.at for mark in p.marks)))
    moments, last_work = [0.0, *removals], _last_work(context)
    for process in context.now.core:
        own = context.activities[process.name]
        if own.is_at_work or own.doing is Doing.IN_SCRIPT or activity.is_resting(process):
            return context.now.taken
        if outcomes := process.outcomes:
            is_held_now = context.age(outcomes.held_at) < _BRIEF_SECONDS
            moments += (outcomes.queue_moved_at, last_work if is_held_now else outcomes.held_at)
            if is_brief:  # an engine counts a request as answered when it takes it up
                moments.append(outcomes.answered_arrival)
    return max(moments)


def _last_work(context: RuleContext) -> float:
    core = context.now.core
    sampled = (process.vitals.last_work for process in core if process.vitals)
    return max((*sampled, *(context.activities[process.name].last_work for process in core)), default=0.0)
