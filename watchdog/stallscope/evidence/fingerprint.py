"""A cause's fingerprint: a hash that is the same on any rank, node or day, and differs between call sites.

It uses only what every release has stored in an incident, so old incidents get one too. People keep fingerprints in
tickets and alert silences, so a change to what goes into the hash must be announced in the changelog.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from stallscope.model.diagnosis import Diagnosis, ProcessEvidence, ProcessReport
from stallscope.model.finding import Divergence, Finding, Verdict
from stallscope.model.snapshot import Frame, Stack
from stallscope.vllm import frames
from stallscope_probe.recording.call_sites import NAMED_WITH_CLASS

Evidence = Mapping[str, ProcessEvidence | ProcessReport]

# Where the culprit stands says nothing about these causes: it keeps moving, or the fault is not in its Python code.
_WITHOUT_PLACE = (Verdict.STRAGGLER, Verdict.DEVICE_STALLED, Verdict.STEP_SKEW, Verdict.COLLECTIVE_MISMATCH)
# Earlier releases stored a failure only in the summary, as in "rank1 raised KeyError in step (core.py:7)".
_FAILURE = re.compile(r"\b(died|exited|raised)(?:(?<=raised) ([\w.]+))?")
_FRAME = re.compile(r"([\w.<>]+) \(([^\s():]+):(\d+)\)")


class Signature(NamedTuple):
    """What tells a cause from others: some words, and the call sites at which it happened."""

    words: tuple[str, ...]
    sites: tuple[Stack, ...] = ()

    @property
    def fingerprint(self) -> str:
        """Folders and line numbers are left out, since they differ between installations and releases."""
        sites = {" < ".join(f"{_file(frame)}:{_function(frame)}" for frame in site) for site in self.sites}
        return hashlib.sha256("\n".join((*self.words, *sorted(sites))).encode(errors="replace")).hexdigest()[:12]

    @property
    def lines(self) -> tuple[object, ...]:
        """The same cause by its exact lines. Up to 0.2.0 the probe wrote `forward` without its class."""
        return self.words, frozenset(tuple((_file(f), frames.bare(f), f.line) for f in site) for site in self.sites)


def needs_stacks(finding: Finding) -> bool:
    """Whether the fingerprint has to wait for the culprits' stacks."""
    is_told = finding.divergence or finding.verdict in (Verdict.RANK_FAILED, Verdict.REQUEST_STALLED)
    return not is_told and finding.verdict not in _WITHOUT_PLACE


def signature(finding: Finding, evidence: Evidence) -> Signature:
    """`evidence` is by process name."""
    verdict = str(finding.verdict)
    if finding.verdict is Verdict.RANK_FAILED:  # a known bug only explains why a failure went on to hang
        ending, error, site = vars(finding.failure).values() if finding.failure else _failure_in(finding.summary)
        return Signature((verdict, f"{ending} {error or ''}".strip()), (site,))
    if finding.known_bug:
        return Signature(("known bug", finding.known_bug))
    if finding.divergence:
        return _of_divergence(verdict, finding.divergence)
    if finding.verdict is Verdict.REQUEST_STALLED:
        return Signature((verdict, *(request.state for request in finding.requests[:1])))
    if not needs_stacks(finding):
        return Signature((verdict,))
    return _of_stacks(verdict, (evidence[name] for name in finding.culprits if name in evidence))


def added_to(finding: Finding, evidence: Evidence) -> Finding:
    """The finding with its fingerprint. One that it has already is kept."""
    return finding if finding.fingerprint else replace(finding, fingerprint=signature(finding, evidence).fingerprint)


def added_to_stored(diagnosis: Diagnosis) -> Diagnosis:
    """Gives fingerprints to a diagnosis that an earlier release stored."""

    def evidence(deployment: str) -> Evidence:
        return {process.name: process for process in diagnosis.processes if process.deployment == deployment}

    return replace(
        diagnosis, findings=tuple(added_to(found, evidence(found.deployment)) for found in diagnosis.findings)
    )


def _failure_in(summary: str) -> tuple[str, str, Stack]:
    ending, error = [*_FAILURE.findall(summary), ("", "")][0]
    return ending, error, tuple(Frame(function, file, int(line)) for function, file, line in _FRAME.findall(summary))


def _of_divergence(verdict: str, divergence: Divergence) -> Signature:
    if departure := divergence.departure:
        # One skipped call shows as a mismatch, a skew or a deadlock, and at a later call, depending on what follows it.
        return Signature((divergence.group, departure.change, departure.kind), (departure.call_site,))
    kinds = sorted({side.kind or "none" for side in divergence.sides})
    return Signature((verdict, divergence.group, *kinds), tuple(side.call_site for side in divergence.sides))


def _of_stacks(verdict: str, culprits: Iterable[ProcessEvidence | ProcessReport]) -> Signature:
    """Of several culprits, the place where most of them stand counts."""
    places: list[Signature] = []
    for culprit in culprits:
        if culprit.os and culprit.os.get("state") == "stopped":  # a signal stops a process just anywhere
            places.append(Signature((verdict, "stopped")))
        elif culprit.stack and culprit.stack_source != "last collective":
            places.append(Signature((verdict,), (frames.own_work(culprit.stack),)))
    counts = Counter(place.fingerprint for place in places)
    return max(places, key=lambda place: (counts[place.fingerprint], place.fingerprint), default=Signature((verdict,)))


def _file(frame: Frame) -> str:
    return frame.file.rpartition("/")[2]


def _function(frame: Frame) -> str:
    """py-spy puts the class in front of every method, and the probe only in front of those that many classes have."""
    return frame.function if frames.bare(frame) in NAMED_WITH_CLASS else frames.bare(frame)
