"""The sidecar's log: text for people, and a line of nothing but JSON for each event."""

import json
import logging
from datetime import datetime, timezone

log = logging.getLogger("stallscope")


def log_event(level: int, event: str, **fields: object) -> None:
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    line = json.dumps({"event": event, "time": now, "level": logging.getLevelName(level).lower(), **fields})
    log.log(level, "%s", line, extra={"is_event": True})


class LineFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s stallscope: %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return record.getMessage() if hasattr(record, "is_event") else super().format(record)
