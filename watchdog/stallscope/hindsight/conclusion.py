"""Decides how much the testimony can bear, and has the rules judge that."""

from dataclasses import dataclass, replace

from stallscope import known_bugs, rules
from stallscope.hindsight import places, telling
from stallscope.hindsight.cast import Actor, Cast, cast_of
from stallscope.hindsight.places import Place
from stallscope.hindsight.reconstruction import NOW, Reconstruction
from stallscope.model.diagnosis import Quote
from stallscope.model.finding import UNNUMBERED, Confidence, Finding, Status, Verdict, in_order
from stallscope.model.snapshot import Backlog, Deployment
from stallscope.model.testimony import MAX_PROCESSES, Ending, Testimony
from stallscope.rules import reporting, wording

_NOTICE_SECONDS = 60
_AT_WORK = ("/model_executor/", "/sample/", "cuda_graph", "cudagraph", "/attention/")


@dataclass(frozen=True)
class Conclusion:
    deployment: Deployment
    actors: list[Actor]
    status: Status
    findings: tuple[Finding, ...]
    blind_spots: tuple[str, ...]
    quotes: tuple[Quote, ...]
    next_steps: tuple[str, ...]


def conclude(testimony: Testimony, limits: rules.Limits) -> Conclusion:
    cast = cast_of(testimony)
    _add_the_silent(cast, testimony)
    failures = _own_failures(cast, testimony)
    seconds = testimony.sampled_seconds or max(limits.hang_seconds, _stalled_seconds(cast, testimony))
    seconds = max(seconds, limits.stall_seconds)
    backlogs = _backlogs(cast, testimony, seconds)
    deployment = Reconstruction(cast, testimony, failures, seconds).deployment(testimony.name or "vllm", backlogs)
    scene = rules.Scene(deployment, deployment, limits)
    findings = (
        [each for each in rules.findings_of(scene) if _is_borne_out(each, cast, testimony)] if cast.actors else []
    )
    findings = _with_gloos_word(scene, findings, cast)
    findings = known_bugs.name(deployment, [_retold(each, cast, testimony) for each in findings[:1]])

    steps: tuple[str, ...]
    notes = [*testimony.notes, *cast.notes]
    by_relevance = sorted(cast.actors, key=lambda actor: not (findings and actor.name in findings[0].culprits))
    if findings:
        has_died = any(each.kind in ("died", "sizes_differ") for a in cast.actors if (each := a.sighting.ending))
        status = Status.CRASHED if has_died else Status.HUNG if seconds >= limits.hang_seconds else Status.DEGRADED
        steps = () if findings[0].confidence is Confidence.PROVED or findings[0].known_bug else (telling.USE_PROBE,)
    else:
        status, why, steps = _without_finding(cast, testimony)
        notes += why
    if status not in (Status.HEALTHY, Status.STARTING) and not (findings and (findings[0].known_bug or failures)):
        notes += telling.bugs_to_rule_out(cast, testimony)
    quotes = telling.quotes(by_relevance, testimony)
    return Conclusion(deployment, cast.actors, status, tuple(findings), tuple(notes), quotes, steps)


def _add_the_silent(cast: Cast, testimony: Testimony) -> None:
    """Every rank that waits prints NCCL's timeout or gloo's error, so in a whole log the others are suspects."""
    endings = [each for actor in cast.actors if actor.is_worker and (each := actor.sighting.ending)]
    known = {actor.rank for actor in cast.actors if actor.is_worker}
    is_whole = testimony.has_start and not testimony.has_gaps and None not in known and "tp" in cast.config
    world = min(cast.replica_size * cast.size("dp"), MAX_PROCESSES)
    if is_whole and any(each.error == "watchdog" for each in endings):
        missing = (rank for rank in range(world) if rank not in known)
        cast.actors += (Actor(f"rank{rank}", ("worker",), rank, rank // cast.replica_size) for rank in missing)
    elif not is_whole and any(each.error == "watchdog" for each in endings):
        cast.actors = [
            a for a in cast.actors if a.place.doing != "unknown" or a.sighting.ending or a.sighting.operations
        ]
        cast.notes.append("The log may lack lines, so a rank's silence in it proves nothing.")
    if testimony.throughput and not any(actor.is_engine for actor in cast.actors):
        cast.actors += (Actor(f"engine{replica}", ("engine",), None, replica) for replica in testimony.throughput)


def _own_failures(cast: Cast, testimony: Testimony) -> dict[str, Ending]:
    """Exceptions and deaths, unless they came of a timeout or of a hang that the stacks show."""
    endings = {actor.name: each for actor in cast.actors if (each := actor.sighting.ending)}
    causes = [each.at for each in endings.values() if each.kind in ("timed_out", "sizes_differ")]
    if any(actor.sighting.samples for actor in cast.actors):
        causes += (at for actor in cast.actors for at, _ in actor.sighting.notices[:1] if testimony.ready)
    own = {
        n: each for n, each in endings.items() if each.kind in ("raised", "died") and all(each.at < at for at in causes)
    }
    if own:
        first = min(own.values(), key=lambda each: each.at)
        own = {
            n: each for n, each in own.items() if each.kind == first.kind and each.at.seconds - first.at.seconds <= 1
        }
        own = {n: each for n, each in own.items() if n.startswith("rank")} or own
        for actor in cast.actors:
            actor.place = Place("unknown", is_starting=actor.place.is_starting)  # all that came later follows
            actor.sighting.operations = {}
    return own


def _stalled_seconds(cast: Cast, testimony: Testimony) -> float:
    """What the log says, apart from any stack."""
    waits = [0.0]
    for actor in cast.actors:
        notices, ending = actor.sighting.notices, actor.sighting.ending
        if notices and (actor.is_engine or actor.place.kind == "broadcast_object"):
            waits.append(notices[-1][0].seconds - notices[0][0].seconds + _NOTICE_SECONDS)
        if ending and ending.kind == "timed_out":
            waits.append(_NOTICE_SECONDS)
    waits += (last.at.seconds - first.at.seconds for first, last in testimony.throughput.values())
    return max(waits)


def _backlogs(cast: Cast, testimony: Testimony, seconds: float) -> dict[int, Backlog]:
    if testimony.sampled_seconds:
        return {actor.replica: Backlog(1, NOW - seconds) for actor in cast.actors if _turns_in_vain(actor, cast)}
    waits = ("awaits_reply", "collective")
    if testimony.is_asleep or any(actor.place.doing in waits or actor.sighting.ending for actor in cast.actors):
        return {}
    return {
        replica: Backlog(last.running + last.waiting, NOW - starved, last.remote_kv)
        for replica, (first, last) in testimony.throughput.items()
        if (starved := last.at.seconds - first.at.seconds) >= _NOTICE_SECONDS
    }


def _turns_in_vain(engine: Actor, cast: Cast) -> bool:
    """An engine that never rests has requests, and then some worker should be seen in the model."""
    workers = [each for each in cast.actors if each.is_worker and each.replica == engine.replica]
    if not (engine.is_engine and workers and engine.place.doing in ("moving", "busy")) or engine.place.is_starting:
        return False
    names = {places.bare(frame) for sample in engine.sighting.samples for frame in sample[0]}
    rests = any(
        places.of(sample).doing == "idle" and "get" in map(places.bare, sample[0]) for sample in engine.sighting.samples
    )
    frames = {
        frame
        for each in workers
        for sample in each.sighting.samples
        for stack in sample
        for frame in places.own_frames(stack)
    }
    works = any(
        any(part in frame.file for part in _AT_WORK)
        or "synchronize" in frame.function
        or "prepare_inputs" in frame.function
        for frame in frames
    )
    return "run_busy_loop" in names and not rests and not works and len(engine.sighting.samples) >= 50


def _is_borne_out(finding: Finding, cast: Cast, testimony: Testimony) -> bool:
    """One dump of a healthy server also shows ranks that wait. Operations that cannot meet are another matter."""
    if testimony.sampled_seconds or finding.verdict in (
        Verdict.RANK_FAILED,
        Verdict.COLLECTIVE_MISMATCH,
        Verdict.ENGINE_STALLED,
    ):
        return True
    by_name = {actor.name: actor for actor in cast.actors}
    culprits = [by_name[name] for name in finding.culprits]
    involved = [by_name[name] for name in (*finding.culprits, *finding.waiting)]
    if (
        finding.verdict is Verdict.DEADLOCK
        and len({a.place.group for a in involved if a.place.doing == "collective"}) > 1
    ):
        return True
    has_two_dumps = any(len(actor.sighting.samples) > 1 for actor in involved)
    if finding.verdict is Verdict.STARTUP_STALLED:
        return has_two_dumps or any(a.sighting.ending and a.sighting.ending.error == "rendezvous" for a in involved)
    has_operations = any(actor.sighting.operations for actor in involved)
    everyone = max(2, cast.size("tp"), sum(bool(actor.sighting.operations) for actor in cast.actors))
    if finding.verdict is Verdict.DEVICE_STALLED and has_operations and len(culprits) < everyone:
        return False  # the ranks that are not in the log may be the cause
    if not has_operations and all(actor.place.doing == "unknown" or not actor.sighting.samples for actor in culprits):
        return False
    if has_operations and finding.verdict is Verdict.RANK_STALLED:
        return True
    # A healthy GPU server spends most of its time waiting for its GPUs and its queues.
    is_telling = any(actor.place.doing in ("busy", "collective") for actor in involved)
    return _stalled_seconds(cast, testimony) >= _NOTICE_SECONDS or (has_two_dumps and is_telling)


def _with_gloos_word(scene: rules.Scene, findings: list[Finding], cast: Cast) -> list[Finding]:
    """gloo aborts when two ranks send different sizes, though it does not say which two."""
    aborted = [
        actor.name for actor in cast.actors if actor.sighting.ending and actor.sighting.ending.kind == "sizes_differ"
    ]
    if not aborted or (findings and findings[0].verdict in (Verdict.COLLECTIVE_MISMATCH, Verdict.RANK_FAILED)):
        return findings
    who = wording.names(name for name in aborted if not name.startswith("process")) or "a process"
    summary = f"gloo ended {who} because a peer's operation had another size. Either may be at fault."
    return [reporting.cause(scene, Verdict.COLLECTIVE_MISMATCH, at=0, summary=summary, blamed=()).finding]


def _retold(finding: Finding, cast: Cast, testimony: Testimony) -> Finding:
    finding = replace(finding, since=None, confidence=Confidence.SUSPECTED)
    by_name, divergence = {actor.name: actor for actor in cast.actors}, finding.divergence
    numbered = {group for actor in cast.actors for group in actor.sighting.operations}
    if finding.verdict is Verdict.RANK_FAILED:
        died = f"{wording.names(finding.culprits)} died before any other error: killed, or a native crash."
        return replace(finding, summary=finding.summary if "raised" in finding.summary else died, waiting=())
    if finding.verdict is Verdict.ENGINE_STALLED:
        in_vain = f"{wording.names(finding.culprits)} never rests, so it has requests, yet no worker runs the model."
        return replace(finding, summary=in_vain) if testimony.sampled_seconds else finding
    if finding.verdict is Verdict.COLLECTIVE_MISMATCH and (divergence is None or divergence.group in numbered):
        return replace(finding, confidence=Confidence.PROVED)
    if divergence and divergence.group == "unnamed":
        return finding

    idle = [name for name in finding.culprits if by_name[name].place.doing == "awaits_rpc"]
    if idle and len(idle) < len(finding.culprits):  # it left a step that its peers are still in
        finding = replace(
            finding, culprits=tuple(idle), waiting=in_order({*finding.waiting, *finding.culprits} - {*idle})
        )
    summary = telling.whereabouts(by_name[name] for name in (*finding.culprits, *finding.waiting))
    if finding.verdict is Verdict.COLLECTIVE_MISMATCH and any(
        actor.sighting.ending and actor.sighting.ending.kind == "sizes_differ" for actor in cast.actors
    ):
        finding = replace(finding, confidence=Confidence.PROVED)
    if divergence:
        sides = tuple(
            replace(side, step=None, operation=side.kind and wording.kind(side.kind)) for side in divergence.sides
        )
        divergence = replace(divergence, number=UNNUMBERED, sides=sides)
    return replace(finding, summary=summary, divergence=divergence)


def _without_finding(cast: Cast, testimony: Testimony) -> tuple[Status, list[str], tuple[str, ...]]:
    everything = (telling.TAKE_STACKS, telling.TAKE_LOG, telling.USE_PROBE)
    dumped = [actor for actor in cast.actors if actor.sighting.samples]
    doings = {actor.place.doing for actor in dumped}
    if testimony.sampled_seconds:
        if any(actor.place.is_starting for actor in cast.actors):
            return Status.STARTING, [], ()
        return Status.HEALTHY, [], ()
    if any(actor.sighting.ending for actor in cast.actors):
        return (
            Status.UNKNOWN,
            ["Something hung or ended, but these lines come only from those that waited for it."],
            everything,
        )
    is_starved = any(not last.tokens and last.running + last.waiting for _, last in testimony.throughput.values())
    if _stalled_seconds(cast, testimony) or (is_starved and not testimony.is_asleep and not testimony.stopped):
        why = "Something was kept waiting. That fits a compile or a long step as well as a hang, and names no rank."
        return Status.UNKNOWN, [why], everything
    is_at_rest = doings <= {"idle", "awaits_rpc"} and any(actor.is_engine for actor in dumped)
    is_at_work = "moving" in doings and all(a.place.doing in ("moving", "awaits_rpc") for a in dumped if a.is_worker)
    if is_at_rest or is_at_work or (testimony.ready and not dumped):
        return Status.HEALTHY, [], ()
    if dumped:
        return Status.UNKNOWN, ["A healthy server can give these stacks too."], (telling.TAKE_STACKS, telling.TAKE_LOG)
    if testimony.has_start:
        return Status.UNKNOWN, ["The log ends during start-up, which can take 40 minutes."], everything
    if any(actor.sighting.operations for actor in cast.actors):
        why = "The recorded collectives agree. vLLM's own communicators and CUDA graphs bypass the Flight Recorder."
        return Status.UNKNOWN, [why], (telling.TAKE_STACKS, telling.USE_PROBE)
    return Status.UNKNOWN, ["No line here tells whether vLLM serves or hangs."], everything
