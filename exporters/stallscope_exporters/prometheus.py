"""The metrics. docs/reference.md lists them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from stallscope import __version__
from stallscope.model.diagnosis import Diagnosis, Tally
from stallscope.model.finding import Finding, Status, Verdict

Rows = Iterable[tuple[tuple[str, ...], float]]
Subject = TypeVar("Subject")
_TERMINATION_RESULTS = ("ended", "refused_limit", "refused_unstored")


def scrape(diagnosis: Diagnosis, tally: Tally, page_url: str | None = None) -> bytes:
    families = [*_of_deployments(diagnosis, tally), *_of_incidents(diagnosis, tally)]
    for sample in (sample for family in families for sample in family.samples):
        if page_url and "incident" in sample.labels:  # for the links of alerts and dashboards
            sample.labels["page"] = page_url
    families += (*_of_processes(diagnosis), *_of_gpus(diagnosis, tally))
    up = (((source,), works) for source, works in tally.sources_up.items())
    families.append(_family("source_up", "Whether a source worked when it was last used.", "source", up))
    families.append(_family("build_info", "The sidecar's version.", "version", [((__version__,), 1)]))
    collector: Any = SimpleNamespace(collect=lambda: families)
    return generate_latest(collector)


def _family(name: str, text: str, labels: str, rows: Rows) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"stallscope_{name}", text, labels=labels.split())
    for values, value in dict(rows).items():
        family.add_metric(values, value)
    return family


class _Subjects(Generic[Subject]):
    """Deployments, processes or GPUs, each under the values of the labels that name it."""

    def __init__(self, labels: str, subjects: Mapping[tuple[str, ...], Subject]) -> None:
        self._labels, self._subjects = labels, subjects

    def figure(self, name: str, text: str, value_of: Callable[[Subject], float | None]) -> Metric:
        """A series for each subject that has a value."""
        values = ((key, value_of(subject)) for key, subject in self._subjects.items())
        return _family(name, text, self._labels, ((key, value) for key, value in values if value is not None))

    def split(self, name: str, text: str, label: str, values_of: Callable[[Subject], Mapping[Any, float]]) -> Metric:
        """Several series for each subject, which differ in one more label."""
        parts = ((key, part) for key, subject in self._subjects.items() for part in values_of(subject).items())
        return _family(name, text, f"{self._labels} {label}", (((*key, str(k)), value) for key, (k, value) in parts))


def _of_deployments(diagnosis: Diagnosis, tally: Tally) -> Iterator[Metric]:
    deployments = diagnosis.deployments
    # With no probe in sight there is no deployment to name, and an alert still needs a series.
    statuses = _Subjects("deployment", {(d.name,): d.status for d in deployments} or {("",): Status.UNKNOWN})
    text = "1 for the deployment's status, 0 for the others."
    yield statuses.split("status", text, "status", lambda own: {status: status is own for status in Status})
    ready = (((d.name,), d.ready) for d in deployments if d.ready is not None)
    yield _family("ready", "1 while the deployment should be given new requests.", "deployment", ready)
    yield _family(
        "deployment_info",
        "1 for each deployment that the sidecar sees.",
        "deployment vllm_version phase",
        (((d.name, d.versions.get("vllm", ""), d.phase), 1) for d in deployments),
    )
    several = [deployment for deployment in deployments if len(deployment.replicas) > 1]
    yield _family(
        "replica_status",
        "1 for the status of each DP replica, where there are several.",
        "deployment replica status",
        (((d.name, str(replica), str(status)), 1) for d in several for replica, status in d.replicas.items()),
    )
    lost = {(d.name, "lost"): len(d.lost_replicas) for d in several}
    usable = {(d.name, "usable"): len(d.usable_replicas) for d in several}
    text = "How many DP replicas rescue has given up, and how many are left, where there are several."
    yield _family("replicas", text, "deployment state", (lost | usable).items())
    patches = (((patch.deployment, patch.id, patch.state), 1) for patch in diagnosis.patches)
    yield _family("patch", "1 for the state of each bundled patch.", "deployment id state", patches)
    # Counters start at 0, so that increase() sees a deployment's first incident.
    counts = {(d.name, verdict): 0 for d in deployments for verdict in Verdict} | dict(tally.incidents)
    yield _family(
        "incidents_total",
        "Incidents that this sidecar has opened, by the verdict that they opened with.",
        "deployment verdict",
        (((name, str(verdict)), count) for (name, verdict), count in counts.items()),
    )
    hangs = {(d.name,): 0 for d in deployments} | {(name,): count for name, count in tally.hangs.items()}
    yield _family("hangs_total", "Hangs that this sidecar has seen.", "deployment", hangs.items())
    results = {(d.name, result): 0 for d in deployments for result in _TERMINATION_RESULTS}
    yield _family(
        "terminations_total",
        "Hung deployments that this sidecar has killed, and those that it did not kill.",
        "deployment result",
        {**results, **tally.terminations}.items(),
    )


def _of_incidents(diagnosis: Diagnosis, tally: Tally) -> Iterator[Metric]:
    yield _family(
        "finding",
        "1 for each current finding.",
        "deployment verdict confidence known_bug",
        (((f.deployment, str(f.verdict), str(f.confidence), f.known_bug or ""), 1) for f in diagnosis.findings),
    )
    causes = {finding.deployment: finding for finding in reversed(diagnosis.findings)}
    by_cause = _Subjects("deployment", {(name,): cause for name, cause in causes.items()})
    text = "1 for each process that the deployment's first finding blames."
    yield by_cause.split("culprit", text, "process", lambda cause: dict.fromkeys(cause.culprits, 1))
    local = {(process.deployment, process.name) for process in diagnosis.processes if not process.peer}
    text = "How many of the first finding's culprits run on this node."
    yield by_cause.figure("local_culprits", text, lambda f: sum((f.deployment, name) in local for name in f.culprits))
    runs = {deployment.name: deployment.run for deployment in diagnosis.deployments}
    incidents = {name: (runs.get(name, ""), cause) for name, cause in causes.items()}
    # Through restarts, an outage keeps the labels that it began with.
    lasting = (outage for outage in tally.ongoing if outage.restarts or outage.deployment not in causes)
    incidents |= {outage.deployment: (outage.shared_run, outage.diagnosis.findings[0]) for outage in lasting}
    yield _family(
        "incident_info",
        "1 for the open incident, with its cause. `run` is the start in which it began, on every node.",
        "deployment run incident verdict confidence culprits known_bug fingerprint",
        (((name, run, *_cause(cause)), 1) for name, (run, cause) in incidents.items()),
    )
    down = {(name,): 0 for name in runs} | {(outage.deployment,): 1 for outage in tally.ongoing}
    text = "1 from when a deployment hangs, crashes or has been drained for long, until it serves again."
    yield _family("outage", text, "deployment", down.items())
    yield _family(
        "outage_timestamp_seconds",
        "When each start of the last hour hung or crashed. It is kept after the incident has closed.",
        "deployment run incident verdict fingerprint",
        (
            ((o.deployment, run, o.id, str(o.verdict), o.fingerprint or ""), at)
            for o in tally.outages
            for run, at in o.failed_starts.items()
        ),
    )


def _cause(finding: Finding) -> tuple[str, ...]:
    culprits = ",".join(finding.culprits[:8]) + ",..." * (len(finding.culprits) > 8)
    optional = finding.known_bug or "", finding.fingerprint or ""
    return finding.incident or "", str(finding.verdict), str(finding.confidence), culprits, *optional


def _of_processes(diagnosis: Diagnosis) -> Iterator[Metric]:
    local = _Subjects("deployment process", {(p.deployment, p.name): p for p in diagnosis.processes if not p.peer})
    yield local.split("collectives_total", "Collectives issued.", "group", lambda p: p.collectives)
    text = "Collectives by which a process is behind the foremost member of its group."
    yield local.split("sequence_lag", text, "group", lambda p: p.sequence_lag)
    text = "Steps run since start-up ended."
    yield local.split("steps_total", text, "kind", lambda p: p.steps if "worker" in p.roles else {})
    text = "When a process last issued a collective, passed a message, or began or ended a step."
    yield local.figure("last_progress_timestamp_seconds", text, lambda p: p.last_progress)
    text = "Requests in a worker's last step."
    yield local.figure("step_requests", text, lambda p: p.recent_steps[-1].requests if p.recent_steps else None)
    yield local.figure("unfinished_requests", "Requests in an engine's scheduler.", lambda p: p.requests)


def _of_gpus(diagnosis: Diagnosis, tally: Tally) -> Iterator[Metric]:
    marks = {(process.deployment, process.name): process.device_marks for process in diagnosis.processes}
    gpus = _Subjects("deployment process uuid", {(*k, gpu.uuid): gpu for k, gpu in tally.gpus.items() if k in marks})
    text = "The share of time with a kernel running. A hung collective gives 1."
    yield gpus.figure("gpu_utilization_ratio", text, lambda gpu: gpu.utilization)
    text = "The share of time with memory in use. A hung collective gives 0."
    yield gpus.figure("gpu_memory_activity_ratio", text, lambda gpu: gpu.memory_activity)
    yield gpus.figure("gpu_power_watts", "Power drawn.", lambda gpu: gpu.power_watts)
    text = "Uncorrected ECC errors since the driver loaded."
    yield gpus.figure("gpu_uncorrected_ecc_errors_total", text, lambda gpu: gpu.uncorrected_ecc_errors)
    text = "CRC, replay and recovery errors over all NVLinks."
    yield gpus.figure("gpu_nvlink_errors_total", text, lambda gpu: gpu.nvlink_errors)
    text = "1 for each reason for which the GPU's clocks are held down."
    yield gpus.split("gpu_throttled", text, "reason", lambda gpu: dict.fromkeys(gpu.throttled_by, 1))
    text = "Xid errors since the sidecar began to watch the GPU."
    yield gpus.split("gpu_xid_errors_total", text, "xid", lambda gpu: gpu.xids)
    lags = ((key, max(0, own.get("issued", 0) - own.get("finished", 0))) for key, own in marks.items() if own)
    text = "GPU progress marks that the host has queued and the GPU has not reached."
    yield _family("device_lag", text, "deployment process", lags)
