"""Has the observations assessed, and adds what a reader needs: quotes, blind spots and next steps."""

import time
from dataclasses import replace
from typing import NamedTuple

from stallscope import reports, rules
from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import Diagnosis, ProcessEvidence, Quote
from stallscope.model.evidence import Evidence
from stallscope.model.finding import in_order
from stallscope.model.snapshot import Deployment, Identity, Process
from stallscope.probeless import inferences, messages
from stallscope.probeless.assess import ObservedContext, assess
from stallscope.probeless.context import DeploymentBuilder, period_of
from stallscope.probeless.observations import Observations
from stallscope.probeless.topology import topology_of
from stallscope.rules.status import phase_of
from stallscope.vllm import frames


class Explanation(NamedTuple):
    assessment: rules.Assessment
    doubt: Unseen | None
    """Why the status is `unknown`."""
    quotes: tuple[Quote, ...]
    next_steps: tuple[str, ...]

    @property
    def diagnosis(self) -> Diagnosis:
        whole = reports.diagnosis([self.assessment], (), time.time(), 0)
        processes = whole.processes if self.assessment.activities else ()
        return replace(whole, processes=processes, quotes=self.quotes, next_steps=self.next_steps)


class Assessable:
    """Observations that are ready to be assessed."""

    def __init__(self, observations: Observations) -> None:
        self._observations = observations
        self.topology = topology = topology_of(observations)
        inferences.add_silent_ranks(topology, observations)
        self._failures = inferences.own_failures(topology, observations)
        self._period = period_of(topology, observations)
        builder = DeploymentBuilder(topology, observations, self._failures)
        self.deployment = builder.deployment(observations.name or "vllm", inferences.backlogs(topology, observations))

    def explain(
        self,
        limits: rules.Limits,
        *,
        run: str = "",
        unchanged_seconds: float | None = None,
        needs_second_round: bool = False,
    ) -> Explanation:
        topology, observations = self.topology, self._observations
        period = replace(self._period, unchanged_seconds=unchanged_seconds, needs_second_round=needs_second_round)
        # The waits count as seen twice. Whether the stacks are enough for that is for `assess` to say.
        context = ObservedContext(self.deployment, self.deployment, limits, period=period)
        findings, state, doubt = assess(context)
        cause = next(iter(findings), None)

        notes, steps = [*observations.notes, *topology.notes], tuple[str, ...]()
        if cause and not cause.is_proof and not cause.known_bug:
            steps = (messages.USE_PROBE,) if cause.culprits else (messages.TAKE_STACKS, messages.USE_PROBE)
        elif doubt in messages.DOUBTS:
            why, steps = messages.DOUBTS[doubt]
            notes.append(doubt.says(f"{why} {messages.what_was_seen(topology, observations)}".strip()))
        is_suspect = cause or doubt in (*messages.DOUBTS, Unseen.UNCONFIRMED)
        if is_suspect and not (cause and (cause.known_bug or self._failures)):
            notes += messages.bugs_to_rule_out(topology, observations)
        if observations.sampled_seconds and doubt is not Unseen.EVIDENCE_FAILED:
            notes.append(messages.NO_WORKER if doubt is Unseen.NO_WORKER else messages.STACKS_ONLY)

        shown = self._without_counters(run)
        assessment = rules.Assessment(
            rules.RuleContext(shown, evidence=self._evidence()),
            tuple(findings),
            state,
            phase_of(context) if topology.processes else shown.processes[0].phase,
            blind_spots=tuple(notes),
            activities={p.name: f"is {messages.activity(p).partition(', at ')[0]}" for p in topology.processes},
        )
        by_relevance = sorted(topology.processes, key=lambda process: not (cause and process.name in cause.culprits))
        return Explanation(assessment, doubt, messages.quotes(by_relevance, observations), steps)

    def _without_counters(self, run: str) -> Deployment:
        """Where no engine or worker was seen, a front end carries the release and the config."""
        whole, version = self.deployment, self._observations.version
        identity = Identity(
            "", ("frontend",), config=self.topology.config, versions={"vllm": version} if version else {}
        )
        front_end = Process("frontend0", identity, phase="serving" if self._observations.ready else "loading")
        seen = [whole.by_name[name] for name in in_order(whole.by_name)] or [front_end]
        processes = (Process(p.name, replace(p.identity, key=run + p.name), p.alive, p.pid, p.phase) for p in seen)
        return Deployment(whole.name, tuple(processes), time.monotonic())

    def _evidence(self) -> Evidence:
        found = {}
        for process in self.topology.processes:
            seen = process.sighting
            dumped = frames.main_thread(seen.samples[-1]) if seen.samples else None
            stack = dumped or (seen.ending.stack if seen.ending else None) or None
            source = "traceback" if not dumped else "py-spy" if self._observations.sampled_seconds else "dump"
            found[process.name] = ProcessEvidence(
                stack, source if stack else None, scheduler_output=seen.scheduler_output
            )
        return Evidence(found)
