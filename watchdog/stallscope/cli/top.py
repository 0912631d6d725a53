"""`stallscope top`."""

import contextlib
import time
from collections.abc import Callable

from rich.console import Console
from rich.live import Live

from stallscope.model.diagnosis import Diagnosis
from stallscope_exporters.top import render

_REFRESH_SECONDS = 1.0


def show(read: Callable[[], Diagnosis]) -> None:
    """Until Ctrl-C in a terminal; once into a pipe."""
    console, diagnosis = Console(), read()
    if not console.is_terminal:
        time.sleep(_REFRESH_SECONDS / 2)
        Console(width=1000).print(render(read(), diagnosis))
        return
    with contextlib.suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        earlier = None
        while True:
            live.update(render(diagnosis, earlier), refresh=True)
            time.sleep(_REFRESH_SECONDS)
            earlier, diagnosis = diagnosis, read()
