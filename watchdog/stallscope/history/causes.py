"""Groups incidents by their cause's fingerprint, and says what each group has in common."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from stallscope.evidence import fingerprint
from stallscope.history.sources import StoredIncident
from stallscope.model.diagnosis import ProcessEvidence
from stallscope.model.finding import Finding, Verdict, in_order
from stallscope_probe.bugs.entry import release_of

# The sidecars of one deployment open their incidents of one hang within this time, by clocks that need not agree.
_SAME_HANG_SECONDS = 60.0


@dataclass(frozen=True)
class Occurrence:
    """One time that a cause struck. An outage has one for each start that failed."""

    incidents: tuple[str, ...]
    time: float
    run: str
    fingerprint: str
    verdict: Verdict
    known_bug: str | None
    summary: str
    version: str | None
    culprits: frozenset[str]
    hosts: frozenset[str]
    gpus: frozenset[str]
    """The culprits' hosts and GPUs."""
    recorded_on: frozenset[str]
    """The hosts whose sidecars recorded it, if the deployment spans several."""
    lines: object
    """The cause by its exact lines, to which an incident of an earlier release can be matched."""
    is_old: bool
    """It was stored without a fingerprint."""


@dataclass(frozen=True)
class Extract:
    """The little that is kept of each incident."""

    id: str
    events: int
    occurrences: tuple[Occurrence, ...]


@dataclass(frozen=True)
class Group:
    fingerprint: str
    count: int
    verdict: Verdict
    known_bug: str | None
    summary: str
    """The latest occurrence's."""
    first: float
    last: float
    versions: tuple[str, ...]
    hosts: tuple[str, ...]
    gpus: tuple[str, ...]
    in_common: tuple[str, ...]
    incidents: tuple[str, ...]


def extract(incident: StoredIncident) -> Extract:
    diagnosis, failed = incident.diagnosis, incident.failed_starts
    processes = {process.name: process for process in diagnosis.processes}
    stacks = {name: group.stack for group in diagnosis.stack_groups for name in group.processes}
    local = frozenset(process.host for process in diagnosis.processes if not process.peer)
    spans_nodes = any(process.peer for process in diagnosis.processes)

    def occurrence(cause: Finding, run: str, time: float, version: str | None) -> Occurrence:
        culprits = [processes[name] for name in cause.culprits if name in processes]
        evidence = {p.name: ProcessEvidence(stacks.get(p.name), p.stack_source, os=p.os) for p in culprits}
        signature = fingerprint.signature(cause, evidence)
        uuids = {culprit.gpu_uuid or (culprit.gpu.uuid if culprit.gpu else "unknown") for culprit in culprits}
        return Occurrence(
            incidents=(incident.id,),
            time=time,
            run=run,
            fingerprint=cause.fingerprint or signature.fingerprint,
            verdict=cause.verdict,
            known_bug=cause.known_bug,
            summary=cause.summary,
            version=version,
            culprits=frozenset(cause.culprits),
            hosts=frozenset(filter(None, (p.node or p.host for p in culprits or diagnosis.processes))),
            gpus=frozenset(uuids - {"unknown"}),
            recorded_on=local if spans_nodes else frozenset(),
            lines=signature.lines,
            is_old=cause.fingerprint is None,
        )

    version = next((deployment.versions.get("vllm") for deployment in diagnosis.deployments), None)
    first = occurrence(diagnosis.findings[0], incident.shared_run, incident.opened, version)
    later = (
        occurrence(start.cause, start.shared_run, failed.get(start.shared_run, incident.opened), start.vllm_version)
        for start in incident.restarts
        if start.cause
    )
    return Extract(incident.id, len(incident.events), (first, *later))


def grouped(extracts: Iterable[Extract]) -> list[Group]:
    """The most frequent cause comes first. Of several copies of an incident, the latest counts."""
    latest = {found.id: found for found in sorted(extracts, key=lambda found: found.events)}
    occurrences = sorted((seen for found in latest.values() for seen in found.occurrences), key=lambda seen: seen.time)
    by_lines = {seen.lines: seen.fingerprint for seen in occurrences if not seen.is_old}
    by_cause: dict[str, list[Occurrence]] = {}
    for seen in occurrences:
        by_cause.setdefault(by_lines.get(seen.lines, seen.fingerprint) if seen.is_old else seen.fingerprint, []).append(
            seen
        )
    versions = _in_release_order(seen.version for seen in occurrences)
    groups = (_group(key, _across_nodes(own), versions) for key, own in by_cause.items())
    return sorted(groups, key=lambda group: (-group.count, -group.last))


def _across_nodes(occurrences: Sequence[Occurrence]) -> list[Occurrence]:
    """One hang of a deployment on several nodes has an incident on each, and counts once."""
    merged: list[Occurrence] = []
    latest: dict[str, int] = {}
    for seen in occurrences:
        earlier = merged[latest[seen.run]] if seen.run in latest and seen.recorded_on else None
        if (
            earlier
            and earlier.recorded_on.isdisjoint(seen.recorded_on)
            and seen.time - earlier.time < _SAME_HANG_SECONDS
        ):
            merged[latest[seen.run]] = replace(
                earlier,
                incidents=earlier.incidents + seen.incidents,
                recorded_on=earlier.recorded_on | seen.recorded_on,
                gpus=earlier.gpus | seen.gpus,
            )
        else:
            latest[seen.run] = len(merged)
            merged.append(seen)
    return merged


def _group(key: str, occurrences: Sequence[Occurrence], all_versions: Sequence[str]) -> Group:
    versions = _in_release_order(seen.version for seen in occurrences)
    is_known = all(seen.version for seen in occurrences)
    return Group(
        fingerprint=key,
        count=len(occurrences),
        verdict=Counter(seen.verdict for seen in occurrences).most_common(1)[0][0],
        known_bug=next((seen.known_bug for seen in reversed(occurrences) if seen.known_bug), None),
        summary=occurrences[-1].summary,
        first=occurrences[0].time,
        last=occurrences[-1].time,
        versions=versions,
        hosts=in_order(host for seen in occurrences for host in seen.hosts),
        gpus=tuple(sorted({gpu for seen in occurrences for gpu in seen.gpus})),
        in_common=(*_common_place(occurrences), *_common_release(versions if is_known else (), all_versions))
        if len(occurrences) > 1
        else (),
        incidents=tuple(dict.fromkeys(incident for seen in occurrences for incident in seen.incidents)),
    )


def _common_place(occurrences: Sequence[Occurrence]) -> Iterator[str]:
    """A place is named only if it is the single one that all the occurrences share."""

    def shared(places: Iterable[frozenset[str]]) -> str | None:
        common = frozenset.intersection(*places)
        return next(iter(common)) if len(common) == 1 else None

    count = len(occurrences)
    gpu, host = shared(seen.gpus for seen in occurrences), shared(seen.hosts for seen in occurrences)
    if gpu or host:
        yield f"all {count} on {' of '.join(filter(None, (gpu, host)))}"
    if culprit := shared(seen.culprits for seen in occurrences):
        yield f"all {count} blame {culprit}"


def _common_release(versions: Sequence[str], all_versions: Sequence[str]) -> Iterator[str]:
    """The other incidents show which other releases were in use."""
    if not versions:
        return
    first, last = _release(versions[0]), _release(versions[-1])
    has_older, has_newer = _release(all_versions[0]) < first, _release(all_versions[-1]) > last
    if has_older and has_newer:
        yield f"only on vLLM {versions[0]}" + f" to {versions[-1]}" * (first != last)
    elif has_older:
        yield f"only since vLLM {versions[0]}"
    elif has_newer:
        yield f"only up to vLLM {versions[-1]}"


def _in_release_order(versions: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(None, versions)), key=lambda version: (_release(version), version)))


def _release(version: str) -> tuple[int, ...]:
    return release_of(version) or ()
