"""Before vLLM serves, none of its processes shows any work."""

from collections.abc import Sequence

from stallscope.model.diagnosis import CHILDS_STACK, ProcessEvidence
from stallscope.model.finding import Verdict
from stallscope.model.snapshot import Deployment, Process, StartPlace
from stallscope.rules import causes, messages
from stallscope.rules.context import Cause, Effect, RuleContext
from stallscope.rules.stalls import Stall
from stallscope.vllm import frames

_DOING = {
    StartPlace.NCCL_START: "waits for NCCL to start, which needs every rank to reach every other",
    StartPlace.RENDEZVOUS: "waits at the rendezvous, where all ranks must meet",
    StartPlace.RAY_PLACEMENT: "waits for Ray to place its workers, which needs enough free GPUs in the cluster",
    StartPlace.CHILD: "waits for a process that it has started",
    StartPlace.OTHER_PROCESS: "waits for another of vLLM's processes",
    StartPlace.EVENT_LOOP: "waits for an engine or for one of its own threads, so read all of their stacks",
    StartPlace.DOWNLOAD: "is downloading, and no data arrives",
    StartPlace.WEIGHTS: "is loading the model's weights, and reads nothing",
    StartPlace.COMPILER: "is in a compiler that makes no progress, perhaps because of a stale lock file",
    StartPlace.ELSEWHERE: "makes no progress",
}
# Without these hooks, the probe would not tell where a process is, or that its start is over.
_NEEDED = frozenset({"steps", "requests", "notes"})
_MEETINGS = (StartPlace.NCCL_START, StartPlace.RENDEZVOUS)
# A node that pulls vLLM's image, or that an autoscaler adds, is often minutes late. It gets this many hang times.
_LATE_NODE_FACTOR = 10


def find(context: RuleContext, stall: Stall | None) -> Cause | None:
    """Loading may take 40 minutes, and others wait for it. So a start has stalled only if no process at all works."""
    deployment = context.now
    alive = [process for process in deployment.processes if process.alive]
    if not alive or not deployment.has_yet_to_serve or any(process.blind & _NEEDED for process in alive):
        return None
    since = max(_last_work(deployment, process) for process in alive)
    if context.age(since) < context.limits.hang_seconds:
        return None
    starting = [process for process in alive if _place(process)]
    blamed = _at_fault(context, starting, stall)
    meeting = [process for process in starting if _place(process) in _MEETINGS and process not in blamed]
    if not blamed and not meeting:
        return None
    summary = f"vLLM's start has made no progress for {context.age(since):.0f} s."
    first = (blamed or meeting)[0]
    summary += f" {first.name} {_doing(first)}."
    evidence = context.evidence.processes.get(first.name, ProcessEvidence())
    if (site := messages.site(frames.own_work(evidence.stack or ()))) and evidence.stack_source == CHILDS_STACK:
        summary += f" The first child was seen in {site}."
    elif site and not blamed:  # a culprit's frame is added to every suspicion
        summary += f" It was seen in {site}."
    if blamed and meeting:
        summary += f" {meeting[0].name} {_doing(meeting[0])}."
    if not blamed:
        summary += " stallscope cannot see some ranks, so check that they were started and can reach this node."
    awaits_a_node = _awaits_a_node(blamed, meeting)
    hangs = not awaits_a_node or context.age(since) >= _LATE_NODE_FACTOR * context.limits.hang_seconds
    return causes.suspicion(
        context,
        Verdict.STARTUP_STALLED,
        Effect(drains=hangs, hangs=hangs),  # it is not ready either way, and a drain would count as an outage
        at=since,
        summary=summary,
        blamed=[process.name for process in blamed],
        waiting=[process.name for process in starting],
    )


def _awaits_a_node(blamed: Sequence[Process], meeting: Sequence[Process]) -> bool:
    """NCCL starts after the rendezvous, so a wait for NCCL means that every node has come."""
    place = StartPlace.RAY_PLACEMENT if blamed else StartPlace.RENDEZVOUS
    return all(_place(process) is place and not process.is_stopped for process in blamed or meeting)


def _last_work(deployment: Deployment, process: Process) -> float:
    """A process that has not been sampled may be at work, unless its own node has seen it finish its start."""
    if process.vitals:
        return max(process.progress, process.vitals.last_work)
    has_started = process.origin and (process.phase == "serving" or process not in deployment.core)
    return process.progress if has_started else deployment.taken


def _place(process: Process) -> StartPlace | None:
    return process.vitals.start_place if process.vitals else None


def _at_fault(context: RuleContext, starting: Sequence[Process], stall: Stall | None) -> Sequence[Process]:
    """The processes that wait for no other one. There are none if the start may be waiting for one out of sight."""
    own_fault = (
        [process for process in starting if process.is_stopped]
        or [process for process in starting if (place := _place(process)) and not place.is_wait]
        or [process for process in starting if _place(process) is StartPlace.RAY_PLACEMENT]
        or [process for process in starting if process.vitals and process.vitals.awaited_children]
    )
    if own_fault or _lacks_workers(context.now):
        return own_fault
    engines = [process for process in starting if process.is_engine]
    workers = [p for p in starting if p.is_worker and p.phase != "serving" and not context.graph.is_idle(p)]
    if in_a_wait := (stall and stall.holders) or workers or engines:
        return in_a_wait
    servers = [p for p in starting if p.identity.port and _place(p) is StartPlace.EVENT_LOOP]
    return servers and [*servers, *(process for process in context.now.core if process.is_engine)]


def _lacks_workers(deployment: Deployment) -> bool:
    def expected(process: Process) -> int:
        config = process.identity.config
        replicas = 1 if config.get("executor") == "external_launcher" else int(config.get("dp", 1))
        return replicas * int(config.get("world_size", 1))

    return sum(process.is_worker for process in deployment.core) < max(map(expected, deployment.processes))


def _doing(process: Process) -> str:
    if process.is_stopped:
        return "is stopped by a signal"
    if process.vitals and (children := [str(pid) for pid in process.vitals.awaited_children]):
        return (
            f"waits for its child {messages.agree(children, 'process', 'processes')} {messages.names(children)}, "
            f"which {messages.agree(children, 'has', 'have')} no journal yet"
        )
    in_disk_wait = process.vitals is not None and process.vitals.state == "disk-sleep"
    return _DOING[_place(process) or StartPlace.ELSEWHERE] + ", and is stuck in a disk wait" * in_disk_wait
