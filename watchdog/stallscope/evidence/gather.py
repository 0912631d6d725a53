"""Gathers every source's evidence for every process, in parallel."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any, Literal, Protocol

import psutil

from stallscope.background import in_background
from stallscope.evidence import nccl_ras, nvml, py_spy, stacks, step_at_fault
from stallscope.evidence.errors import SourceFailed
from stallscope.model.blind_spots import Unseen
from stallscope.model.diagnosis import CHILDS_STACK, NamedStack, ProcessEvidence
from stallscope.model.evidence import RAS, Evidence
from stallscope.model.finding import in_order
from stallscope.model.snapshot import Deployment, Frame, Process

_DEADLINE_SECONDS = 2.5
_NATIVE_DEADLINE_SECONDS = 12.0
_CPU_SAMPLE_SECONDS = 0.2
_OUTPUT_WAIT_SECONDS = 1.2  # the probe writes a scheduler output up to 0.65 s after its step has stalled
_FRESH_SECONDS = 3.0


class Notes(Protocol):
    """What a probe's helper thread wrote."""

    def stack(self) -> tuple[float, tuple[Frame, ...]] | None: ...

    def stacks(self, of: Literal["threads", "tasks"]) -> tuple[float, tuple[NamedStack, ...]] | None: ...

    def scheduler_outputs(self) -> Sequence[Mapping[str, Any]]: ...

    def ask_for_output(self, step: int) -> None: ...


Task = tuple[str, Process, Callable[[], Mapping[str, Any]]]


def gather(deployment: Deployment, steps: Mapping[str, int | None] | None, notes: Mapping[str, Notes]) -> Evidence:
    """Of this node's processes, by name. `steps` are those at fault; without any, no scheduler output is waited for."""
    processes = [process for process in deployment.local if process.name in notes]
    tasks: list[Task] = []
    wanted = {} if steps is None else step_at_fault.with_failures(steps, deployment)
    for process in processes:
        tasks += _tasks(process, notes[process.name], wanted.get(process.name), patient=steps is not None)
    tasks += _gpu_tasks(processes)
    if steps is not None:
        tasks += _ras_tasks(processes, nccl_ras.DEADLINE_SECONDS)
    found = _run(tasks, _DEADLINE_SECONDS)
    noted = {process.name: _noted(process, notes[process.name]) for process in processes}
    return found.over(Evidence(noted))


def from_journals(deployment: Deployment, steps: Mapping[str, int | None], notes: Mapping[str, Notes]) -> Evidence:
    """What the journals alone hold, at once: for a deployment that has ended."""
    found, wanted = {}, step_at_fault.with_failures(steps, deployment)
    for process in (process for process in deployment.local if process.name in notes):
        own = notes[process.name]
        output = _scheduler_output(process, wanted.get(process.name), own, patient=False)
        found[process.name] = replace(_noted(process, own), scheduler_output=output)
    return Evidence(found)


def native_stacks(deployment: Deployment) -> Evidence:
    """For a deployment that is hung anyway. py-spy fails on a stopped process, and hangs on one in disk wait."""

    def task(process: Process, pid: int) -> Task:
        return "py-spy-native", process, lambda: {"native_stack": py_spy.main_stack(pid, native=True)}

    pausable = (
        p for p in deployment.core if p.is_worker and (not p.vitals or p.vitals.state in ("running", "sleeping"))
    )
    return _run([task(process, process.pid) for process in pausable if process.pid], _NATIVE_DEADLINE_SECONDS)


def gpus(processes: Sequence[Process]) -> Evidence:
    return _run(_gpu_tasks(processes), _DEADLINE_SECONDS)


def ras(processes: Sequence[Process]) -> Evidence:
    """For as long as NCCL may take, which the rest of the evidence must not wait for."""
    return _run(_ras_tasks(processes, nccl_ras.PATIENT_SECONDS), nccl_ras.PATIENT_SECONDS + 1)


def _ras_tasks(processes: Sequence[Process], seconds: float) -> list[Task]:
    ranks = [process for process in processes if process.identity.gpu and process.alive]
    pids = [process.pid for process in ranks if process.pid]
    return [(RAS, process, lambda: {"nccl_ras": nccl_ras.status(pids, seconds)}) for process in ranks[:1]]


def _gpu_tasks(processes: Sequence[Process]) -> list[Task]:
    def read(uuid: str) -> Mapping[str, Any]:
        return {"gpu": nvml.read(uuid)}

    return [("nvml", each, functools.partial(read, each.identity.gpu)) for each in processes if each.identity.gpu]


def _tasks(process: Process, notes: Notes, step: int | None, *, patient: bool) -> list[Task]:
    def pid() -> int:
        if process.pid is None:
            raise SourceFailed("the process is in another PID namespace; run the sidecar in vLLM's PID namespace")
        return process.pid

    def stack() -> Mapping[str, Any]:
        children = process.vitals.awaited_children if process.vitals else ()
        dump = py_spy.dump(children[0] if children else pid())
        threads = {"threads": stacks.all_without_probe(dump.threads)}
        if _is_held_off_the_main_thread(process):
            return threads
        return {
            **threads,
            "stack": stacks.without_probe(dump.main),
            "stack_source": CHILDS_STACK if children else "py-spy",
        }

    def output() -> Mapping[str, Any]:
        return {"scheduler_output": _scheduler_output(process, step, notes, patient=patient)}

    tasks: list[Task] = [("scheduler", process, output)]
    if process.alive:
        tasks += [("py-spy", process, stack), ("psutil", process, lambda: {"os": _process_state(pid())})]
    return tasks


def _process_state(pid: int) -> dict[str, object]:
    try:
        process = psutil.Process(pid)
        return {
            "cpu_percent": process.cpu_percent(_CPU_SAMPLE_SECONDS),
            "state": process.status(),
            "rss_bytes": process.memory_info().rss,
            "threads": process.num_threads(),
            "children": sorted(child.name() for child in process.children())[:32],
        }
    except psutil.AccessDenied:
        raise SourceFailed(
            "the sidecar is not allowed to read the process's state; check how /proc is mounted"
        ) from None
    except psutil.Error:
        raise SourceFailed("the process exited before its state was read") from None


def _scheduler_output(process: Process, serial: int | None, notes: Notes, *, patient: bool) -> Mapping[str, Any] | None:
    """The scheduler output of a step: in full if the probe has written it, or else only its counts."""
    if serial == step_at_fault.EMPTY_STEP or (process.empty_steps and not process.steps):
        return {"step": None, "kind": "empty", "total_num_scheduled_tokens": 0, "num_requests": 0}
    step = process.step(serial) if serial else None
    step = step or (process.steps[-1] if process.steps else None)
    if step is None and not (process.is_engine and process.backlog.schedules):
        return None
    if step is not None and step.kind == "dummy":
        return {"step": step.serial, "kind": "dummy", "total_num_scheduled_tokens": 0, "num_requests": 0}

    wanted, has_asked = step.serial if step else serial, False
    deadline = time.monotonic() + (_OUTPUT_WAIT_SECONDS if patient and process.alive else 0)
    while True:
        outputs, is_late = notes.scheduler_outputs(), time.monotonic() >= deadline
        written = [output for output in outputs if output.get("step") == wanted]
        if is_late and step is None:  # of an engine's outputs, only time tells which is the latest
            written = written or list(outputs)
        if written:
            return {**written[-1], "step": step.serial if step else None, "kind": "real"}
        if is_late:
            break
        if wanted and not has_asked:  # a rank that still makes steps notes none by itself
            notes.ask_for_output(wanted)
            has_asked = True
        time.sleep(0.05)
    if step is None:
        return None
    return {
        "step": step.serial,
        "kind": "real",
        "total_num_scheduled_tokens": step.tokens,
        "num_requests": step.requests,
    }


def _is_held_off_the_main_thread(process: Process) -> bool:
    """The probe then notes the stack of the thread that is held, which says more than the main thread's."""
    has_blocked_pool = process.outcomes and process.outcomes.blocked_pool and not process.held_since("accept")
    return bool(has_blocked_pool or process.held_since("receive") or process.held_since("send"))


def _noted(process: Process, notes: Notes) -> ProcessEvidence:
    """Threads count only if they were noted a moment ago; tasks, if requests or outputs were held up then."""

    def noted_since(of: Literal["threads", "tasks"], earliest: float) -> tuple[NamedStack, ...] | None:
        found = notes.stacks(of)
        return stacks.all_without_probe(found[1]) if found and found[0] >= earliest else None

    unanswered = process.outcomes.unanswered if process.outcomes else ()
    trouble = unanswered[0].arrived if unanswered else process.held_since("deliver")
    return replace(
        _noted_stack(process, notes),
        threads=noted_since("threads", max(process.progress, process.heartbeat - _FRESH_SECONDS)),
        tasks=noted_since("tasks", trouble) if trouble else None,
    )


def _noted_stack(process: Process, notes: Notes) -> ProcessEvidence:
    """For a process that has died or may not be traced: the best that its journal holds."""
    noted, raised = notes.stack(), process.mark("raise")
    if raised and raised.site and not process.alive:
        return ProcessEvidence(raised.site, "exception")
    if noted and noted[1] and noted[0] >= min(filter(None, process.hand_overs.values()), default=process.progress):
        return ProcessEvidence(stacks.without_probe(noted[1]), "probe")
    last = max((op for side in process.groups for op in side.operations[-1:]), key=lambda op: op.entered, default=None)
    return ProcessEvidence(last.call.site, "last collective") if last and last.call.site else ProcessEvidence()


def _run(tasks: Sequence[Task], seconds: float) -> Evidence:
    def start(source: str, read: Callable[[], Mapping[str, Any]]) -> futures.Future[Mapping[str, Any] | SourceFailed]:
        def run() -> Mapping[str, Any] | SourceFailed:
            try:
                return read()
            except SourceFailed as error:
                return error

        return in_background(source, run, on_error=SourceFailed(f"{source} failed with an error, which is in the log"))

    pending = [start(source, read) for source, _, read in tasks]
    futures.wait(pending, seconds)
    fields: dict[str, dict[str, Any]] = {}
    failures: dict[tuple[Unseen, str], list[str]] = {}
    up: dict[str, bool] = {}
    for (source, process, _), future in zip(tasks, pending, strict=True):
        result = future.result() if future.done() else SourceFailed(f"{source} did not answer within {seconds:g} s")
        up[source] = up.get(source, True) and not isinstance(result, SourceFailed)
        if isinstance(result, SourceFailed):
            code = Unseen.RAS_FAILED if source == RAS else Unseen.EVIDENCE_FAILED
            failures.setdefault((code, str(result)), []).append(process.name)
        else:
            fields.setdefault(process.name, {}).update(result)
    problems = tuple(code.says(f"{', '.join(in_order(who))}: {why}.") for (code, why), who in failures.items())
    answer = next(filter(None, [each.pop("nccl_ras", None) for each in fields.values()]), None)
    return Evidence({name: ProcessEvidence(**each) for name, each in fields.items()}, problems, up, answer)
