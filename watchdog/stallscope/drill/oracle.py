"""Asks the sidecar what has become of the deployment that a drill sends to."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields

from stallscope.drill.traffic import Layout
from stallscope.model.diagnosis import DeploymentReport, Diagnosis, counted, merged
from stallscope.model.errors import InputError, SidecarError, StallscopeError
from stallscope.model.finding import Finding, Status, Verdict

Diagnose = Callable[[], Diagnosis]
Prefer = Callable[[Diagnosis, DeploymentReport], bool]


class CannotTell(StallscopeError):
    """The drill would not see a hang, or did not see how it ended."""


class Oracle:
    def __init__(self, diagnose: Diagnose, prefer: Prefer, *, shares_clock: bool = False) -> None:
        """`prefer` tells the drill's deployment from others on its node."""
        self._diagnose, self._shares_clock = diagnose, shares_clock
        self.clock_offset = 0.0 if shares_clock else -math.inf
        """The sidecar's clock less ours."""
        self.error: SidecarError | None = None
        """Why the last look failed. `latest` is then from the look before."""
        whole = self._ask()
        self.name = _choose(whole, prefer).name
        self.latest = whole.only(self.name)

    def look(self) -> None:
        try:
            diagnosis = self._ask().only(self.name)
        except SidecarError as error:
            self.error = error
            return
        if diagnosis.deployments:
            self.latest, self.error = diagnosis, None
        else:
            self.error = SidecarError("the sidecar no longer sees the deployment that the drill began with.")

    def layout(self, max_model_len: int | None) -> Layout:
        config = {**self.latest.deployments[0].config, **({"max_model_len": max_model_len} if max_model_len else {})}
        given = ((field.name, config.get(field.name)) for field in fields(Layout))
        limits = {name: value for name, value in given if isinstance(value, int) and value > 0}
        if "max_model_len" not in limits:
            raise CannotTell("neither vLLM nor the sidecar gives the server's length limit.")
        return Layout(**limits)

    @property
    def cause(self) -> Finding | None:
        """A straggler only slows the deployment down."""
        return next((finding for finding in self.latest.findings if finding.verdict is not Verdict.STRAGGLER), None)

    @property
    def is_certain(self) -> bool:
        """A suspicion that is not yet a hang may still clear."""
        return self.cause is not None and (self.cause.is_proof or self.latest.status in (Status.HUNG, Status.CRASHED))

    @property
    def has_evidence(self) -> bool:
        """Whether the sidecar has gathered what completes a finding: its fingerprint, known bug and requests."""
        has_stacks = any(process.stack or process.scheduler_output for process in self.latest.processes)
        return has_stacks and self.cause is not None and self.cause.fingerprint is not None

    @property
    def phase(self) -> str:
        return "starting" if self.latest.status is Status.STARTING else self.latest.deployments[0].phase

    @property
    def real_steps(self) -> int:
        return sum(process.steps.get("real", 0) for process in self.latest.processes)

    @property
    def has_requests(self) -> bool:
        return any(process.requests for process in self.latest.processes)

    @property
    def is_compiling(self) -> bool:
        return any(process.phase == "compiling" for process in self.latest.processes)

    @property
    def idle_seconds(self) -> float:
        """The time since the last step, which is infinite if there has been no request."""
        opened = [step.opened for process in self.latest.processes for step in process.recent_steps[-1:]]
        return (self.latest.taken or 0) - max(opened) if opened and self.real_steps else math.inf

    def check_sight(self) -> None:
        if self.error:
            raise CannotTell(str(self.error))
        if self.latest.status is Status.UNKNOWN:
            raise CannotTell(f"the sidecar cannot vouch for this deployment. {' '.join(self.latest.blind_spots)}")

    def _ask(self) -> Diagnosis:
        diagnosis = self._diagnose()
        if diagnosis.taken and not self._shares_clock:  # the freshest reading gives the best estimate
            self.clock_offset = max(self.clock_offset, diagnosis.taken - time.time())
        return diagnosis


def joined(answers: Iterable[Diagnosis]) -> Diagnosis | None:
    """The deployments of all the sidecars of a node. None if they see none."""
    by_name = {found.name: answer for answer in answers for found in answer.deployments}
    return merged([answer.only(name) for name, answer in by_name.items()]) if by_name else None


def _choose(diagnosis: Diagnosis, prefer: Prefer) -> DeploymentReport:
    running: Sequence[DeploymentReport] = counted(diagnosis.deployments)
    probed = {process.deployment for process in diagnosis.processes if process.steps}
    if not (running := [deployment for deployment in running if deployment.name in probed]):
        advice = " ".join(diagnosis.blind_spots) or "Start it with `stallscope run -- vllm serve ...`."
        raise CannotTell(f"the sidecar cannot see any vLLM that has the probe. {advice}")
    preferred = [deployment for deployment in running if prefer(diagnosis, deployment)] or running
    if len(preferred) > 1:
        names = ", ".join(deployment.name for deployment in preferred)
        raise InputError(f"the sidecar watches several deployments ({names}). Name the one to drill with --deployment.")
    return preferred[0]
