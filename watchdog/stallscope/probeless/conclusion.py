"""Has the rules assess the observations, and adds what a reader needs: quotes, blind spots and next steps."""

from dataclasses import dataclass, field, replace

from stallscope import rules
from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.diagnosis import Quote
from stallscope.model.finding import Confidence, Finding, Status
from stallscope.model.snapshot import Deployment, Identity, Process
from stallscope.probeless import inferences, messages
from stallscope.probeless.context import DeploymentBuilder, period_of
from stallscope.probeless.observations import Observations
from stallscope.probeless.topology import ObservedProcess, topology_of


@dataclass(frozen=True)
class Conclusion:
    deployment: Deployment
    processes: list[ObservedProcess]
    status: Status
    findings: tuple[Finding, ...]
    blind_spots: tuple[BlindSpot, ...]
    quotes: tuple[Quote, ...]
    next_steps: tuple[str, ...]
    doubt: Unseen | None = None
    """Why the status is `unknown`."""
    front_end: Process = field(default_factory=lambda: Process("frontend0", Identity("frontend0", ("frontend",))))
    """It carries the release and the config where no engine or worker was seen."""


class Assessable:
    """Observations that are ready to be assessed."""

    def __init__(self, observations: Observations) -> None:
        self._observations = observations
        self.topology = topology = topology_of(observations)
        inferences.add_silent_ranks(topology, observations)
        self._failures = inferences.own_failures(topology, observations)
        self._period = period_of(topology, observations)
        builder = DeploymentBuilder(topology, observations, self._failures)
        self._deployment = builder.deployment(observations.name or "vllm", inferences.backlogs(topology, observations))

    def conclude(
        self, limits: rules.Limits, *, unchanged_seconds: float | None = None, needs_second_round: bool = False
    ) -> Conclusion:
        topology, observations = self.topology, self._observations
        period = replace(self._period, unchanged_seconds=unchanged_seconds, needs_second_round=needs_second_round)
        judged = rules.assess(rules.RuleContext(self._deployment, limits=limits, period=period))
        cause = next(iter(judged.findings), None)

        notes, steps = [*observations.notes, *topology.notes], tuple[str, ...]()
        if cause and cause.confidence is not Confidence.PROVED and not cause.known_bug:
            steps = (messages.USE_PROBE,) if cause.culprits else (messages.TAKE_STACKS, messages.USE_PROBE)
        elif judged.doubt in messages.DOUBTS:
            why, steps = messages.DOUBTS[judged.doubt]
            notes.append(judged.doubt.says(f"{why} {messages.what_was_seen(topology, observations)}".strip()))
        is_suspect = cause or judged.doubt in (*messages.DOUBTS, Unseen.UNCONFIRMED)
        if is_suspect and not (cause and (cause.known_bug or self._failures)):
            notes += messages.bugs_to_rule_out(topology, observations)
        by_relevance = sorted(topology.processes, key=lambda each: not (cause and each.name in cause.culprits))
        quotes = messages.quotes(by_relevance, observations)
        return Conclusion(
            self._deployment,
            topology.processes,
            judged.status,
            judged.findings,
            tuple(notes),
            quotes,
            steps,
            judged.doubt,
            self._front_end(),
        )

    def _front_end(self) -> Process:
        observations = self._observations
        versions = {"vllm": observations.version} if observations.version else {}
        identity = Identity("frontend0", ("frontend",), config=self.topology.config, versions=versions)
        return Process(identity.key, identity, phase="serving" if observations.ready else "loading")


def conclude(observations: Observations, limits: rules.Limits) -> Conclusion:
    return Assessable(observations).conclude(limits)
