"""What is reported: the object behind /diagnose and every --json. Times are seconds since the epoch."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.canary import Canary
from stallscope.model.finding import BugExposure, Finding, Status, Verdict, worst
from stallscope.model.snapshot import Frame, Setup


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """None stands for what this card does not report."""

    uuid: str
    utilization: float | None = None
    memory_activity: float | None = None
    power_watts: float | None = None
    throttled_by: tuple[str, ...] = ()
    uncorrected_ecc_errors: int | None = None
    nvlink_errors: int | None = None
    xids: Mapping[str, int] = field(default_factory=dict)
    """How often each has occurred since the sidecar began to watch the GPU."""
    lost: bool = False
    """It has fallen off the bus, and reports no figures."""


CHILDS_STACK = "py-spy of its child"
"""The source of a stack that is not the process's own, but that of a child for whose start it waits."""


@dataclass(frozen=True)
class NamedStack:
    """The stack of a thread or an asyncio task, and how many of them in its process have that same stack."""

    name: str
    stack: tuple[Frame, ...]
    count: int = 1


@dataclass(frozen=True)
class ProcessEvidence:
    stack: tuple[Frame, ...] | None = None
    stack_source: str | None = None
    native_stack: tuple[Frame, ...] | None = None
    scheduler_output: Mapping[str, Any] | None = None
    os: Mapping[str, Any] | None = None
    gpu: Gpu | None = None
    threads: tuple[NamedStack, ...] | None = None
    tasks: tuple[NamedStack, ...] | None = None


@dataclass(frozen=True)
class StepReport:
    step: int
    kind: str
    opened: float
    tokens: int
    requests: int = 0


@dataclass(frozen=True, kw_only=True)
class ProcessReport(ProcessEvidence):
    deployment: str
    name: str
    roles: tuple[str, ...]
    host: str
    pid: int | None
    alive: bool = True
    phase: str = "serving"
    steps: Mapping[str, int] = field(default_factory=dict)
    collectives: Mapping[str, int] = field(default_factory=dict)
    transfers: Mapping[str, int] = field(default_factory=dict)
    sequence_lag: Mapping[str, int] = field(default_factory=dict)
    device_marks: Mapping[str, int] | None = None
    rdma_errors: Mapping[str, int] = field(default_factory=dict)
    """By how much each RDMA error counter of its node has risen while it has stood still."""
    last_progress: float | None = None
    activity: str = ""
    waits_for: tuple[str, ...] = ()
    recent_steps: tuple[StepReport, ...] = ()
    peer: str | None = None
    """The sidecar that reported it, if it runs on another node."""
    requests: int | None = None
    oldest_request_seconds: float | None = None
    rpc: str | None = None
    hand_overs: Mapping[str, float] = field(default_factory=dict)
    """The watched places on a request's way, each with the seconds for which it has been stuck."""
    hot_path: str | None = None
    """The probe's: `compiled` or `python`."""
    node: str | None = None
    gpu_uuid: str | None = None
    gpu_name: str | None = None


@dataclass(frozen=True)
class StackGroup:
    deployment: str
    processes: tuple[str, ...]
    stack: tuple[Frame, ...]
    parts_at: int | None
    """The index in `stack` of the outermost frame that another rank does not share."""


@dataclass(frozen=True)
class PatchReport:
    deployment: str
    id: str
    state: str
    reason: str
    code: str = "other"
    """The reason as a code, for programs."""


@dataclass(frozen=True)
class DeploymentReport:
    name: str
    status: Status
    phase: str
    versions: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[str, bool | int | str] = field(default_factory=dict)
    runner: str | None = None
    blind_spots: tuple[str, ...] = ()
    nccl_ras: str | None = None
    run: str = ""
    """Tells this start from the others, and is the same on every node."""
    succeeded: bool = False
    """It has ended and another runs in its place, so it no longer counts toward the node's status."""
    replaced_by: str | None = None
    """The name of a later start of it that overlapped this one."""
    blind_spot_details: tuple[BlindSpot, ...] = ()
    replicas: Mapping[int, Status] = field(default_factory=dict)
    """By DP rank. Replicas that run in lockstep all have the deployment's status."""
    ready: bool | None = None
    """Whether it should be given new requests. None in what an older release stored."""
    unready_replicas: tuple[int, ...] = ()
    canary: Canary | None = None
    known_bugs: tuple[BugExposure, ...] = ()
    setup: Setup | None = None
    lost_replicas: tuple[int, ...] = ()
    """Those that rescue has given up. They come back only with a restart."""

    @property
    def usable_replicas(self) -> tuple[int, ...]:
        return tuple(number for number in self.replicas if number not in self.lost_replicas)


_ENDED = ("stopping", "stopped")


def counted(deployments: Sequence[DeploymentReport]) -> Sequence[DeploymentReport]:
    """The deployments that count for the node: not one that has given way to another, or was stopped beside another."""
    present = [deployment for deployment in deployments if not deployment.succeeded] or deployments
    return [d for d in present if not (d.phase in _ENDED and d.status is Status.HEALTHY)] or present


@dataclass(frozen=True)
class Event:
    """One thing that happened to an incident."""

    time: float
    event: str
    """`incident_opened`, `status_changed`, `terminating`, `process_ended`, `restarted` or `incident_closed`."""
    status: Status | None = None
    process: str | None = None
    detail: str = ""
    stack_groups: tuple[StackGroup, ...] = ()
    """For a hang that came after the incident's evidence was taken: the stacks of that hang."""
    requests: tuple[str, ...] = ()
    """The ids of the requests that rescue has moved or ended."""


@dataclass(frozen=True)
class Quote:
    source: str
    line: int
    text: str


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    schema: int = 1
    status: Status
    findings: tuple[Finding, ...] = ()
    processes: tuple[ProcessReport, ...] = ()
    patches: tuple[PatchReport, ...] = ()
    blind_spots: tuple[str, ...] = ()
    deployments: tuple[DeploymentReport, ...] = ()
    stack_groups: tuple[StackGroup, ...] = ()
    taken: float | None = None
    quotes: tuple[Quote, ...] = ()
    """From `explain`: the lines that it relies on."""
    next_steps: tuple[str, ...] = ()
    events: tuple[Event, ...] = ()
    """What has happened to a stored incident."""
    blind_spot_details: tuple[BlindSpot, ...] = ()
    """`blind_spots` with their codes."""
    ready: bool | None = None
    """What `/ready` says. None in what a release before 0.3.0 stored."""

    def serving_as(self, name: str) -> str:
        """The deployment that now does the work of the one that was called `name`."""
        return next((each.replaced_by for each in self.deployments if each.name == name and each.replaced_by), name)

    def only(self, name: str | None) -> "Diagnosis":
        """The part about one deployment, or the whole if none is named."""
        if name is None:
            return self
        deployments = tuple(deployment for deployment in self.deployments if deployment.name == name)
        known = ", ".join(deployment.name for deployment in self.deployments) or "none"
        missing = Unseen.NO_SUCH_DEPLOYMENT.says(f"No deployment is called {name!r}. The sidecar sees these: {known}.")
        # If there is no deployment at all, this diagnosis's own blind spots say why.
        about = deployments[0] if deployments else Diagnosis(status=self.status) if self.deployments else self
        return replace(
            self,
            status=worst(deployment.status for deployment in deployments),
            findings=tuple(finding for finding in self.findings if finding.deployment == name),
            processes=tuple(process for process in self.processes if process.deployment == name),
            patches=tuple(patch for patch in self.patches if patch.deployment == name),
            deployments=deployments,
            ready=deployments[0].ready if deployments else None if self.deployments else self.ready,
            stack_groups=tuple(group for group in self.stack_groups if group.deployment == name),
        ).with_blind_spots(about.blind_spot_details if deployments else (missing, *about.blind_spot_details))

    def of_replica(self, number: int) -> tuple[Status, bool] | None:
        """The status and readiness of a DP replica. None if deployments are in sight and none has that replica."""
        deployments = counted(self.deployments)
        if seen := [deployment for deployment in deployments if number in deployment.replicas]:
            is_ready = not any(number in deployment.unready_replicas for deployment in seen)
            return worst(deployment.replicas[number] for deployment in seen), is_ready
        if not deployments:
            return self.status, self.ready is not False
        # A replica that is not in sight yet starts with its deployment. One on another node cannot be judged here.
        owners = [d for d in deployments if number >= 0 and (not d.config or number < int(d.config.get("dp", 1)))]
        if not owners:
            return None
        is_ready = all(d.ready or d.phase not in ("loading", "compiling", "capturing", *_ENDED) for d in owners)
        return Status.UNKNOWN, is_ready

    def with_blind_spots(self, spots: Sequence[BlindSpot]) -> "Diagnosis":
        return replace(self, blind_spots=tuple(spot.text for spot in spots), blind_spot_details=tuple(spots))


def merged(parts: Sequence[Diagnosis]) -> Diagnosis:
    """Joins the diagnoses of different deployments on one node. The worst comes first."""
    ranked = sorted(parts, key=lambda part: list(Status).index(worst(d.status for d in counted(part.deployments))))
    deployments = tuple(deployment for part in ranked for deployment in part.deployments)
    return replace(
        ranked[0],
        status=worst(deployment.status for deployment in counted(deployments)),
        ready=all(deployment.ready for deployment in counted(deployments)),
        findings=tuple(finding for part in ranked for finding in part.findings),
        processes=tuple(process for part in ranked for process in part.processes),
        patches=tuple(patch for part in ranked for patch in part.patches),
        deployments=deployments,
        stack_groups=tuple(group for part in ranked for group in part.stack_groups),
    ).with_blind_spots([spot for part in ranked for spot in part.blind_spot_details])


@dataclass(frozen=True)
class Restart:
    """A start of the deployment that came during an outage."""

    run: str
    shared_run: str
    cause: Finding | None = None
    """Why this start failed too, if it did."""
    vllm_version: str | None = None


@dataclass(frozen=True, kw_only=True)
class IncidentSummary:
    id: str
    verdict: Verdict
    deployment: str
    run: str
    summary: str
    opened: float
    closed: float | None = None
    terminated: float | None = None
    events: tuple[Event, ...] = ()
    shared_run: str = ""
    """As `deployments[].run`."""
    down_since: float | None = None
    """Since when it has kept the deployment from serving. None once the deployment has been seen to serve."""
    restarts: tuple[Restart, ...] = ()
    """One for each `restarted` event."""
    fingerprint: str | None = None
    """Its cause's."""

    @property
    def runs(self) -> tuple[str, ...]:
        return self.run, *(restart.run for restart in self.restarts)

    @property
    def status(self) -> Status | None:
        return next((event.status for event in reversed(self.events) if event.status), None)

    def events_of_start(self, before: int | None = None) -> list[Event]:
        """The events since the last restart, newest first. `before` is the position of the first one to leave out."""
        return list(itertools.takewhile(lambda event: event.event != "restarted", reversed(self.events[:before])))

    @property
    def failed_starts(self) -> Mapping[str, float]:
        """By shared run, when each start that it covers turned hung or crashed."""
        runs, found = iter(restart.shared_run for restart in self.restarts), dict[str, float]()
        run = self.shared_run
        for event in self.events:
            run = next(runs, run) if event.event == "restarted" else run
            if event.status in (Status.HUNG, Status.CRASHED):
                found.setdefault(run, event.time)
        return found or ({run: self.terminated} if self.terminated else {})

    @property
    def stopped_serving(self) -> float | None:
        """When it first turned hung or crashed."""
        return min(self.failed_starts.values(), default=None)


@dataclass(frozen=True, kw_only=True)
class Incident(IncidentSummary):
    format: int = 1
    diagnosis: Diagnosis
    journals: str | None = None
    """The folder that its sidecar watched. Sidecars of other folders may share the store, and leave it alone."""

    @property
    def with_events(self) -> Diagnosis:
        return replace(self.diagnosis, events=self.events)


@dataclass(frozen=True)
class Tally:
    """The sidecar's own counters."""

    incidents: Mapping[tuple[str, Verdict], int]
    sources_up: Mapping[str, bool]
    gpus: Mapping[tuple[str, str], Gpu] = field(default_factory=dict)
    """By deployment and process."""
    hangs: Mapping[str, int] = field(default_factory=dict)
    """By deployment: how often an incident has turned `hung`."""
    terminations: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """By deployment and result: `ended`, or the reason for a refusal."""
    outages: tuple[IncidentSummary, ...] = ()
    """The stored incidents that turned hung or crashed in the last hour, also under an earlier sidecar."""
    ongoing: tuple[Incident, ...] = ()
    """The outages that last until now, also of deployments that are no longer in sight."""

    def only(self, name: str | None) -> "Tally":
        return replace(
            self,
            incidents={key: count for key, count in self.incidents.items() if name in (None, key[0])},
            hangs={key: count for key, count in self.hangs.items() if name in (None, key)},
            terminations={key: count for key, count in self.terminations.items() if name in (None, key[0])},
            outages=tuple(outage for outage in self.outages if name in (None, outage.deployment)),
            ongoing=tuple(outage for outage in self.ongoing if name in (None, outage.deployment)),
        )


DIAGNOSIS = TypeAdapter(Diagnosis)
INCIDENT = TypeAdapter(Incident)
