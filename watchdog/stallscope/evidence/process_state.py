"""What the kernel says of a process."""

import psutil

from stallscope.evidence.errors import SourceFailed

_SAMPLE_SECONDS = 0.2


def of(pid: int) -> dict[str, object]:
    try:
        process = psutil.Process(pid)
        return {
            "cpu_percent": process.cpu_percent(_SAMPLE_SECONDS),
            "state": process.status(),
            "rss_bytes": process.memory_info().rss,
            "threads": process.num_threads(),
            "children": sorted(child.name() for child in process.children())[:32],
        }
    except psutil.AccessDenied:
        raise SourceFailed("the process's state may not be read; check how /proc is mounted") from None
    except psutil.Error:
        raise SourceFailed("the process ended before its state was read") from None
