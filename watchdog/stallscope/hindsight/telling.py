"""Words for what the testimony shows. The rules' own would speak of numbers and times that were never seen."""

from collections.abc import Iterable, Iterator

from stallscope.hindsight.cast import Actor, Cast
from stallscope.model.diagnosis import Quote
from stallscope.model.testimony import Testimony
from stallscope.rules import wording
from stallscope_probe.bugs import BUGS, Exposure

_MAX_TOLD, _MAX_QUOTES = 5, 16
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


def activity(actor: Actor) -> str:
    """To follow "is" or "are"."""
    place, vitals, ending = actor.place, actor.sighting.vitals, actor.sighting.ending
    if vitals and vitals.is_stopped:
        return "stopped by a signal"
    where = f", at {wording.site(place.site)}" if place.site else ""
    if place.doing == "collective":
        article = "an" if place.kind.startswith("a") else "a"
        return (
            f"in {_PURPOSES.get(place.purpose, f'{article} {wording.kind(place.kind)} of group {place.group}')}{where}"
        )
    numbered = [op for each in actor.sighting.operations.values() for op in each.values()]
    if place.doing == "unknown" and numbered:
        op = min((op for op in numbered if op.is_pending), default=max(numbered))
        return f"{'in' if op.is_pending else 'past'} {wording.kind(op.kind)} {op.number}"
    if place.doing == "unknown" and ending:
        return "gone" if ending.kind == "died" else "past an error"
    return _DOINGS[place.doing] + where


def whereabouts(actors: Iterable[Actor]) -> str:
    camps: dict[str, list[str]] = {}
    for actor in actors:
        camps.setdefault(activity(actor), []).append(actor.name)
    told = [f"{wording.names(names)} {wording.agree(names, 'is', 'are')} {doing}" for doing, names in camps.items()]
    return "; ".join(told[:_MAX_TOLD]) + "."


def quotes(actors: Iterable[Actor], testimony: Testimony) -> tuple[Quote, ...]:
    found: list[Quote] = []
    for actor in actors:
        sighting = actor.sighting
        found += [*([sighting.ending.quote] if sighting.ending else []), *sighting.quotes]
        found += (quote for _, quote in sighting.notices[:1])
    statistics = [line.quote for lines in testimony.throughput.values() for line in lines][:4]
    return tuple(dict.fromkeys([*found[:_MAX_QUOTES], *(statistics or filter(None, [testimony.ready]))]))


def bugs_to_rule_out(cast: Cast, testimony: Testimony) -> Iterator[str]:
    config = {"draft_tp": cast.size("tp"), **cast.config}
    for bug in BUGS:
        if bug.fits(config) and bug.exposure(testimony.version, config.get("runner")) is Exposure.AFFECTED:
            yield f"This release and config have the known bug {bug.id}, though nothing here shows it. {bug.fix}"
