"""Finds the step in which ranks diverged, failed or stalled, and its requests. It is often not the newest step."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ValidationError

from stallscope.model.diagnosis import ProcessEvidence
from stallscope.model.finding import Finding, Verdict
from stallscope.model.scheduled_request import SamplingParams, ScheduledRequest
from stallscope.model.snapshot import Deployment, Process, Step

EMPTY_STEP = 0
"""In place of a serial, which a step with no tokens does not get."""

_BETWEEN_STEPS_SECONDS = 0.5
_MAX_REQUESTS = 512


class _Details(BaseModel):
    prompt_tokens: int | None = None
    sampling_params: SamplingParams | None = None


class _NewRequest(BaseModel):
    req_id: str
    prompt_token_ids_len: int | None = None
    num_computed_tokens: int | None = None


class _Output(BaseModel):
    """A scheduler output as a probe of any release has noted it."""

    step: int | None = None
    total_num_scheduled_tokens: int
    num_requests: int
    num_scheduled_tokens: dict[str, int]
    scheduled_new_reqs: list[_NewRequest] = []
    num_computed_tokens: dict[str, int] = {}
    num_spec_decode_tokens: dict[str, int] = {}
    requests: dict[str, _Details] = {}


def of_divergence(finding: Finding) -> dict[str, int | None]:
    """The serial of each diverging rank's step, by its name."""
    if finding.divergence is None:
        return {}
    sides = finding.divergence.sides
    steps = {name: side.step or None for side in sides for name in side.processes}
    if any(side.operation and not side.opens_step for side in sides):
        # A rank that begins a step while its peers are in the middle of theirs has ended its last one too early.
        early = (side for side in sides if side.opens_step and side.previous_step_kind == "real")
        steps |= {name: side.step - 1 for side in early if side.step for name in side.processes}
    if departure := finding.divergence.departure:
        steps.update(dict.fromkeys(finding.culprits, departure.step or None))
    for side in (side for side in sides if side.follows_empty_step and side.operation and not side.opens_step):
        steps.update(dict.fromkeys(side.processes, EMPTY_STEP))
    return steps


def with_failures(steps: Mapping[str, int | None], deployment: Deployment) -> dict[str, int | None]:
    """Adds the step in which a rank raised or died, for each process of its replica that has no step yet."""
    found = dict(steps)
    failed = (process for process in deployment.core if process.mark("raise") or not process.alive)
    for first in sorted(failed, key=_failed_at):
        if (step := _step_in_progress(first)) is None:
            continue
        for process in (p for p in deployment.core if p.identity.replica == first.identity.replica):
            if found.get(process.name) is None:
                found[process.name] = step.serial if process.is_worker else _engines_number(first, step)
    return found


def with_requests(finding: Finding, deployment: Deployment, evidence: Mapping[str, ProcessEvidence]) -> Finding:
    """The finding with the requests of its step, once the evidence has that step's scheduler output."""
    if finding.requests or not evidence or finding.verdict is Verdict.STRAGGLER:
        return finding
    diverged, by_replica = of_divergence(finding), dict[int, list[ScheduledRequest]]()
    for name in dict.fromkeys((*finding.culprits, *diverged)):
        process = deployment.by_name.get(name)
        if process is None or by_replica.get(process.identity.replica):
            continue
        step = None if name in diverged else _step_in_progress(process)
        serial = step.serial if step else diverged.get(name)
        if serial and (output := _output_of(process, serial, deployment, evidence)):
            by_replica[process.identity.replica] = list(_requests(output, process.identity.replica, serial))
    requests = [request for listed in by_replica.values() for request in listed]
    return replace(finding, requests=tuple(requests[:_MAX_REQUESTS]))


def _failed_at(process: Process) -> float:
    """A rank that dies without a word comes before the exceptions that its death causes."""
    return min((mark.at for mark in process.marks), default=-math.inf)


def _step_in_progress(process: Process) -> Step | None:
    """The step that a worker was in when it raised or died, or is in now. None if it was idle."""
    if raised := process.mark("raise"):
        at, was_stepping = raised.at, True
    else:
        died_between_steps = not process.alive and process.heartbeat - process.progress < _BETWEEN_STEPS_SECONDS
        at, was_stepping = math.inf, process.runs_step or died_between_steps
    step = next((step for step in reversed(process.steps) if step.opened <= at), None)
    return step if step and was_stepping and not step.opened < process.left_real_step <= at else None


def _engines_number(worker: Process, step: Step) -> int | None:
    """An engine counts only the steps that have tokens."""
    later = sum(other.kind == "real" and other.serial > step.serial for other in worker.steps)
    return worker.real_steps - later if step.kind == "real" else None


def _output_of(
    worker: Process, serial: int, deployment: Deployment, evidence: Mapping[str, ProcessEvidence]
) -> _Output | None:
    """Every process of a replica has the same scheduler outputs, so any of them will do for a rank that has died."""
    step = worker.step(serial)
    replica = (process for process in deployment.core if process.identity.replica == worker.identity.replica)
    for process in sorted(replica, key=lambda process: not process.is_worker):
        try:
            output = _Output.model_validate(evidence.get(process.name, ProcessEvidence()).scheduler_output)
        except ValidationError:
            continue
        has_its_size = step and (step.tokens, step.requests) == (output.total_num_scheduled_tokens, output.num_requests)
        if output.step == serial if process.is_worker else has_its_size:
            return output
    return None


def _requests(output: _Output, replica: int, serial: int) -> Iterator[ScheduledRequest]:
    new = {request.req_id: request for request in output.scheduled_new_reqs}
    for name, scheduled in output.num_scheduled_tokens.items():
        details, first = output.requests.get(name, _Details()), new.get(name)
        prompt = first.prompt_token_ids_len if first else details.prompt_tokens
        computed = first.num_computed_tokens if first else output.num_computed_tokens.get(name)
        yield ScheduledRequest(
            id=name,
            state="prefill" if first else _state(prompt, computed),
            replica=replica,
            step=serial,
            prompt_tokens=prompt,
            computed_tokens=computed,
            scheduled_tokens=scheduled,
            draft_tokens=output.num_spec_decode_tokens.get(name, 0),
            is_new=first is not None,
            sampling_params=details.sampling_params,
        )


def _state(prompt: int | None, computed: int | None) -> Literal["prefill", "decode", "unknown"]:
    """Only V0 gives no computed tokens, and it lists every prefill as new."""
    if computed is None:
        return "decode"
    return "unknown" if prompt is None else "prefill" if computed < prompt else "decode"
