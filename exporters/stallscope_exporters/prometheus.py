"""The metrics. docs/reference.md lists them."""

from collections.abc import Iterable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from stallscope import __version__
from stallscope.model.diagnosis import Diagnosis, Tally
from stallscope.model.finding import Finding, Status, Verdict

Rows = Iterable[tuple[tuple[str, ...], float]]

_TERMINATION_RESULTS = ("ended", "refused_limit", "refused_unstored")
_GPU_FIGURES = (
    ("gpu_utilization_ratio", "The share of time with a kernel running. A hung collective gives 1.", "utilization"),
    (
        "gpu_memory_activity_ratio",
        "The share of time with memory in use. A hung collective gives 0.",
        "memory_activity",
    ),
    ("gpu_power_watts", "Power drawn.", "power_watts"),
    ("gpu_uncorrected_ecc_errors_total", "Uncorrected ECC errors since the driver loaded.", "uncorrected_ecc_errors"),
    ("gpu_nvlink_errors_total", "CRC, replay and recovery errors over all NVLinks.", "nvlink_errors"),
)


def scrape(diagnosis: Diagnosis, tally: Tally, page_url: str | None = None) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Families(diagnosis, tally, page_url))
    return generate_latest(registry)


def _family(name: str, text: str, labels: str, rows: Rows) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"stallscope_{name}", text, labels=labels.split())
    for values, value in dict(rows).items():
        family.add_metric(values, value)
    return family


def _cause(finding: Finding) -> tuple[str, ...]:
    culprits = ",".join(finding.culprits[:8]) + ",..." * (len(finding.culprits) > 8)
    optional = finding.known_bug or "", finding.fingerprint or ""
    return finding.incident or "", str(finding.verdict), str(finding.confidence), culprits, *optional


class _Families(Collector):
    def __init__(self, diagnosis: Diagnosis, tally: Tally, page_url: str | None) -> None:
        self._diagnosis, self._tally, self._page_url = diagnosis, tally, page_url

    def collect(self) -> Iterator[Metric]:
        for family in (*self._of_deployments(), *self._of_recovery()):
            for sample in family.samples:
                if self._page_url and "incident" in sample.labels:  # for the links of alerts and dashboards
                    sample.labels["page"] = self._page_url
            yield family
        yield from self._of_processes()
        yield from self._of_gpus()
        up = (((source,), float(works)) for source, works in self._tally.sources_up.items())
        yield _family("source_up", "Whether a source worked when it was last used.", "source", up)
        yield _family("build_info", "The sidecar's version.", "version", [((__version__,), 1)])

    def _of_deployments(self) -> Iterator[Metric]:
        diagnosis = self._diagnosis
        # With no probe in sight there is no deployment to name, and an alert still needs a series.
        statuses = {each.name: each.status for each in diagnosis.deployments} or {"": Status.UNKNOWN}
        yield _family(
            "status",
            "1 for the deployment's status, 0 for the others.",
            "deployment status",
            (((name, str(each)), each is status) for name, status in statuses.items() for each in Status),
        )
        yield _family(
            "finding",
            "1 for each current finding.",
            "deployment verdict confidence known_bug",
            (((f.deployment, str(f.verdict), str(f.confidence), f.known_bug or ""), 1) for f in diagnosis.findings),
        )
        causes = {finding.deployment: finding for finding in reversed(diagnosis.findings)}
        yield _family(
            "culprit",
            "1 for each process that the deployment's first finding blames.",
            "deployment process",
            (((name, process), 1) for name, cause in causes.items() for process in cause.culprits),
        )
        runs = {each.name: each.run for each in diagnosis.deployments}
        incidents = {name: (runs.get(name, ""), cause) for name, cause in causes.items()}
        # Through restarts, an outage keeps the labels that it began with.
        lasting = (outage for outage in self._tally.ongoing if outage.restarts or outage.deployment not in causes)
        incidents |= {outage.deployment: (outage.shared_run, outage.diagnosis.findings[0]) for outage in lasting}
        yield _family(
            "incident_info",
            "1 for the open incident, with its cause. `run` is the start in which it began, on every node.",
            "deployment run incident verdict confidence culprits known_bug fingerprint",
            (((name, run, *_cause(cause)), 1) for name, (run, cause) in incidents.items()),
        )
        down = {outage.deployment: 1 for outage in self._tally.ongoing}
        yield _family(
            "outage",
            "1 from when a deployment hangs, crashes or has been drained for long, until it serves again.",
            "deployment",
            (((name,), value) for name, value in (dict.fromkeys(runs, 0) | down).items()),
        )
        yield _family(
            "deployment_info",
            "1 for each deployment in sight.",
            "deployment vllm_version phase",
            (((each.name, each.versions.get("vllm", ""), each.phase), 1) for each in diagnosis.deployments),
        )
        # Series that start at 0, so that increase() sees a deployment's first incident.
        counts = {(each.name, verdict): 0 for each in diagnosis.deployments for verdict in Verdict}
        yield _family(
            "incidents_total",
            "Incidents that this sidecar has opened, by the verdict that they opened with.",
            "deployment verdict",
            (((name, str(verdict)), count) for (name, verdict), count in {**counts, **self._tally.incidents}.items()),
        )
        hangs = {**{each.name: 0 for each in diagnosis.deployments}, **self._tally.hangs}
        yield _family(
            "hangs_total",
            "Times that an incident has turned hung under this sidecar.",
            "deployment",
            (((name,), count) for name, count in hangs.items()),
        )
        yield _family(
            "replica_status",
            "1 for the status of each DP replica, where there are several.",
            "deployment replica status",
            (
                ((each.name, str(replica), str(status)), 1)
                for each in diagnosis.deployments
                for replica, status in each.replicas.items()
                if len(each.replicas) > 1
            ),
        )
        yield _family(
            "patch",
            "1 for the state of each bundled patch.",
            "deployment id state",
            (((patch.deployment, patch.id, patch.state), 1) for patch in diagnosis.patches),
        )

    def _of_recovery(self) -> Iterator[Metric]:
        diagnosis, tally = self._diagnosis, self._tally
        ready = (((each.name,), each.ready) for each in diagnosis.deployments if each.ready is not None)
        yield _family("ready", "1 while the deployment should be given new requests.", "deployment", ready)
        results = {(each.name, result): 0 for each in diagnosis.deployments for result in _TERMINATION_RESULTS}
        yield _family(
            "terminations_total",
            "Hangs that this sidecar has ended, and those that it refused to end.",
            "deployment result",
            {**results, **tally.terminations}.items(),
        )
        yield _family(
            "outage_timestamp_seconds",
            "When each start of the last hour turned hung or crashed. It outlasts the incident, and the sidecar.",
            "deployment run incident verdict fingerprint",
            (
                ((o.deployment, run, o.id, str(o.verdict), o.fingerprint or ""), at)
                for o in tally.outages
                for run, at in o.failed_starts.items()
            ),
        )
        local = {(each.deployment, each.name) for each in diagnosis.processes if not each.peer}
        causes = {finding.deployment: finding for finding in reversed(diagnosis.findings)}
        yield _family(
            "local_culprits",
            "How many of the first finding's culprits run on this node.",
            "deployment",
            (((name,), sum((name, each) in local for each in cause.culprits)) for name, cause in causes.items()),
        )

    def _of_gpus(self) -> Iterator[Metric]:
        watched = {(each.deployment, each.name): each for each in self._diagnosis.processes}
        gpus = [((*key, gpu.uuid), gpu) for key, gpu in self._tally.gpus.items() if key in watched]
        for name, text, field in _GPU_FIGURES:
            figures = ((key, getattr(gpu, field)) for key, gpu in gpus)
            yield _family(name, text, "deployment process uuid", (row for row in figures if row[1] is not None))
        yield _family(
            "gpu_throttled",
            "1 for each reason for which the GPU's clocks are held down.",
            "deployment process uuid reason",
            (((*key, reason), 1) for key, gpu in gpus for reason in gpu.throttled_by),
        )
        yield _family(
            "gpu_xid_errors_total",
            "Xid errors since the sidecar began to watch the GPU.",
            "deployment process uuid xid",
            (((*key, xid), count) for key, gpu in gpus for xid, count in gpu.xids.items()),
        )
        marks = ((key, each.device_marks) for key, each in watched.items() if each.device_marks)
        yield _family(
            "device_lag",
            "Device marks that the host has queued and the GPU has not reached.",
            "deployment process",
            ((key, max(0, each.get("issued", 0) - each.get("finished", 0))) for key, each in marks),
        )

    def _of_processes(self) -> Iterator[Metric]:
        processes = [((each.deployment, each.name), each) for each in self._diagnosis.processes if not each.peer]
        yield _family(
            "collectives_total",
            "Collectives issued.",
            "deployment process group",
            (((*key, group), count) for key, each in processes for group, count in each.collectives.items()),
        )
        yield _family(
            "sequence_lag",
            "Collectives by which a process is behind the foremost member of its group.",
            "deployment process group",
            (((*key, group), lag) for key, each in processes for group, lag in each.sequence_lag.items()),
        )
        yield _family(
            "steps_total",
            "Steps run since start-up ended.",
            "deployment process kind",
            (((*key, kind), n) for key, each in processes if "worker" in each.roles for kind, n in each.steps.items()),
        )
        yield _family(
            "last_progress_timestamp_seconds",
            "When a process last issued a collective, passed a message, or began or ended a step.",
            "deployment process",
            ((key, each.last_progress) for key, each in processes if each.last_progress is not None),
        )
        yield _family(
            "step_requests",
            "Requests in a worker's last step.",
            "deployment process",
            ((key, each.recent_steps[-1].requests) for key, each in processes if each.recent_steps),
        )
        yield _family(
            "unfinished_requests",
            "Requests in an engine's scheduler.",
            "deployment process",
            ((key, each.requests) for key, each in processes if each.requests is not None),
        )
