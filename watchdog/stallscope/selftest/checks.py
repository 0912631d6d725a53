"""What the selftest tries, in order. The hang comes last, since the ranks do not come back from it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from stallscope.model.diagnosis import Diagnosis
from stallscope.model.finding import Confidence, Status, Verdict
from stallscope.selftest.ranks import Ranks

STALL_SECONDS = 2.0
_KERNEL_SECONDS = 7
_WAIT_SECONDS = 12.0
_NEEDS_A_GPU = "Not tried: it needs a GPU."


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "warn", "skip", "FAIL"]
    """`warn` is for evidence, without which the verdicts still hold."""
    detail: str


class Checks:
    def __init__(self, ranks: Ranks, diagnose: Callable[[], Diagnosis], deadline: float, *, has_gpu: bool) -> None:
        self._ranks, self._diagnose, self._deadline, self._has_gpu = ranks, diagnose, deadline, has_gpu

    def run(self) -> Iterator[Check]:
        yield from self._healthy()
        if self._has_gpu:
            self._ranks.tell("cost")
            yield Check("graph step", "ok", f"The probe adds {self._ranks.answer(self._deadline):.1f} µs of host time.")
            yield self._stuck_kernel()
        else:
            yield from (Check(name, "skip", _NEEDS_A_GPU) for name in ("graph step", "stuck kernel"))
        yield from self._skip()

    def _await(self, condition: Callable[[Diagnosis], object]) -> tuple[bool, Diagnosis]:
        deadline = min(self._deadline, time.monotonic() + _WAIT_SECONDS)
        while not (holds := bool(condition(diagnosis := self._diagnose()))) and time.monotonic() < deadline:
            time.sleep(0.05)
        return holds, diagnosis

    def _healthy(self) -> Iterator[Check]:
        self._ranks.tell("healthy")
        steps = self._ranks.answer(self._deadline)

        def has_caught_up(now: Diagnosis) -> bool:
            """A reading from the middle of the last step has all the steps, but unequal counts of collectives."""
            are_equal = len({process.collectives.get("tp", 0) for process in now.processes}) == 1
            has_all_steps = [process.steps["real"] for process in now.processes] == [steps] * 2
            return now.status is Status.HEALTHY and has_all_steps and are_equal

        holds, seen = self._await(has_caught_up)
        counts = {process.collectives.get("tp", 0) for process in seen.processes}
        if holds and min(counts) > steps:
            kinds = "eager, graph and mixed" if self._has_gpu else "eager"
            yield Check("healthy steps", "ok", f"{steps} {kinds} steps with {min(counts)} collectives are healthy.")
        else:
            yield Check("healthy steps", "FAIL", f"The ranks count {sorted(counts)} collectives. {_describe(seen)}")
        if not self._has_gpu:
            yield Check("device marks", "skip", _NEEDS_A_GPU)
            return
        holds, seen = self._await(lambda now: _has_reached_its_marks(now) or not _has_marks(now))
        if holds and _has_marks(seen):
            yield Check("device marks", "ok", "Each GPU wrote all of its progress marks into the journal.")
        else:
            yield Check(
                "device marks",
                "FAIL",
                f"The GPUs' progress marks are at {[p.device_marks for p in seen.processes]}. {_describe(seen)}",
            )

    def _stuck_kernel(self) -> Check:
        self._ranks.tell(f"stuck_kernel {_KERNEL_SECONDS}")
        _, seen = self._await(lambda now: now.findings)
        self._ranks.answer(self._deadline)
        if [finding.verdict for finding in seen.findings] != [Verdict.DEVICE_STALLED]:
            return Check("stuck kernel", "FAIL", f"device_stalled was expected. {_describe(seen)}")
        has_cleared, later = self._await(lambda now: now.status is Status.HEALTHY)
        if not has_cleared:
            return Check(
                "stuck kernel", "FAIL", f"The finding did not clear when the kernel finished. {_describe(later)}"
            )
        return Check("stuck kernel", "ok", "It was suspected as device_stalled, which cleared when the kernel ended.")

    def _skip(self) -> Iterator[Check]:
        name, began = "skipped replay" if self._has_gpu else "skipped pass", time.monotonic()
        self._ranks.tell("skip")
        _, seen = self._await(lambda now: now.findings)
        heads = [(finding.verdict, finding.confidence, finding.culprits) for finding in seen.findings[:1]]
        if heads != [(Verdict.COLLECTIVE_MISMATCH, Confidence.PROVED, ("rank1",))]:
            yield Check(name, "FAIL", f"collective_mismatch by rank1 was expected. {_describe(seen)}")
            return
        yield Check(name, "ok", f"Proved as collective_mismatch by rank1, within {time.monotonic() - began:.1f} s.")
        _, seen = self._await(lambda now: all(process.stack for process in now.processes))
        has_stacks = all(process.stack_source == "py-spy" for process in seen.processes)
        yield _evidence("py-spy", "It read both ranks' stacks." if has_stacks else "", seen)
        if not self._has_gpu:
            yield from (Check(name, "skip", _NEEDS_A_GPU) for name in ("NVML", "NCCL RAS"))
            return
        gpus = [process.gpu for process in seen.processes if process.gpu]
        yield _evidence("NVML", f"It read {' and '.join(sorted({gpu.uuid for gpu in gpus}))}." if gpus else "", seen)
        answers = [deployment.nccl_ras.partition("\n")[0] for deployment in seen.deployments if deployment.nccl_ras]
        yield _evidence("NCCL RAS", f"It answered: {answers[0]}." if answers else "", seen)


def _has_marks(diagnosis: Diagnosis) -> bool:
    return bool(diagnosis.processes) and all(process.device_marks for process in diagnosis.processes)


def _has_reached_its_marks(diagnosis: Diagnosis) -> bool:
    return all(process.device_marks and len(set(process.device_marks.values())) == 1 for process in diagnosis.processes)


def _evidence(name: str, success: str, diagnosis: Diagnosis) -> Check:
    return (
        Check(name, "ok", success)
        if success
        else Check(name, "warn", " ".join(["No data came from it.", *diagnosis.blind_spots]))
    )


def _describe(diagnosis: Diagnosis) -> str:
    findings = (f"{finding.verdict}: {finding.summary}" for finding in diagnosis.findings)
    return " ".join([f"The status is {diagnosis.status}.", *findings, *diagnosis.blind_spots])
