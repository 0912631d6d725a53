"""A diagnosis as an operator reads it, in a terminal."""

import json
import re
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stallscope.model.diagnosis import Diagnosis, Event, Gpu, ProcessReport, StackGroup
from stallscope.model.finding import Finding, Status
from stallscope.model.scheduled_request import ScheduledRequest
from stallscope.model.snapshot import Frame, StalledRequest

_WIDTH = 110
_INNERMOST_FRAMES = 12
_MAX_VALUE = 300
_MAX_REQUESTS = 24


class _Section(NamedTuple):
    title: str
    prose: Sequence[str] = ()
    listing: Sequence[str] = ()


def text(diagnosis: Diagnosis) -> str:
    blocks = []
    for section in _sections(diagnosis):
        prose = (
            textwrap.fill(
                plain(paragraph),
                _WIDTH,
                initial_indent="  ",
                subsequent_indent="  ",
                break_on_hyphens=False,
                break_long_words=False,
            )
            for paragraph in section.prose
        )
        blocks.append("\n".join((plain(section.title), *prose, *(f"  {plain(line)}" for line in section.listing))))
    return "\n\n".join(blocks) + "\n"


def plain(line: str) -> str:
    """Names and paths come from vLLM and its clients; none of them may steer a terminal."""
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def _sections(diagnosis: Diagnosis) -> Iterator[_Section]:
    about = [
        f"{deployment.name}: {deployment.status}"
        + f", {deployment.phase}" * (deployment.phase != "serving" or deployment.status is Status.HEALTHY)
        + "".join(f", vLLM {v}" for k, v in deployment.versions.items() if k == "vllm")
        for deployment in diagnosis.deployments
    ]
    about += [
        f"{deployment.name} has {len(deployment.usable_replicas)} of its {len(deployment.replicas)} replicas left, "
        "since rescue has given up the others. Restart it to get them back. `stallscope history` shows the cause."
        for deployment in diagnosis.deployments
        if deployment.lost_replicas
    ]
    for kill in [event for event in diagnosis.events if event.event == "terminating"][-1:]:
        about.append(f"stallscope killed it at {_when(kill)}{f', because {kill.detail}' * bool(kill.detail)}.")
    yield _Section(f"Status: {diagnosis.status}", about)
    causes: set[str] = set()
    for finding in diagnosis.findings:
        yield _finding(finding, is_cause=finding.deployment not in causes)
        causes.add(finding.deployment)
    yield from _events(diagnosis.events)
    if diagnosis.quotes:
        yield _Section(
            "Evidence in the input",
            listing=[f"{quote.source}:{quote.line}: {quote.text}" for quote in diagnosis.quotes],
        )
    for deployment in dict.fromkeys(process.deployment for process in diagnosis.processes):
        suffix = f" of {deployment}" if len(diagnosis.deployments) > 1 else ""
        processes = [process for process in diagnosis.processes if process.deployment == deployment]
        yield _Section(f"Processes{suffix}", listing=_table(processes))
        sources = {process.name: process.stack_source for process in processes}
        culprits = {name for found in diagnosis.findings if found.deployment == deployment for name in found.culprits}
        frontends = {process.name for process in processes if process.roles == ("frontend",)} - culprits
        for group in diagnosis.stack_groups:
            if group.deployment == deployment and not frontends.issuperset(group.processes):
                title = f"Stack of {', '.join(group.processes)}{suffix} (from {sources.get(group.processes[0])})"
                yield _Section(title, listing=list(_stack(group)))
        yield from _threads_and_tasks([process for process in processes if process.name in culprits], suffix)
        yield from _scheduler_outputs(processes, suffix)
        if gpus := [f"{process.name}: {_gpu(process.gpu)}" for process in processes if process.gpu]:
            yield _Section(f"GPUs{suffix}", listing=gpus)
    for described in diagnosis.deployments:
        if canary := described.canary:
            words = f"{canary.route} was {canary.result} after {canary.seconds:.1f} s"
            yield _Section("Canary", [f"{words}{f': {canary.detail}' * bool(canary.detail)}."])
        if described.nccl_ras:
            yield _Section(
                "NCCL RAS (its counts leave out CUDA graph replays)", listing=described.nccl_ras.strip().splitlines()
            )
    yield from _caveats(diagnosis)


def _caveats(diagnosis: Diagnosis) -> Iterator[_Section]:
    if patches := [
        f"{patch.id}: {patch.state} ({patch.reason})" for patch in diagnosis.patches if patch.state != "not_needed"
    ]:
        yield _Section("Patches", patches)
    for deployment in diagnosis.deployments:
        found = [
            f"{bug.id} ({bug.exposure}): {bug.signs}" for bug in deployment.known_bugs if bug.exposure != "patched"
        ]
        if found and deployment.status not in (Status.HEALTHY, Status.STARTING):
            yield _Section(f"Known bugs that {deployment.name} may have, and how to recognise them", found)
    if diagnosis.blind_spots:
        yield _Section("Blind spots", diagnosis.blind_spots)
    if diagnosis.next_steps:
        yield _Section("What to collect next", diagnosis.next_steps)


def _when(event: Event) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(event.time))


def _events(events: Sequence[Event]) -> Iterator[_Section]:
    lines = ((_when(event), event.event, event.status, event.process, event.detail) for event in events)
    if events:
        yield _Section("Events", listing=["  ".join(map(str, filter(None, line))) for line in lines])
    for event in events:
        if event.requests:
            yield _Section(f"Requests of {event.event} at {_when(event)}", [", ".join(event.requests)])
        for group in event.stack_groups:
            yield _Section(f"Stack of {', '.join(group.processes)} at {_when(event)}", listing=list(_stack(group)))


def _finding(finding: Finding, *, is_cause: bool) -> _Section:
    title = (
        f"{'Cause' if is_cause else 'Followed by'}: {finding.verdict} ({finding.confidence}) in {finding.deployment}"
    )
    summary = (
        finding.summary
        + (" The ranks have finished more steps since then, so this does not explain a later stall.") * finding.outlived
    )
    if not is_cause:
        return _Section(title, [summary])
    facts = {
        "Culprits": ", ".join(finding.culprits) or "not known",
        "Waiting": ", ".join(finding.waiting),
        "Known bug": finding.known_bug,
        "What to do": finding.advice,
        "Fingerprint": finding.fingerprint,
        "Incident": finding.incident,
    }
    listing = request_lines(finding.requests)
    for side in finding.divergence.sides if finding.divergence else ():
        listing.append(f"{', '.join(side.processes)}: {side.operation or 'never issues it'}")
        listing += (f"    {_frame(frame)}" for frame in side.call_site)
    return _Section(title, [summary, *(f"{name}: {value}" for name, value in facts.items() if value)], listing)


def request_lines(requests: Sequence[StalledRequest | ScheduledRequest]) -> list[str]:
    stalled = (request for request in requests if isinstance(request, StalledRequest))
    lines = [f"{request.id}: {request.state} for {request.still_seconds:.0f} s" for request in stalled]
    if scheduled := [request for request in requests if isinstance(request, ScheduledRequest)]:
        lines.append("Requests in the step at fault:")
        lines += (f"    {r.id}: {r.state}, {r.as_option().replace(',', ', ')}" for r in scheduled[:_MAX_REQUESTS])
        lines += [f"    ... and {len(scheduled) - _MAX_REQUESTS} more"] * (len(scheduled) > _MAX_REQUESTS)
    return lines


def counts(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in values.items() if count) or "-"


def _table(processes: Sequence[ProcessReport]) -> list[str]:
    rows = [("process", "pid", "steps", "collectives", "now")]
    rows += [
        (p.name, str(p.pid or "-"), counts(p.steps), counts({**p.collectives, **p.transfers}), p.activity)
        for p in processes
    ]
    return aligned(rows)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _gpu(gpu: Gpu) -> str:
    facts = (
        gpu.uuid,
        gpu.lost and "has fallen off the bus",
        gpu.utilization is not None and f"{gpu.utilization:.0%} busy",
        gpu.memory_activity is not None and f"memory {gpu.memory_activity:.0%} active",
        gpu.power_watts and f"{gpu.power_watts:.0f} W",
        *gpu_faults(gpu),
    )
    return ", ".join(str(fact) for fact in facts if fact)


def gpu_faults(gpu: Gpu) -> list[str]:
    faults = (
        gpu.throttled_by and f"throttled by {' and '.join(gpu.throttled_by)}",
        gpu.uncorrected_ecc_errors and f"{gpu.uncorrected_ecc_errors} uncorrected ECC errors",
        gpu.nvlink_errors and f"{gpu.nvlink_errors} NVLink errors",
        gpu.xids and f"Xid {' and '.join(gpu.xids)}",
    )
    return [str(fault) for fault in faults if fault]


def _stack(group: StackGroup) -> Iterator[str]:
    shown = _INNERMOST_FRAMES if group.parts_at is None else group.parts_at + 3
    for index, frame in enumerate(group.stack[:shown]):
        yield _frame(frame) + ("   <- the ranks diverge here" if index == group.parts_at else "")
    if len(group.stack) > shown:
        yield f"... and {len(group.stack) - shown} outer frames"


def _threads_and_tasks(processes: Sequence[ProcessReport], suffix: str) -> Iterator[_Section]:
    for process in processes:
        others = [thread for thread in process.threads or () if thread.stack != process.stack]
        for title, stacks in (("Other threads", others), ("Asyncio tasks", process.tasks)):
            listing = []
            for named in stacks or ():
                listing.append(named.name + f", and {named.count - 1} more with this stack" * (named.count > 1))
                listing += (f"    {line}" for line in _stack(StackGroup(process.deployment, (), named.stack, None)))
            if listing:
                yield _Section(f"{title} of {process.name}{suffix}", listing=listing)


def _frame(frame: Frame) -> str:
    file = re.sub(r".*/(site-packages|dist-packages|python3\.\d+)/", "", frame.file)
    return f"{frame.function} ({file}:{frame.line})"


def _scheduler_outputs(processes: Sequence[ProcessReport], suffix: str) -> Iterator[_Section]:
    workers = [process for process in processes if process.scheduler_output and "worker" in process.roles]
    by_listing: dict[tuple[str, ...], list[str]] = {}
    for process in workers or [process for process in processes if process.scheduler_output]:
        fields = ((k, json.dumps(v)) for k, v in (process.scheduler_output or {}).items() if v or type(v) is int)
        fields = (field for field in fields if field[0] != "requests")  # the finding lists them
        listing = tuple(f"{key}: {value[:_MAX_VALUE]}{'...' * (len(value) > _MAX_VALUE)}" for key, value in fields)
        by_listing.setdefault(listing, []).append(process.name)
    for listing, names in by_listing.items():
        yield _Section(f"Scheduler output on {', '.join(names)}{suffix}", listing=listing)
