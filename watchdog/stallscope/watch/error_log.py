"""Logs errors that may repeat five times a second."""

import logging
import time
import traceback

log = logging.getLogger("stallscope")

_AGAIN_SECONDS = 600


class ErrorLog:
    """Each kind of error from each place is logged, and then again every ten minutes while it lasts."""

    def __init__(self) -> None:
        self._logged_at: dict[tuple[object, ...], float] = {}

    def add(self, error: Exception, message: str) -> None:
        places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))
        key, now = (type(error), *places), time.monotonic()
        if now - self._logged_at.get(key, -_AGAIN_SECONDS) >= _AGAIN_SECONDS:
            self._logged_at[key] = now
            log.error(message, exc_info=error)
