"""One rank is steadily the last to arrive."""

from collections import Counter
from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Deployment
from stallscope.rules import causes
from stallscope.rules.context import Arrival, Cause, Effect, RuleContext

_LEAST_DELAY_SECONDS = 0.01
_LEAST_OPERATIONS = 10
_LEAST_SHARE = 0.6


def arrivals(deployment: Deployment) -> Iterator[Arrival]:
    """Only TP ranks do equal work: DP replicas and pipeline stages wait for the busiest as a matter of course.

    So do V0's workers for their driver, which is also the engine.
    """
    for key, members in deployment.groups.items():
        if members[0].side.name != "tp" or len(members) < max(2, members[0].side.size) or deployment.is_starting:
            continue
        if any(member.process.origin for member in members):
            continue  # a reading from another node always seems to lag
        if any(member.process.task_since or member.process.is_compiling for member in members):
            continue
        last, *others = sorted(members, key=lambda member: member.side.issued)
        entered = [issued.entered for _, side in others if (issued := side.at(side.issued))]
        is_late = (
            others[0].side.issued > last.side.issued
            and not (last.process.is_engine and not others[0].process.is_engine)
            and deployment.taken - max(entered, default=deployment.taken) >= _LEAST_DELAY_SECONDS
        )
        yield Arrival(deployment.taken, key, last.side.issued, last.process.name if is_late else None)


def find(context: RuleContext) -> Iterator[Cause]:
    if not any(arrival.late for arrival in context.arrivals):
        return
    by_group: dict[str, list[Arrival]] = {}
    for arrival in context.arrivals:
        by_group.setdefault(arrival.group, []).append(arrival)
    for key, seen in by_group.items():
        late = Counter(arrival.late for arrival in seen if arrival.late)
        if not late or key not in context.now.groups or context.age(seen[0].taken) < context.limits.stall_seconds:
            continue
        [(name, times)] = late.most_common(1)
        numbers = {arrival.number for arrival in seen if arrival.late == name}
        if times >= _LEAST_SHARE * len(seen) and len(numbers) >= _LEAST_OPERATIONS:
            summary = (
                f"Group tp spent {times / len(seen):.0%} of the last {context.age(seen[0].taken):.0f} s waiting for "
                f"{name}, at {len(numbers)} different collectives."
            )
            waiting = (member.process.name for member in context.now.groups[key])
            yield causes.suspicion(
                context,
                Verdict.STRAGGLER,
                Effect(drains=False),
                at=seen[0].taken,
                summary=summary,
                blamed=[name],
                waiting=waiting,
            )
