"""Findings in plain words."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from stallscope.model.diagnosis import ProcessEvidence
from stallscope.model.evidence import Evidence
from stallscope.model.finding import Departure, Finding, Side, Verdict, in_order
from stallscope.model.snapshot import Deployment, Frame, Occupation, Operation, Process, Wait, WaitKind
from stallscope.rules.activity import Activity, Doing, is_idle
from stallscope.vllm import frames

_MAX_NAMES = 6


def names(processes: Iterable[str]) -> str:
    listed = in_order(processes)
    if len(listed) > _MAX_NAMES:
        return f"{', '.join(listed[: _MAX_NAMES - 1])} and {len(listed) - _MAX_NAMES + 1} others"
    return " and ".join(filter(None, (", ".join(listed[:-1]), *listed[-1:])))


def agree(subjects: Sequence[object], one: str, many: str) -> str:
    return one if len(subjects) == 1 else many


def who(processes: Sequence[str], verb: str) -> str:
    """The processes as a sentence's subject. The verb is given in the singular, and is made to agree."""
    plural = {"is": "are", "has": "have"}.get(verb, verb.removesuffix("s"))
    return f"{names(processes)} {agree(processes, verb, plural)}"


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def kind(name: str) -> str:
    return name.replace("_", "-")


def a_kind(name: str) -> str:
    return f"{'an' if name.startswith('a') else 'a'} {kind(name)}"


def operation(issued: Operation) -> str:
    call = issued.call
    details = (
        f"{issued.elements} x {call.dtype or 'elements'}" if issued.size else call.dtype,
        f"split #{issued.split:06x}" if issued.split else None,
        call.reduce_op,
        call.root is not None and f"root {call.root}",
        call.transport and f"over {call.transport}",
    )
    return f"{kind(call.kind)} ({', '.join(detail for detail in details if detail)})".removesuffix(" ()")


def site(stack: Sequence[Frame]) -> str:
    return ", called from ".join(f"{f.function} ({f.file.rpartition('/')[2]}:{f.line})" for f in stack[:2])


def departure(culprits: Sequence[str], found: Departure | None) -> str:
    if found is None:
        return ""
    where = f" at {site(found.call_site)}" if found.call_site else ""
    what = a_kind(found.kind) if found.change == "added" else f"the {kind(found.kind)}"
    return f" In step {found.step}, {names(culprits)} {found.change} {what}{where}."


def issues(side: Side) -> str:
    if side.operation is None:
        return f"{names(side.processes)} never {agree(side.processes, 'issues', 'issue')} it"
    return f"{who(side.processes, 'issues')} {side.operation}"


def place_in_step(side: Side, spec_tokens: object) -> str:
    step = " ".join(filter(None, (side.step_kind, "step")))
    if side.opens_step:
        return f"{who(side.processes, 'opens')} a new {step}"
    if side.draft_pass:
        return f"{who(side.processes, 'is')} in draft pass {side.draft_pass}" + f" of {spec_tokens}" * bool(spec_tokens)
    return f"{who(side.processes, 'is')} in the middle of a {step}"


def doing(process: Process, activity: Activity) -> str:
    """What a process is doing, to follow its name."""
    if not process.alive:
        return "has exited"
    if process.is_stopped:
        return "is stopped by a signal"
    if process.vitals and process.vitals.state == "disk-sleep":
        return "is in disk wait"
    if process.is_compiling:
        return "is compiling"
    if process.wait:
        return f"waits {waiting_place(process, process.wait)}"
    if process.vitals and process.vitals.state == Occupation.IN_COMPILER:
        return "is in a compiler that makes no progress, perhaps because of a stale lock file"
    if process.task_since is not None:
        return f"is in the RPC {process.rpc or 'that it read last'}"
    if activity.doing is Doing.ON_DEVICE:
        return "has work queued on its GPU"
    if activity.has_step:
        return f"is busy in step {process.steps[-1].serial}" if process.steps else f"is {process.phase}"
    if "accept" in process.hand_overs:
        return "has its event loop blocked" if process.held_since("accept") else "serves HTTP"
    return "is outside any step"


def with_details(finding: Finding, deployment: Deployment, evidence: Evidence, *, names_replica: bool) -> Finding:
    """Adds to a suspicion's summary where its culprit was seen, and which replicas it holds up."""
    culprits = [deployment.by_name[name] for name in finding.culprits if name in deployment.by_name]
    if finding.is_proof or not culprits or not all(process.alive for process in culprits):
        return finding
    first, added = culprits[0], ""
    # The culprits of these verdicts keep moving, so one stack of them says nothing.
    moving = (Verdict.STRAGGLER, Verdict.REQUEST_STALLED, Verdict.REQUESTS_UNANSWERED)
    if finding.verdict not in moving and not is_idle(first, first.wait):
        own = evidence.processes.get(first.name, ProcessEvidence())
        if place := frames.own_work(own.stack or ()) if own.stack_source in ("py-spy", "probe") else ():
            during = f", during the RPC {first.rpc}" if first.rpc else ""
            added += f" {first.name} was seen in {site(place)}{during}."
        elif first.rpc:
            added += f" The last RPC of {first.name} was {first.rpc}."
    added += _rdma_errors(deployment)
    held = [str(number) for number in sorted({p.identity.replica for p in culprits if p.is_worker or p.is_engine})]
    if names_replica and held:
        added += f" This holds up only {agree(held, 'replica', 'replicas')} {names(held)}."
    return replace(finding, summary=finding.summary + added)


def _rdma_errors(deployment: Deployment) -> str:
    by_host = {p.identity.host: p.vitals.rdma_errors for p in deployment.core if p.vitals and p.vitals.rdma_errors}
    rises = [f"{counter} on {host} by {rise}" for host, errors in by_host.items() for counter, rise in errors.items()]
    return f" RDMA errors rose during the stall, so suspect the network: {names(rises)}." if rises else ""


def how_to_see_workers(engine: Process) -> str:
    elsewhere = "run on a node whose sidecar is missing from --peers or does not answer"
    if "ray" not in str(engine.identity.config.get("executor")).lower():
        return f"The workers may run without the probe, or they {elsewhere}."
    return (
        "Ray's workers do not inherit the server's PYTHONPATH, so they may lack the probe. Run `stallscope "
        "install-probe FOLDER` on each node, and put FOLDER on the PYTHONPATH of `ray start` or of the runtime_env. "
        f"If they have it, they {elsewhere}."
    )


def coordinator_activity(parent: Process) -> str:
    if parent.identity.coordinator_pid is None:
        return "has exited"
    return "is stopped by a signal" if parent.held_since("coordinate") else "runs"


def waiting_place(process: Process, wait: Wait) -> str:
    """Where the process waits, in words that follow "waits"."""
    if wait.kind is WaitKind.COLLECTIVE:
        side, issued = process.group(wait.target), process.operation_of(wait)
        place = f"in {kind(issued.call.kind) if issued else 'collective'} {wait.number}"
        return f"{place} of group {side.name}" if side else place
    if wait.kind is WaitKind.RENDEZVOUS:
        return "at the rendezvous"
    if any(channel.id == wait.target and channel.is_queue for channel in process.channels):
        reading = "on its RPC queue" if process.is_worker else "on a reply queue"
        return reading if wait.kind is WaitKind.READ else "on a full queue"
    return f"in {'receive' if wait.kind is WaitKind.READ else 'send'} {wait.number}"
