"""What was observed, in plain words, and what to collect next."""

from collections.abc import Iterable, Iterator

from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.diagnosis import Quote
from stallscope.probeless.observations import Observations
from stallscope.probeless.topology import ObservedProcess, Topology
from stallscope.rules import messages
from stallscope.vllm import known_bugs

_MAX_QUOTES = 16
_MAX_ACTIVITIES = 5
_PURPOSES = {
    "batch": "the DP ranks' batch all-reduce",
    "finish": "the all-reduce that asks whether any DP rank is unfinished",
}
_DOINGS = {
    "transfer": "in a send or receive between pipeline stages",
    "device": "waiting for the GPU",
    "rendezvous": "at the rendezvous",
    "awaits_rpc": "waiting for the engine's next RPC",
    "awaits_reply": "waiting for a worker's reply",
    "idle": "idle",
    "busy": "not making progress",
    "moving": "at work",
    "unknown": "silent",
}

TAKE_STACKS = (
    "While it hangs, run `stallscope diagnose --pid PID` with any PID of that vLLM. Or run `py-spy dump --pid PID` for "
    "the engine and every worker, twice, a minute apart, and give those files too."
)
TAKE_LOG = (
    "Give the whole log of every node, from the start to at least six minutes after the last token, as in "
    "`kubectl logs --timestamps --previous POD 2>&1 | stallscope explain -`."
)
USE_PROBE = "Start vLLM under `stallscope run`, which proves the next hang and names the rank."
OPEN_INCIDENT = (
    "stallscope logged this finding itself. Its incident has the stacks: `stallscope history` lists the incidents of "
    "that node."
)
FIND_THE_RANK = "Restart the deployment. To find the rank next time, take stacks while it hangs."
_OTHER_STACKS = "Run `py-spy dump --pid PID` for each of its ranks while it hangs, and compare the stacks."
_EVERYTHING = (TAKE_STACKS, TAKE_LOG, USE_PROBE)

STACKS_ONLY = Unseen.STACKS_ONLY.says(
    "This vLLM has no probe, so stallscope can only compare its stacks. Stacks cannot prove a cause, and they miss a "
    "mismatch that does not hang."
)
NO_WORKER = Unseen.NO_WORKER.says("No worker is in this process tree. Under Ray, give a worker's PID.")

# The summary and the advice for each step at which a start may stand still.
START_UP_STALLS = {
    "placement": (
        "vLLM waited {} for a Ray placement group, so no worker could start.",
        "Run `ray status`. The cluster needs a free GPU for each rank, and one of them on the engine's own node.",
    ),
    "rendezvous": (
        "The start made no progress for {} while its processes waited for each other.",
        "Check that every node was started with the same parallel sizes, and can reach the master address and port.",
    ),
    "nccl": (
        "The ranks made no progress for {} after they began to set up NCCL, which takes seconds.",
        "Start it again with NCCL_DEBUG=INFO. Check that every rank runs, and check NCCL_SOCKET_IFNAME. If "
        "NCCL_P2P_DISABLE=1 helps, the fault is in the path between the GPUs, such as PCIe ACS or the IOMMU.",
    ),
    "warm_up": (
        "The model is loaded, and no worker has logged anything for {} since. That is longer than a warm-up takes.",
        "Take the workers' stacks. Look for a compiler that still runs, and for a stale lock file in a shared cache.",
    ),
}

# Why the files do not settle it, and what to collect next.
DOUBTS = {
    Unseen.ONLY_VICTIMS: (
        "A process hung or exited, but the log does not show which. It has lines only from the processes that waited "
        "for it, or it is cut off.",
        (TAKE_LOG, TAKE_STACKS, USE_PROBE),
    ),
    Unseen.SLOW_OR_HUNG: (
        "The log ends in a wait. It may be a hang, but a compile or a long step looks the same.",
        _EVERYTHING,
    ),
    Unseen.NO_TOKENS_SINCE: (
        "vLLM had requests, and no later line shows that it answered them. vLLM answers health checks, and begins a "
        "stream with a 200, even while it hangs.",
        _EVERYTHING,
    ),
    Unseen.USUAL_STACKS: ("A healthy server can have these stacks too.", (TAKE_STACKS, TAKE_LOG)),
    Unseen.ENDS_IN_START_UP: ("The log ends during start-up, which can take 40 minutes.", _EVERYTHING),
    Unseen.COLLECTIVES_AGREE: (
        "The recorded collectives agree, but vLLM's own communicators and CUDA graphs bypass the Flight Recorder.",
        (TAKE_STACKS, USE_PROBE),
    ),
    Unseen.NO_SIGN: ("These lines do not show whether vLLM serves or hangs.", _EVERYTHING),
    Unseen.OTHER_ENGINE: (
        "This is not vLLM's log, and stallscope cannot read the logs of other engines.",
        (_OTHER_STACKS,),
    ),
    Unseen.FAILS_REQUESTS: ("The log ends with an error or an exit, and no line gives the cause.", (TAKE_LOG,)),
}


def duration(seconds: float) -> str:
    """Rounded down, so that it is never more than the text shows."""
    return f"{seconds // 60:.0f} min" if seconds >= 120 else f"{seconds // 1:.0f} s"


def activity(process: ObservedProcess) -> str:
    """What a process is doing, in words that follow "is" or "are"."""
    place, vitals, ending = process.place, process.record.vitals, process.record.ending
    if vitals and vitals.is_stopped:
        return "stopped by a signal"
    where = f", at {messages.site(place.site)}" if place.site else ""
    if place.doing == "collective":
        return f"in {_PURPOSES.get(place.purpose, f'{messages.a_kind(place.kind)} of group {place.group}')}{where}"
    numbered = [op for group in process.record.operations.values() for op in group.values()]
    if place.doing == "unknown" and numbered:
        op = min((op for op in numbered if op.is_pending), default=max(numbered))
        return f"{'in' if op.is_pending else 'past'} {messages.kind(op.kind)} {op.number}"
    if place.doing == "unknown" and ending:
        return "gone" if ending.kind == "died" else "not running, after an error"
    return _DOINGS[place.doing] + where


def activities(processes: Iterable[ObservedProcess]) -> str:
    alike: dict[str, list[str]] = {}
    for process in processes:
        alike.setdefault(activity(process), []).append(process.name)
    told = [f"{messages.who(names, 'is')} {doing}" for doing, names in alike.items()]
    return "; ".join(told[:_MAX_ACTIVITIES]) + "."


def quotes(processes: Iterable[ObservedProcess], observations: Observations) -> tuple[Quote, ...]:
    found: list[Quote] = []
    for process in processes:
        record = process.record
        found += [*([record.ending.quote] if record.ending else []), *record.quotes]
        found += (notice.quote for notice in record.notices)
    starved_first = sorted(observations.throughput.values(), key=lambda throughput: not throughput.is_starved)
    statistics = [line.quote for throughput in starved_first[:2] for line in (throughput.first, throughput.last)]
    incident, wait = observations.incident, observations.start_up_wait
    progress: list[Quote | None] = (
        [*statistics]
        if statistics
        else [observations.good_sign or observations.came_up or observations.latest, wait.quote if wait else None]
    )
    unexplained = None if found else observations.error
    everything = [
        incident.quote if incident else None,
        *found[:_MAX_QUOTES],
        *progress,
        observations.unconfirmed,
        unexplained,
    ]
    return tuple(dict.fromkeys(filter(None, everything)))


def what_was_seen(topology: Topology, observations: Observations) -> str:
    """What the files do show, for a reader whom they leave without an answer."""
    told = [f"It is a log of {observations.other_engine}."] if observations.other_engine else []
    if observations.has_start:
        told.append(
            f"vLLM {observations.version} started, and {'served' if observations.has_served else 'has not served'}."
        )
    if throughput := max(observations.throughput.values(), key=lambda throughput: throughput.is_starved, default=None):
        still = f" for {duration(throughput.starved_seconds)}" if throughput.starved_seconds else ""
        tokens = "new tokens" if throughput.last.has_tokens else f"no new token{still}"
        told.append(f"Its last statistics show {messages.count(throughput.last.requests, 'request')} and {tokens}.")
    if heard := [process for process in topology.processes if process.place.doing != "unknown" or process.ending]:
        told.append(activities(heard))
    return " ".join(told)


def bugs_to_rule_out(topology: Topology, observations: Observations) -> Iterator[BlindSpot]:
    for bug in known_bugs.possible(topology.config, observations.version):
        text = f"This release and config have the known bug {bug.id}, though nothing here shows it. {bug.fix}"
        yield Unseen.POSSIBLE_KNOWN_BUG.says(text)
