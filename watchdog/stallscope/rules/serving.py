"""Whether a deployment should be given new requests, and whether a canary should ask."""

import math
from collections.abc import Sequence

from stallscope.model.finding import PROOFS, Confidence, Finding, Status, Verdict
from stallscope.model.links import linked_to
from stallscope.model.snapshot import COORDINATOR, Process
from stallscope.rules import status as statuses
from stallscope.rules.context import RuleContext
from stallscope.rules.verdicts import frontend_stalled

NEVER_READY = (Status.HUNG, Status.CRASHED, Status.STARTING)

# How long after its engines an API server may take to listen. A server that is no uvicorn is never seen to.
_LISTENING_SECONDS = 30.0
# Longer than a profiler pauses a process.
_STOPPED_SECONDS = 1.5


def is_ready(context: RuleContext, findings: Sequence[Finding], status: Status) -> bool:
    """A mistake here is cheap to undo, so a suspicion is enough."""
    if status in NEVER_READY or _has_yet_to_listen(context):
        return False
    if context.canary and context.canary.result == "answered":
        return True
    if _waits_for_a_stopped_process(context):
        return False
    return not any(_holds_up_new_requests(context, finding) for finding in suspicions(findings))


def suspicions(findings: Sequence[Finding]) -> list[Finding]:
    """The stalls that are suspected now. Beside a proof that holds, a suspicion is only its incident's past."""
    present = [finding for finding in findings if not finding.outlived]
    if any(finding.confidence is Confidence.PROVED for finding in present):
        return []
    return [finding for finding in present if finding.verdict is not Verdict.STRAGGLER]


def calls_for_a_canary(context: RuleContext, findings: Sequence[Finding]) -> bool:
    deployment = context.now
    is_resting = any(process.phase != "serving" or process.paused for process in deployment.core)
    is_resting |= any(process.task_since and process.rpc in ("sleep", "wake_up") for process in deployment.core)
    is_running = deployment.is_alive and not deployment.is_starting and context.stopped_at == math.inf
    return bool(suspicions(findings)) and is_running and not is_resting and not _has_yet_to_listen(context)


def held_by_confirmed_suspicion(context: RuleContext, findings: Sequence[Finding], status: Status) -> list[Process]:
    """The suspects of a hang whose canary went unanswered, and the engines and workers that work with them."""
    is_confirmed = status is Status.HUNG and context.canary is not None and context.canary.result == "unanswered"
    if not is_confirmed or not (present := suspicions(findings)):
        return []
    names = {name for finding in present for name in (*finding.culprits, *finding.waiting)}
    front_ends = [p for p in context.now.processes if p.name in names and not (p.is_worker or p.is_engine)]
    return [*(linked_to(context.now, names) or context.now.core), *front_ends]


def _holds_up_new_requests(context: RuleContext, finding: Finding) -> bool:
    if finding.verdict is Verdict.REQUEST_STALLED:  # until it is hung, others are served
        return False
    if COORDINATOR in finding.culprits:
        return frontend_stalled.needs_coordinator(context)
    if finding.verdict is Verdict.FRONTEND_STALLED:
        return len(finding.culprits) >= len(frontend_stalled.api_servers(context))
    if finding.verdict in PROOFS:  # suspected only because the groups may change
        return statuses.longest_wait(context, context.now.core) >= context.limits.stall_seconds
    return True


def _waits_for_a_stopped_process(context: RuleContext) -> bool:
    """The kernel says that it is not merely slow, so there is no need to wait for a suspicion."""
    core = context.now.core
    is_stopped = any(each.alive and each.is_stopped and context.quiet_for(each) >= _STOPPED_SECONDS for each in core)
    return is_stopped and statuses.longest_wait(context, core) >= _STOPPED_SECONDS


def _has_yet_to_listen(context: RuleContext) -> bool:
    deployment = context.now
    is_expected = any(process.alive and process.identity.port for process in deployment.processes)
    if not is_expected or any(each.real_steps for each in deployment.core):
        return False
    has_listened = any(process.identity.has_listened for process in deployment.processes)
    last_moved = max((process.progress for process in deployment.core), default=deployment.taken)
    return not has_listened and context.age(last_moved) < _LISTENING_SECONDS
