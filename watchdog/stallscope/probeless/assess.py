"""Assesses a vLLM without the probe. Logs and stacks prove less than journals, so the rules' findings are narrowed."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from stallscope import reports
from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import Diagnosis, ProcessEvidence, Quote
from stallscope.model.evidence import Evidence
from stallscope.model.finding import ADVICE, Confidence, Finding, Status, Verdict, in_order, worst
from stallscope.model.snapshot import UNNUMBERED, UNTIMED, Deployment, Identity, Process
from stallscope.probeless import inferences, messages
from stallscope.probeless.context import UNNAMED_GROUP, DeploymentBuilder
from stallscope.probeless.observations import Observations
from stallscope.probeless.topology import topology_of
from stallscope.rules import Assessment, Limits, RuleContext, State, causes, stalls, verdicts
from stallscope.rules import messages as words
from stallscope.rules.activity import Activity
from stallscope.rules.context import Cause, Effect
from stallscope.rules.status import phase_of
from stallscope.rules.verdicts import collective_mismatch
from stallscope.vllm import frames, known_bugs

# vLLM logs a wait on a queue after this long, and no healthy step takes as long.
_LONG_WAIT_SECONDS = 60
# vLLM's own limit for a step, which no compile while serving comes near.
_HUNG_SECONDS = 300
# NCCL sets up a communicator in seconds.
_CONNECTING_SECONDS = 180
# For how long a start may stand still at each step. Another node may still be pulling its image, and a warm-up may
# build kernels. Loading has no limit, since a download logs nothing.
_START_UP_LIMITS = {"nccl": _CONNECTING_SECONDS, "placement": 300, "rendezvous": 600, "warm_up": 3600}


class _ObservedContext(RuleContext):
    @cached_property
    def activities(self) -> Mapping[str, Activity]:
        """A stack does not show whether a process is at work, nor whom it waits for outside of vLLM."""
        unknown = {"is_at_work": False, "awaits_outsider": False, "awaits_unseen_worker": False}
        found = super().activities
        return {name: found[name]._replace(**unknown) for name in self.now.by_name}  # type: ignore[arg-type]

    @cached_property
    def may_lack_a_stop(self) -> bool:
        return False


class Explanation(NamedTuple):
    assessment: Assessment
    doubt: Unseen | None
    """Why the status is `unknown`."""
    quotes: tuple[Quote, ...]
    next_steps: tuple[str, ...]

    @property
    def diagnosis(self) -> Diagnosis:
        whole = reports.diagnosis([self.assessment], (), time.time(), 0)
        processes = whole.processes if self.assessment.activities else ()
        return replace(whole, processes=processes, quotes=self.quotes, next_steps=self.next_steps)


class Explainer:
    def __init__(self, observations: Observations, limits: Limits) -> None:
        self._observations = observations
        inferences.add_scrapes(observations)
        self.topology = topology = topology_of(observations)
        inferences.add_silent_ranks(topology, observations)
        self._failures = inferences.own_failures(topology, observations)
        self._by_name = {process.name: process for process in topology.processes}
        self._endings = {process.ending for process in topology.processes} - {None}
        self._waited_seconds = inferences.waited_seconds(topology, observations)
        self._is_in_start_up = inferences.is_in_start_up(topology, observations)
        self.deployment = DeploymentBuilder(topology, observations, self._failures).deployment()
        # The waits count as seen twice. Whether the stacks are enough for that is for `_is_supported` to say.
        self._context = _ObservedContext(self.deployment, self.deployment, limits)

    def explain(
        self, run: str = "", *, unchanged_seconds: float | None = None, needs_second_round: bool = False
    ) -> Explanation:
        """`--attach` samples round after round. It gives how long the stacks have been the same, if it knows."""
        topology, observations, cause = self.topology, self._observations, self._cause()
        doubt = self._doubt() if cause is None else Unseen.UNCONFIRMED if needs_second_round else None
        cause = None if doubt else cause
        state = State(Status.UNKNOWN, is_ready=True) if doubt else self._state(cause, unchanged_seconds)

        notes, steps = [*observations.notes, *topology.notes], tuple[str, ...]()
        if cause and observations.incident:
            steps = (messages.OPEN_INCIDENT,)
        elif cause and not cause.is_proof and not cause.known_bug:
            steps = (messages.USE_PROBE,) if cause.culprits else (messages.TAKE_STACKS, messages.USE_PROBE)
        elif doubt in messages.DOUBTS:
            why, steps = messages.DOUBTS[doubt]
            notes.append(doubt.says(f"{why} {messages.what_was_seen(topology, observations)}".strip()))
        is_suspect = cause or doubt in (*messages.DOUBTS, Unseen.UNCONFIRMED)
        if is_suspect and not (cause and (cause.known_bug or self._failures or observations.incident)):
            notes += messages.bugs_to_rule_out(topology, observations)
        if observations.sampled_seconds and doubt is not Unseen.EVIDENCE_FAILED:
            notes.append(messages.NO_WORKER if doubt is Unseen.NO_WORKER else messages.STACKS_ONLY)

        shown = self._without_counters(run)
        assessment = Assessment(
            RuleContext(shown, evidence=self._evidence()),
            (cause,) if cause else (),
            state,
            phase_of(self._context) if topology.processes and not self._is_in_start_up else shown.processes[0].phase,
            blind_spots=tuple(notes),
            activities={p.name: f"is {messages.activity(p).partition(', at ')[0]}" for p in topology.processes},
        )
        by_relevance = sorted(topology.processes, key=lambda process: not (cause and process.name in cause.culprits))
        return Explanation(assessment, doubt, messages.quotes(by_relevance, observations), steps)

    def _state(self, cause: Finding | None, unchanged_seconds: float | None) -> State:
        sampled_seconds, limits = self._observations.sampled_seconds, self._context.limits
        if cause is None:
            is_starting = bool(sampled_seconds) and any(process.place.is_starting for process in self._by_name.values())
            return State(Status.STARTING if is_starting else Status.HEALTHY, is_ready=not is_starting)
        has_exited = self._observations.has_exited and cause.verdict in (Verdict.RANK_FAILED, Verdict.STARTUP_STALLED)
        if has_exited or self._endings & {"died", "sizes_differ"}:
            return State(Status.CRASHED, is_ready=False, is_down=True)
        if self._observations.incident:
            status = worst([self._observations.incident.status, Status.DEGRADED])
            return State(status, is_ready=False, is_down=status is not Status.DEGRADED)
        # Files do not say for how long, but people collect them of a server that they have given up on.
        seconds = max(sampled_seconds, limits.stall_seconds) if sampled_seconds else math.inf
        is_hung = (seconds if unchanged_seconds is None else unchanged_seconds) >= limits.hang_seconds
        return State(Status.HUNG if is_hung else Status.DEGRADED, is_ready=False, is_down=True)

    def _cause(self) -> Finding | None:
        context, incident = self._context, self._observations.incident
        if incident and incident.verdict:  # the probe saw more than any log shows
            finding = self._finding(incident.verdict, incident.summary, ADVICE[incident.verdict])
            return replace(
                finding, confidence=incident.confidence, culprits=incident.culprits, known_bug=incident.known_bug
            )
        found = verdicts.with_consequences(context, [*collective_mismatch.find(context)], _suspicions)
        cause = next((cause.finding for cause in found if self._is_supported(cause.finding)), None)
        # gloo aborts when two ranks send different sizes, though it does not say which two.
        aborted = [process.name for process in self.topology.processes if process.ending == "sizes_differ"]
        if aborted and not (cause and cause.verdict in (Verdict.COLLECTIVE_MISMATCH, Verdict.RANK_FAILED)):
            names = words.names(name for name in aborted if not name.startswith("process")) or "a process"
            summary = (
                f"gloo aborted {names} because another rank's collective had a different size. Either may be at fault."
            )
            cause = causes.proof(context, Verdict.COLLECTIVE_MISMATCH, at=UNTIMED, summary=summary, blamed=()).finding
        cause = self._as_observed(cause) if cause else self._stalled_start() or self._without_culprit()
        return known_bugs.name(self.deployment, [cause])[0] if cause and self.deployment.processes else cause

    def _is_supported(self, finding: Finding) -> bool:
        """One dump of a healthy server also shows ranks that wait. Operations that cannot meet are another matter."""
        verdict, observations, everyone = finding.verdict, self._observations, self.topology.processes
        is_certain = verdict in (Verdict.RANK_FAILED, Verdict.COLLECTIVE_MISMATCH, Verdict.ENGINE_STALLED)
        if is_certain or observations.sampled_seconds:
            return True
        culprits = [self._by_name[name] for name in finding.culprits]
        involved = [*culprits, *(self._by_name[name] for name in finding.waiting)]
        groups = {process.place.group for process in involved if process.place.doing == "collective"}
        doings = {process.place.doing for process in everyone if process.record.samples}
        # In the second case, a rank has left the step that its peer and its engine are still in.
        if verdict is Verdict.DEADLOCK and (len(groups) > 1 or doings >= {"collective", "awaits_rpc", "awaits_reply"}):
            return True
        has_two_dumps = any(len(process.record.samples) > 1 for process in involved)
        if verdict is Verdict.STARTUP_STALLED:
            is_long = max(inferences.connecting_seconds(observations), self._waited_seconds) >= _CONNECTING_SECONDS
            has_timed_out = any(p.record.ending and p.record.ending.error == "rendezvous" for p in involved)
            return (is_long and "rendezvous" in doings) or has_two_dumps or has_timed_out
        has_numbers = any(process.record.operations for process in involved)
        ranks = max(2, self.topology.size("tp"), sum(bool(process.record.operations) for process in everyone))
        may_be_more = "tp" not in self.topology.config and any(process.ending == "timed_out" for process in culprits)
        if verdict is Verdict.DEVICE_STALLED and has_numbers and (len(culprits) < ranks or may_be_more):
            return False  # the ranks that are not in the log may be the cause
        if not has_numbers and all(p.place.doing == "unknown" or not p.record.samples for p in culprits):
            return False
        if has_numbers and verdict is Verdict.RANK_STALLED:
            return True
        # A healthy GPU server spends most of its time waiting for its GPUs and its queues.
        is_unusual = any(process.place.doing in ("busy", "collective") for process in involved)
        has_waited = self._waited_seconds >= _LONG_WAIT_SECONDS or "timed_out" in self._endings
        return has_waited or (has_two_dumps and is_unusual)

    def _as_observed(self, finding: Finding) -> Finding:
        """Only the differing operations themselves are proof. The numbers and times that are not known are left out."""
        finding = replace(finding, since=None, confidence=Confidence.SUSPECTED)
        verdict, divergence, names = finding.verdict, finding.divergence, words.names(finding.culprits)
        if verdict is Verdict.RANK_FAILED:
            has_raised = any(self._by_name[name].ending == "raised" for name in finding.culprits)
            died = f"{names} died before any other error. It was killed, or crashed in native code."
            return replace(finding, summary=finding.summary if has_raised else died, waiting=())
        if verdict is Verdict.ENGINE_STALLED:
            return self._without_tokens(finding)
        if verdict is Verdict.STARTUP_STALLED:  # a rank that was not dumped may be waiting too
            finding = replace(finding, culprits=tuple(n for n in finding.culprits if self._by_name[n].record.samples))
            if not finding.culprits and (stalled := self._stalled_start()):
                return stalled
        numbered = {group for process in self.topology.processes for group in process.record.operations}
        if verdict is Verdict.COLLECTIVE_MISMATCH and (divergence is None or divergence.group in numbered):
            return replace(finding, confidence=Confidence.PROVED)
        if divergence and divergence.group == UNNAMED_GROUP:
            return finding

        idle = [name for name in finding.culprits if self._by_name[name].place.doing == "awaits_rpc"]
        if idle and len(idle) < len(finding.culprits):  # it left a step that its peers are still in
            waiting = in_order({*finding.waiting, *finding.culprits}.difference(idle))
            finding = replace(finding, culprits=tuple(idle), waiting=waiting)
        if verdict is Verdict.COLLECTIVE_MISMATCH and "sizes_differ" in self._endings:
            finding = replace(finding, confidence=Confidence.PROVED)
        if divergence:
            sides = (replace(s, step=None, operation=s.kind and words.kind(s.kind)) for s in divergence.sides)
            divergence = replace(divergence, number=UNNUMBERED, sides=tuple(sides))
        summary = messages.activities(self._by_name[name] for name in (*finding.culprits, *finding.waiting))
        return replace(finding, summary=summary, divergence=divergence)

    def _without_tokens(self, finding: Finding) -> Finding:
        names = words.names(finding.culprits)
        if self._observations.sampled_seconds:
            return replace(finding, summary=f"{names} is never idle, so it has requests, but no worker runs the model.")
        throughput = max(self._observations.throughput.values(), key=lambda throughput: throughput.starved_seconds)
        if not throughput.last.running:
            return finding
        # The statistics stand still too while the engine waits for a worker or a GPU.
        summary = f"{names} has made no token for {messages.duration(throughput.starved_seconds)}, with "
        summary += (
            f"{words.count(throughput.last.running, 'request')} running. It is stuck, or waits for a worker or a GPU."
        )
        if self.topology.replica_size > 1:
            return replace(
                finding, summary=summary, culprits=(), waiting=finding.culprits, advice=messages.FIND_THE_RANK
            )
        return replace(finding, summary=summary)

    def _stalled_start(self) -> Finding | None:
        observations, wait = self._observations, self._observations.start_up_wait
        if observations.has_served or observations.sampled_seconds:
            return None
        dumped = [process for process in self.topology.processes if process.record.samples]
        connecting = [p for p in dumped if frames.is_connecting(p.record.stack) and p.place.doing != "moving"]
        seconds = inferences.connecting_seconds(observations)
        if connecting and (seconds >= _CONNECTING_SECONDS or any(len(p.record.samples) > 1 for p in connecting)):
            names = [process.name for process in connecting]
            summary = f"{words.who(names, 'is')} still setting up process groups"
            summary += (
                f" after {messages.duration(seconds)}." if seconds >= _CONNECTING_SECONDS else " in a second dump."
            )
            return self._finding(Verdict.STARTUP_STALLED, summary, messages.START_UP_STALLS["nccl"][1], names)
        is_moving = any(process.place.doing == "moving" for process in dumped)
        # Notices alone do not show whether it was starting or serving.
        is_known = wait and (observations.has_start or observations.progress_at is not None or wait.step != "warm_up")
        if wait and is_known and wait.seconds >= _START_UP_LIMITS.get(wait.step, math.inf) and not is_moving:
            summary, advice = messages.START_UP_STALLS[wait.step]
            return self._finding(Verdict.STARTUP_STALLED, summary.format(messages.duration(wait.seconds)), advice)
        return None

    def _without_culprit(self) -> Finding | None:
        """Processes that waited in vain show a hang, though not whose it is."""
        observations, everyone = self._observations, self.topology.processes
        ranks = [process.name for process in everyone if process.is_worker and process.ending == "timed_out"]
        engines = [process for process in everyone if process.is_engine and process.place.doing == "awaits_reply"]
        # Only a step has a time limit, so an RPC's timeout shows that the engine has served.
        gave_up = [engine for engine in engines if engine.record.ending and engine.record.ending.error == "RPC"]
        seconds = max((engine.record.waited_seconds for engine in engines), default=0.0)
        limit = (
            _HUNG_SECONDS
            if observations.has_served
            else _START_UP_LIMITS["warm_up"]
            if not observations.has_start
            else math.inf
        )
        if ranks:
            summary = (
                f"{words.names(ranks)} timed out waiting for a peer. Suspect the ranks that did not time out, and the "
                "network."
            )
            verdict = Verdict.STARTUP_STALLED if self._is_in_start_up else Verdict.RANK_STALLED
            return self._finding(verdict, summary, messages.FIND_THE_RANK, ranks)
        if not gave_up and seconds < limit:
            return None
        names = [engine.name for engine in gave_up or engines]
        waited = (
            "waited for a worker's reply until vLLM's time limit ran out"
            if gave_up
            else (f"waited {messages.duration(seconds)} for a worker's reply")
        )
        summary = f"{words.names(names)} {waited}. A worker or a GPU hangs, and the log does not say which."
        return self._finding(Verdict.RANK_STALLED, summary, messages.FIND_THE_RANK, names)

    def _finding(self, verdict: Verdict, summary: str, advice: str, waiting: Iterable[str] = ()) -> Finding:
        """A suspicion without a culprit."""
        return Finding(
            self.deployment.name, verdict, Confidence.SUSPECTED, summary, (), in_order(waiting), advice=advice
        )

    def _doubt(self) -> Unseen | None:
        """Why a deployment without a finding still cannot be called healthy. That needs a good sign, and no bad one."""
        observations, everyone = self._observations, self.topology.processes
        if observations.sampled_seconds:
            has_worker = any(process.is_worker for process in everyone)
            return Unseen.EVIDENCE_FAILED if observations.has_gaps else None if has_worker else Unseen.NO_WORKER
        is_starved = any(throughput.is_starved for throughput in observations.throughput.values())
        has_dumps = any(record.samples for record in observations.records.values())
        logged_sign = observations.good_sign or (observations.came_up and observations.has_own_lines)
        has_good_sign = inferences.rests_or_works(self.topology) if has_dumps else bool(logged_sign)
        doubts = {
            Unseen.OTHER_ENGINE: observations.other_engine and not (observations.has_start or observations.throughput),
            Unseen.ONLY_VICTIMS: any(record.ending for record in observations.records.values()),
            Unseen.SLOW_OR_HUNG: self._waited_seconds or (is_starved and not observations.is_asleep),
            Unseen.FAILS_REQUESTS: observations.has_exited
            or observations.incident
            or (observations.error and observations.has_served),
            Unseen.USUAL_STACKS: has_dumps and not has_good_sign,
            Unseen.NO_TOKENS_SINCE: observations.unconfirmed,
            Unseen.ENDS_IN_START_UP: observations.has_start and not observations.has_served,
            Unseen.COLLECTIVES_AGREE: not has_good_sign and any(process.record.operations for process in everyone),
            Unseen.NO_SIGN: not has_good_sign or observations.error or observations.is_partly_read,
        }
        return next((doubt for doubt, holds in doubts.items() if holds), None)

    def _without_counters(self, run: str) -> Deployment:
        """Where no engine or worker was seen, a front end carries the release and the config."""
        whole, version = self.deployment, self._observations.version
        identity = Identity(
            "", ("frontend",), config=self.topology.config, versions={"vllm": version} if version else {}
        )
        front_end = Process("frontend0", identity, phase="serving" if self._observations.has_served else "loading")
        seen = [whole.by_name[name] for name in in_order(whole.by_name)] or [front_end]
        processes = (
            Process(
                p.name,
                replace(p.identity, key=run + p.name),
                p.alive,
                p.pid,
                "loading" if self._is_in_start_up else p.phase,
            )
            for p in seen
        )
        return Deployment(whole.name, tuple(processes), time.monotonic())

    def _evidence(self) -> Evidence:
        found, dump = {}, "py-spy" if self._observations.sampled_seconds else "dump"
        for process in self.topology.processes:
            record = process.record
            source = None if not record.stack else dump if record.samples else "traceback"
            found[process.name] = ProcessEvidence(
                record.stack or None, source, scheduler_output=record.scheduler_output
            )
        return Evidence(found)


def _suspicions(context: RuleContext) -> list[Cause]:
    """Logs and stacks do not show for how long a process has been idle, so only a wait shows a stalled start."""
    if not context.now.is_starting:
        return verdicts.suspicions(context)
    if (stall := stalls.find(context)) is None:
        return []
    living = (process for process in context.now.core if process.alive)
    last_work = max(max(p.progress, p.vitals.last_work) if p.vitals else context.now.taken for p in living)
    if context.age(last_work) < context.limits.stall_seconds:
        return []
    absent = [process for process in stall.holders if process.wait is None or process.is_stopped]
    first = (absent or stall.holders)[0]
    summary = f"The start makes no progress; {first.name} {words.doing(first, context.activities[first.name])}."
    blamed, effect = [process.name for process in absent], Effect(drains=True)
    cause = causes.suspicion(
        context, Verdict.STARTUP_STALLED, effect, at=stall.since, summary=summary, blamed=blamed, waiting=stall.waiting
    )
    return [cause]
