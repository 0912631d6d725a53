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
    "busy": "standing still",
    "moving": "at work",
    "unknown": "silent",
}

TAKE_STACKS = (
    "While it hangs, run `stallscope diagnose --pid PID` with any PID of that vLLM. Or run `py-spy dump --pid PID` for "
    "the engine and every worker, twice, a minute apart, and give those files too."
)
TAKE_LOG = (
    "Give the whole log of every node, from the start to at least six minutes after the last token, as in "
    "`kubectl logs --previous POD 2>&1 | stallscope explain -`."
)
USE_PROBE = "Start vLLM under `stallscope run`, which proves the next hang and names the rank."
_OTHER_STACKS = "Run `py-spy dump --pid PID` for each of its ranks while it hangs, and compare the stacks."
_EVERYTHING = (TAKE_STACKS, TAKE_LOG, USE_PROBE)

STACKS_ONLY = Unseen.STACKS_ONLY.says(
    "It has no probe, so only stacks are compared: nothing is proved, and a mismatch that does not hang is missed."
)
NO_WORKER = Unseen.NO_WORKER.says("No worker is in this process tree. Under Ray, give a worker's PID.")

# Why files do not settle it, and what to collect next.
DOUBTS = {
    Unseen.ONLY_VICTIMS: (
        "Something hung or ended, but these lines come only from those that waited for it.",
        (TAKE_LOG, TAKE_STACKS, USE_PROBE),
    ),
    Unseen.SLOW_OR_HUNG: (
        "Something was kept waiting. That fits a compile or a long step as well as a hang, and names no rank.",
        _EVERYTHING,
    ),
    Unseen.USUAL_STACKS: ("A healthy server can give these stacks too.", (TAKE_STACKS, TAKE_LOG)),
    Unseen.ENDS_IN_START_UP: ("The log ends during start-up, which can take 40 minutes.", _EVERYTHING),
    Unseen.COLLECTIVES_AGREE: (
        "The recorded collectives agree. vLLM's own communicators and CUDA graphs bypass the Flight Recorder.",
        (TAKE_STACKS, USE_PROBE),
    ),
    Unseen.NO_SIGN: ("No line here tells whether vLLM serves or hangs.", _EVERYTHING),
    Unseen.OTHER_ENGINE: (
        "This is not vLLM's log, and stallscope knows the lines of no other engine.",
        (_OTHER_STACKS,),
    ),
    Unseen.FAILS_REQUESTS: ("It ends with failed requests or an exit, and no line here gives the cause.", (TAKE_LOG,)),
}


def activity(process: ObservedProcess) -> str:
    """To follow "is" or "are"."""
    place, vitals, ending = process.place, process.record.vitals, process.record.ending
    if vitals and vitals.is_stopped:
        return "stopped by a signal"
    where = f", at {messages.site(place.site)}" if place.site else ""
    if place.doing == "collective":
        article = "an" if place.kind.startswith("a") else "a"
        return (
            f"in {_PURPOSES.get(place.purpose, f'{article} {messages.kind(place.kind)} of group {place.group}')}{where}"
        )
    numbered = [op for each in process.record.operations.values() for op in each.values()]
    if place.doing == "unknown" and numbered:
        op = min((op for op in numbered if op.is_pending), default=max(numbered))
        return f"{'in' if op.is_pending else 'past'} {messages.kind(op.kind)} {op.number}"
    if place.doing == "unknown" and ending:
        return "gone" if ending.kind == "died" else "past an error"
    return _DOINGS[place.doing] + where


def activities(processes: Iterable[ObservedProcess]) -> str:
    alike: dict[str, list[str]] = {}
    for process in processes:
        alike.setdefault(activity(process), []).append(process.name)
    told = [f"{messages.names(names)} {messages.agree(names, 'is', 'are')} {doing}" for doing, names in alike.items()]
    return "; ".join(told[:_MAX_ACTIVITIES]) + "."


def quotes(processes: Iterable[ObservedProcess], observations: Observations) -> tuple[Quote, ...]:
    found: list[Quote] = []
    for process in processes:
        record = process.record
        found += [*([record.ending.quote] if record.ending else []), *record.quotes]
        found += (quote for _, quote in record.notices[:1])
    statistics = [line.quote for lines in observations.throughput.values() for line in lines][:4]
    is_early = observations.other_engine or not observations.ready
    progress = statistics or filter(None, [observations.latest if is_early else observations.ready])
    return tuple(dict.fromkeys([*found[:_MAX_QUOTES], *progress, *(each.quote for each in observations.requests[-1:])]))


def what_was_seen(topology: Topology, observations: Observations) -> str:
    """For when it settles nothing."""
    told = [f"It is {observations.other_engine}'s."] if observations.other_engine else []
    if observations.has_start:
        told.append(
            f"vLLM {observations.version} started, and {'served' if observations.has_served else 'has not served'}."
        )
    for first, last in list(observations.throughput.values())[:1]:
        tokens = "tokens" if last.tokens else f"no token for {last.at.seconds - first.at.seconds:.0f} s"
        told.append(f"Its last statistics show {messages.count(last.running + last.waiting, 'request')} and {tokens}.")
    if heard := [each for each in topology.processes if each.place.doing != "unknown" or each.record.ending]:
        told.append(activities(heard))
    return " ".join(told)


def bugs_to_rule_out(topology: Topology, observations: Observations) -> Iterator[BlindSpot]:
    for bug in known_bugs.possible(topology.config, observations.version):
        text = f"This release and config have the known bug {bug.id}, though nothing here shows it. {bug.fix}"
        yield Unseen.POSSIBLE_KNOWN_BUG.says(text)
