"""One reading of a node, with the open journals behind it. Any thread may use it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stallscope.model.snapshot import Deployment, Snapshot
from stallscope.sources.journal import JournalFile
from stallscope.sources.windows import Ring

Rings = Mapping[tuple[str, str], Ring]
"""By process key and group id."""

_NOTHING = Snapshot((), 0.0, 0.0)


@dataclass(frozen=True)
class Reading:
    snapshot: Snapshot = _NOTHING
    """All processes, including those of other nodes."""
    local: Snapshot = _NOTHING
    rings: Rings = field(default_factory=dict)
    """Only on a node that has peers."""
    journals: Mapping[str, JournalFile] = field(default_factory=dict)
    """By process key. Other threads than the reader's use only their notes and their locks."""
    alarmed: frozenset[str] = frozenset()
    """The runs for which every peer is to be read often."""

    def notes(self, deployment: Deployment) -> dict[str, JournalFile]:
        return {p.name: file for p in deployment.processes if (file := self.journals.get(p.identity.key))}
