"""Decides who left the common path: the minority, or else whoever departs from the earlier steps."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from stallscope.model.finding import Departure, in_order
from stallscope.model.snapshot import ACROSS_REPLICAS, Call, Member, Operation, Step, WaitKind
from stallscope.rules.activity import is_idle

_SAMPLED_MEMBERS, _MAX_CHOICES = 3, 8

Trace = tuple[Call, ...]


class _StepOperations(NamedTuple):
    """A member's operations in one step."""

    step: Step | None
    operations: tuple[Operation, ...]

    @property
    def trace(self) -> Trace:
        return tuple(operation.call for operation in self.operations)

    @property
    def kind(self) -> str | None:
        return self.step.kind if self.step else None


def blame(
    members: Sequence[Member], number: int, choices: Mapping[str, Hashable]
) -> tuple[tuple[str, ...], Departure | None]:
    """`choices` says what each member did at operation `number`. Where nothing settles it, all of them are named."""
    by_choice: dict[Hashable, list[str]] = {}
    for name, choice in choices.items():
        by_choice.setdefault(choice, []).append(name)
    largest, *rest = sorted(by_choice.values(), key=len, reverse=True)
    minority = [name for alike in rest for name in alike]
    departures = _departures_by_choice(members, list(by_choice.values()), number)
    if rest and 2 * len(largest) > members[0].side.size:
        culprits = minority
    elif 0 < len(departures) < len(choices):
        culprits = list(departures)
    else:
        culprits = minority if rest and len(largest) > len(rest[0]) else list(choices)
    departure = next((departures[name] for name in culprits if name in departures), None)
    return in_order(culprits), departure if len(culprits) < len(choices) else None


def _departures_by_choice(
    members: Sequence[Member], by_choice: Sequence[Sequence[str]], number: int
) -> dict[str, Departure]:
    """Of the members that made one choice, only the few with the longest histories are examined."""
    by_name = {member.process.name: member for member in members}
    sampled = [
        sorted(alike, key=lambda name: -len(by_name[name].side.operations))[:_SAMPLED_MEMBERS]
        for alike in by_choice[:_MAX_CHOICES]
    ]
    found = _departures([by_name[name] for names in sampled for name in names], number)
    for alike, names in zip(by_choice, sampled, strict=False):
        if all(name in found for name in names):
            found = {**dict.fromkeys(alike, found[names[0]]), **found}
    return found


def _departures(members: Sequence[Member], number: int) -> dict[str, Departure]:
    runs = {member.process.name: _runs(member, number) for member in members}
    in_question = [run for each in runs.values() for run in each if run.operations[-1].number >= number - 1]
    cut = min((run.operations[0].number for run in in_question), default=0)
    earlier = [run for each in runs.values() for run in each if run.step and run.operations[-1].number < cut]
    known: dict[str | None, set[Trace]] = {}
    for run in earlier:
        known.setdefault(run.kind, set()).add(run.trace)

    # Across replicas a size follows the peers' batches too, so it is odd only if no batch has changed.
    judges_sizes = members[0].side.name not in ACROSS_REPLICAS or all(map(_has_its_last_batch, runs.values()))
    found = {}
    for member in members:
        own = [run for run in runs[member.process.name] if run.operations[-1].number >= cut]
        departures = (_leaves_path(run, known, _has_ended(member, run, own, number)) for run in own)
        departure = next(filter(None, departures), None) or (_odd_size(own, earlier, number) if judges_sizes else None)
        if departure := departure or _skipped_whole_step(member, known, number):
            found[member.process.name] = departure
    return found


def _has_its_last_batch(runs: Sequence[_StepOperations]) -> bool:
    tokens = [run.step.tokens for run in runs[-2:] if run.step]
    return len(tokens) == 2 and tokens[0] == tokens[1]


def _skipped_whole_step(member: Member, known: Mapping[str | None, set[Trace]], number: int) -> Departure | None:
    """A whole step without one operation, as when a graph was not replayed."""
    process, last = member.process, member.side.at(member.side.issued)
    step = process.step(last.step + 1) if last and last.number < number else None
    if step is None or step.kind not in known or not (process.step(step.serial + 1) or is_idle(process, process.wait)):
        return None
    call = max(known[step.kind], key=len)[0]
    return Departure("skipped", call.kind, number, call.site, step.serial)


def _runs(member: Member, number: int) -> list[_StepOperations]:
    """The member's steps up to that operation, as far back as they were read without a gap."""
    whole: list[Operation] = []
    for operation in reversed(member.side.operations):
        if operation.number <= number:
            if whole and operation.number != whole[-1].number - 1:
                break
            whole.append(operation)
    steps = {step.serial: step for step in member.process.steps}
    grouped = itertools.groupby(reversed(whole), key=lambda operation: operation.step)
    runs = [_StepOperations(steps.get(serial), tuple(operations)) for serial, operations in grouped]
    begins_midway = runs and runs[0].operations[0].number > 1 and not runs[0].operations[0].opens_step
    return runs[1:] if begins_midway else runs


def _has_ended(member: Member, run: _StepOperations, runs: Sequence[_StepOperations], number: int) -> bool:
    if run is not runs[-1]:
        return True
    if run.operations[-1].number == number:
        return False
    process = member.process
    wait = process.wait or process.broken_wait
    has_moved_on = bool(process.steps) and process.steps[-1].serial > run.operations[-1].step
    return has_moved_on or (wait is not None and (wait.kind, wait.target) != (WaitKind.COLLECTIVE, member.side.id))


def _leaves_path(run: _StepOperations, known: Mapping[str | None, set[Trace]], ended: bool) -> Departure | None:
    trace, usual = run.trace, known.get(run.kind)
    if not usual or any(trace == (path if ended else path[: len(trace)]) for path in usual):
        return None

    def shared(path: Trace) -> int:
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(trace, path, strict=False)))

    path = max(usual, key=lambda path: (shared(path), len(path)))
    at = shared(path)
    expected, actual = path[at : at + 1], trace[at : at + 1]
    if expected and actual and expected[0].site == actual[0].site:
        change, call = "changed", actual[0]
    elif expected and (not actual or actual[0] in path[at + 1 :]):
        change, call = "skipped", expected[0]
    else:
        change, call = "added", actual[0]
    first = run.operations[0]
    return Departure(change, call.kind, first.number + at, call.site, first.step)


_SCALES: tuple[Callable[[Step], int], ...] = (lambda _: 1, lambda step: step.tokens, lambda step: step.requests)


def _odd_size(own: Sequence[_StepOperations], earlier: Sequence[_StepOperations], number: int) -> Departure | None:
    """A call's size is constant, or grows with a step's tokens or requests."""
    if not own or (step := own[-1].step) is None or (last := own[-1].operations[-1]).number != number:
        return None
    samples = [
        (position, operation.size, run.step)
        for run in (*earlier, *own)
        for position, operation in enumerate(run.operations, 1)
        if run.step and operation.number < number and operation.call == last.call
    ]
    # One call may send several tensors, as a MoE's dispatch does. Then only its place in the step tells them apart.
    in_place = [sample for sample in samples if sample[0] == len(own[-1].operations)]
    fits = _fits(last, step, samples) or (_fits(last, step, in_place) if len(in_place) > 2 else [])
    return Departure("changed", last.call.kind, number, last.call.site, last.step) if fits and not any(fits) else None


def _fits(last: Operation, step: Step, samples: Sequence[tuple[int, int, Step]]) -> list[bool]:
    """For each scale that all the samples follow, whether this operation follows it too."""
    fits = []
    for scale in _SCALES:
        if scale(step) and all(scale(sample) for *_, sample in samples):
            ratios = {Fraction(*pair) for pair in {(size, scale(sample)) for _, size, sample in samples}}
            if len(ratios) == 1:
                fits.append(Fraction(last.size, scale(step)) in ratios)
    return fits
