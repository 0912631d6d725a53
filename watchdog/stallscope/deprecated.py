"""Released functions and classes that nothing here uses any more. `stallscope_probe.moved` forwards to them."""

from collections.abc import Callable, Sequence

from stallscope.model.finding import Divergence
from stallscope.model.snapshot import Backlog, Config, Deployment
from stallscope.probeless.context import DeploymentBuilder
from stallscope.probeless.observations import Ending, Observations
from stallscope.probeless.topology import Topology
from stallscope.vllm.signatures import at_divergence
from stallscope_probe import bugs

Signature = Callable[[Divergence, Config], Sequence[str]]

NOW = 1e6
"""The end of the observations, on the clock of the backlogs that `Reconstruction` takes."""


def _signature_of(bug: bugs.Bug) -> Signature:
    def signature(divergence: Divergence, config: Config) -> Sequence[str]:
        return at_divergence(bug, divergence, config) or ()

    return signature


CATALOGUE = tuple(
    (bug, _signature_of(bug))
    for bug in (bugs.MEDUSA_TP, bugs.EAGLE_DP_DUMMY_RUN, bugs.DRAFTER_SKIPPED, bugs.EMPTY_STEP)
)
medusa_tp, eagle_dp_dummy_run, drafter_skipped, empty_step = (signature for _, signature in CATALOGUE)


class Reconstruction:
    def __init__(self, cast: Topology, testimony: Observations, failures: dict[str, Ending], seconds: float) -> None:
        self._builder, self._seconds = DeploymentBuilder(cast, testimony, failures), seconds

    def deployment(self, name: str, backlogs: dict[int, Backlog]) -> Deployment:
        """With every time that is not known set to `seconds` before NOW."""
        built, since = self._builder.deployment(name, backlogs), NOW - self._seconds
        timed = (
            process._replace(
                heartbeat=since,
                progress=since,
                wait=process.wait and process.wait._replace(since=since),
                vitals=process.vitals and process.vitals._replace(last_work=max(since, NOW + process.vitals.last_work)),
            )
            for process in built.processes
        )
        return Deployment(name, tuple(timed), NOW)
