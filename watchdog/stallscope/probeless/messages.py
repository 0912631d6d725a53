"""What was observed, in plain words, and what to collect next."""

from collections.abc import Iterable, Iterator

from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import Quote
from stallscope.probeless.observations import Observations
from stallscope.probeless.topology import ObservedProcess, Topology
from stallscope.rules import messages, probeless
from stallscope.vllm import known_bugs

_MAX_QUOTES = 16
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
TAKE_LOG = "Give the whole log of every node, from the start to at least six minutes after the last token, with `2>&1`."
USE_PROBE = "Start vLLM under `stallscope run`, which proves the next hang and names the rank."
_EVERYTHING = (TAKE_STACKS, TAKE_LOG, USE_PROBE)

STACKS_ONLY = Unseen.STACKS_ONLY.says(
    "It has no probe, so only stacks are compared: nothing is proved, and a mismatch that does not hang is missed."
)
NO_WORKER = Unseen.NO_WORKER.says("No worker is in this process tree. Under Ray, give a worker's PID.")

# Why files do not settle it, and what to collect next.
DOUBTS = {
    Unseen.ONLY_VICTIMS: (
        "Something hung or ended, but these lines come only from those that waited for it.",
        _EVERYTHING,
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
}


def activity(process: ObservedProcess) -> str:
    """To follow "is" or "are"."""
    place, vitals, ending = process.place, process.sighting.vitals, process.sighting.ending
    if vitals and vitals.is_stopped:
        return "stopped by a signal"
    where = f", at {messages.site(place.site)}" if place.site else ""
    if place.doing == "collective":
        article = "an" if place.kind.startswith("a") else "a"
        return (
            f"in {_PURPOSES.get(place.purpose, f'{article} {messages.kind(place.kind)} of group {place.group}')}{where}"
        )
    numbered = [op for each in process.sighting.operations.values() for op in each.values()]
    if place.doing == "unknown" and numbered:
        op = min((op for op in numbered if op.is_pending), default=max(numbered))
        return f"{'in' if op.is_pending else 'past'} {messages.kind(op.kind)} {op.number}"
    if place.doing == "unknown" and ending:
        return "gone" if ending.kind == "died" else "past an error"
    return _DOINGS[place.doing] + where


def whereabouts(processes: Iterable[ObservedProcess]) -> str:
    return probeless.whereabouts((process.name, activity(process)) for process in processes)


def quotes(processes: Iterable[ObservedProcess], observations: Observations) -> tuple[Quote, ...]:
    found: list[Quote] = []
    for process in processes:
        sighting = process.sighting
        found += [*([sighting.ending.quote] if sighting.ending else []), *sighting.quotes]
        found += (quote for _, quote in sighting.notices[:1])
    statistics = [line.quote for lines in observations.throughput.values() for line in lines][:4]
    return tuple(dict.fromkeys([*found[:_MAX_QUOTES], *(statistics or filter(None, [observations.ready]))]))


def bugs_to_rule_out(topology: Topology, observations: Observations) -> Iterator[str]:
    for bug in known_bugs.possible(topology.config, observations.version):
        text = f"This release and config have the known bug {bug.id}, though nothing here shows it. {bug.fix}"
        yield Unseen.POSSIBLE_KNOWN_BUG.says(text)
