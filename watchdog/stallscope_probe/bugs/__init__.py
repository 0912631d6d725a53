"""The known bugs: one entry each, with its releases, its config and its signature. Probe and sidecar both read this."""

from stallscope_probe.bugs import data_parallel, drafting, executors, gpu_libraries, scheduler
from stallscope_probe.bugs.data_parallel import EMPTY_STEP
from stallscope_probe.bugs.drafting import DRAFTER_SKIPPED, EAGLE_DP_DUMMY_RUN, MEDUSA_TP
from stallscope_probe.bugs.entry import AtDivergence, Bug, Config, Exposure, InFinding, Release, SidePattern, Span

__all__ = [
    "BUGS", "DRAFTER_SKIPPED", "EAGLE_DP_DUMMY_RUN", "EMPTY_STEP", "MEDUSA_TP",
    "AtDivergence", "Bug", "Config", "Exposure", "InFinding", "Release", "SidePattern", "Span",
]  # fmt: skip

BUGS = tuple(
    each
    for area in (drafting, data_parallel, executors, scheduler, gpu_libraries)
    for each in vars(area).values()
    if isinstance(each, Bug)
)
