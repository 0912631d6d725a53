"""`stallscope top`."""

import contextlib
import time
from collections.abc import Callable

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from stallscope.model.diagnosis import Diagnosis, ProcessReport
from stallscope.model.finding import Status
from stallscope_exporters.report import counts, plain

_REFRESH_SECONDS = 1.0
_STYLES = {Status.HEALTHY: "green", Status.DEGRADED: "yellow", Status.HUNG: "red", Status.CRASHED: "red"}


def show(read: Callable[[], Diagnosis]) -> None:
    """Refreshes the table until Ctrl-C in a terminal. Into a pipe, it prints the table once."""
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


def render(diagnosis: Diagnosis, earlier: Diagnosis | None) -> Group:
    before = {(process.deployment, process.name): process for process in earlier.processes} if earlier else {}
    seconds = (diagnosis.taken or 0) - (earlier.taken or 0) if earlier else 0
    parts: list[Text | Table] = []
    for deployment in diagnosis.deployments:
        own = diagnosis.only(deployment.name)
        title = plain(
            f"{deployment.name}: {deployment.status}" + f", {deployment.phase}" * (deployment.phase != "serving")
        )
        parts.append(Text(title, style=f"bold {_STYLES.get(deployment.status, '')}"))
        parts += (Text(plain(f"{each.verdict} ({each.confidence}): {each.summary}")) for each in own.findings[:1])
        table = Table(
            "process", "pid", "steps", "steps/s", "collectives", "lag", "quiet", "now", box=None, pad_edge=False
        )
        for process in own.processes:
            last = before.get((process.deployment, process.name))
            rate = max(0, _steps(process) - _steps(last)) / seconds if last and seconds > 0 else None
            quiet = max(0, (diagnosis.taken or 0) - (process.last_progress or diagnosis.taken or 0))
            cells = (
                *(process.name, str(process.pid or "-"), counts(process.steps), "-" if rate is None else f"{rate:.0f}"),
                *(counts(process.collectives), counts(process.sequence_lag), f"{quiet:.0f} s", process.activity),
            )
            is_culprit = any(process.name in finding.culprits for finding in own.findings[:1])
            table.add_row(*(Text(plain(cell)) for cell in cells), style="bold red" if is_culprit else None)
        parts += (table, Text())
    return Group(*parts, *(Text(plain(spot), style="dim") for spot in diagnosis.blind_spots))


def _steps(process: ProcessReport) -> int:
    return sum(process.steps.values())
