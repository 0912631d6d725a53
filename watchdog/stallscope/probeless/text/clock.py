"""vLLM logs no year. This makes its times run on across the end of February and of December."""

from stallscope.probeless.observations import DAY

_LEAP_DAY, _DECEMBER, _FEBRUARY = 59 * DAY, 335 * DAY, 31 * DAY


class Clock:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._last: float | None = None
        self._years = 0
        self._is_leap_year = False

    def set(self, into_leap_year: float) -> None:
        """A year counts as a leap year once the log has shown its 29 February."""
        if self._last is not None:  # lines of two processes may come out of order
            self._years += self._last >= _DECEMBER and into_leap_year < _FEBRUARY
            self._years -= self._last < _FEBRUARY and into_leap_year >= _DECEMBER
        self._last = into_leap_year
        self._is_leap_year |= 0 <= into_leap_year - _LEAP_DAY < DAY
        missing = DAY * (into_leap_year > _LEAP_DAY and not self._is_leap_year)
        self.seconds = into_leap_year - missing + self._years * (365 + self._is_leap_year) * DAY
