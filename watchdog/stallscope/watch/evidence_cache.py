"""Evidence on demand. However many ask at once, each deployment is read once in two seconds."""

import threading
import time
from collections.abc import Callable, Hashable

from stallscope.model.evidence import Evidence

_SECONDS = 2.0


class EvidenceCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Hashable, tuple[float, Evidence]] = {}

    def get(self, key: Hashable, collect: Callable[[], Evidence]) -> Evidence:
        with self._lock:
            self._kept = {each: kept for each, kept in self._kept.items() if time.monotonic() - kept[0] < _SECONDS}
            if key not in self._kept:
                found = collect()
                self._kept[key] = time.monotonic(), found
            return self._kept[key][1]
