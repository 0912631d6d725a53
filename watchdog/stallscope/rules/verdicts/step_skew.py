"""An operation is the first of a step on one rank and not on another, or DP engines meet after unequal steps."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from stallscope.model.finding import Divergence, Verdict
from stallscope.model.snapshot import ACROSS_REPLICAS, ENGINE_GROUP, Member, Process, WaitKind
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, RuleContext
from stallscope.rules.divergence import comparable


def find(context: RuleContext) -> Iterator[Cause]:
    for key, difference in context.differences.items():
        if not difference.operations_differ:
            describe = functools.partial(_describe_opening, context)
            yield causes.proof_of_difference(context, difference, describe, is_outlived=key in context.outlived)
    for members in context.now.groups.values():
        if members[0].side.name == ENGINE_GROUP and (engines := comparable(members)):
            latest = max(engine.side.issued for engine in engines)
            skews = (_meeting(context, engines, number) for number in (latest - 1, latest))
            if skew := next(filter(None, skews), None):
                yield skew


def _describe_opening(context: RuleContext, divergence: Divergence) -> str:
    sides = sorted(divergence.sides, key=lambda side: not side.opens_step)
    spec_tokens = context.now.identity.config.get("spec_tokens")
    places = " while ".join(messages.place_in_step(side, spec_tokens) for side in sides)
    return f"At {messages.kind(sides[0].kind or '')} {divergence.number} of group {divergence.group}, {places}."


class _StepCount(NamedTuple):
    """The steps that a worker runs before its engine's meeting."""

    worker: str
    steps: int
    final: bool
    """False if it may still run more steps before that meeting."""
    rounds: int | None


def _meeting(context: RuleContext, engines: tuple[Member, ...], number: int) -> Cause | None:
    entered = [issued.entered for engine in engines if (issued := engine.side.at(number))]
    if not entered or max(entered) >= context.stopped_at:
        return None
    by_replica = {engine.process.identity.replica: engine for engine in engines}
    counts = [
        count
        for worker in context.now.core
        if worker.is_worker and (engine := by_replica.get(worker.identity.replica))
        if (count := _step_count(engine, worker, number))
    ]
    fewest = min((count.steps for count in counts if count.final), default=None)
    most = max((count.steps for count in counts), default=0)
    if fewest is None or fewest == most or not _steps_meet(context):
        return None
    behind = [count.worker for count in counts if count.final and count.steps == fewest]
    ahead = [count.worker for count in counts if count.steps == most]
    # An engine should run exactly one step in each round.
    miscounted = [count.worker for count in counts if count.final and count.steps != count.rounds]
    return causes.proof(
        context,
        Verdict.STEP_SKEW,
        at=min(entered),
        summary=(
            f"At all-reduce {number} of the DP engines, {messages.who(behind, 'has')} run "
            f"{messages.count(fewest, 'step')} and {messages.names(ahead)} {most}."
        ),
        blamed=miscounted or ahead,
        waiting=(count.worker for count in counts),
        outlived=_have_met(engines, number) and not _blocks(context, engines, ahead, behind),
    )


def _steps_meet(context: RuleContext) -> bool:
    """Replicas owe each other a step only if steps have collectives between them. An encoder-only instance's do not."""
    sides = (side for worker in context.now.core for side in worker.groups if side.name in ACROSS_REPLICAS)
    return any(operation.step for side in sides for operation in side.operations[-1:])


def _have_met(engines: tuple[Member, ...], number: int) -> bool:
    return all(engine.side.issued >= number for engine in engines)


def _blocks(context: RuleContext, engines: tuple[Member, ...], ahead: list[str], behind: list[str]) -> bool:
    """Under async scheduling, replicas can serve on one step out of line. It hangs once no engine can give the step."""
    is_awaited = any(edge.target in behind for name in ahead for edge in context.graph.edges[name])
    return is_awaited and all(engine.process.wait and not engine.process.is_stopped for engine in engines)


def _step_count(engine: Member, worker: Process, number: int) -> _StepCount | None:
    if {"steps", "queues", "scheduler"} & (worker.blind | engine.process.blind):
        return None
    meeting = engine.side.at(number)
    # An engine that has not reached the meeting is counted only if all its counters are of one moment.
    if meeting is None and not (engine.process.steady and engine.side.issued == number - 1):
        return None
    rounds = meeting.round if meeting else None
    if worker.name == engine.process.name:
        steps = meeting.step if meeting else worker.real_steps + worker.dummy_steps
        return _StepCount(worker.name, steps, meeting is not None, rounds)

    rpcs = {channel.id: channel.begun for channel in engine.process.channels if channel.writes and channel.is_queue}
    inbox = next((channel for channel in worker.channels if channel.id in rpcs), None)
    if inbox is None or len(rpcs) != 1:
        return None
    sent = meeting.sent if meeting else rpcs[inbox.id]
    before = [step.serial for step in worker.steps if step.received <= sent]
    later = [step.serial for step in worker.steps if step.received > sent]
    steps = max(before, default=0)
    # The count is exact only if no step is missing between those before the meeting and those after.
    if min(later, default=steps + 1) != steps + 1 or (not later and steps < worker.real_steps + worker.dummy_steps):
        return None
    wait = worker.wait or worker.broken_wait
    is_done = wait is not None and (wait.kind, wait.target, wait.number) == (WaitKind.READ, inbox.id, sent + 1)
    return _StepCount(worker.name, steps, meeting is not None and (inbox.passed > sent or is_done), rounds)
