"""A worker's phases, steps and forward passes. The hooks go on the classes of the live worker and its runner."""

import sys
from typing import Any

from stallscope_probe.hooks.vllm import communicators, identity, own_kernels, releases, scheduler_output, stops
from stallscope_probe.journal.codes import Unrecorded
from stallscope_probe.journal.layout import Phase, StepKind
from stallscope_probe.recording import device
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import DEVICE, STEPS, Decorator, Function, threads
from stallscope_probe.recording.stepping import Begin, counting_passes, working
from stallscope_probe.wrapping import after, argument, before, wrap

_SERVING, _REAL = Phase.SERVING, StepKind.REAL  # an enum's member takes as long to look up as a call


def watch(worker: Any) -> None:
    kind = type(worker)
    v1 = hasattr(kind, releases.READY_V1)
    for name in releases.START_UP_METHODS:
        wrap(kind, name, _work())
    wrap(kind, "load_model", before(DEVICE, lambda recorder, *_, **__: device.identify(recorder)), purpose="gpu")
    ready = releases.READY_V1 if v1 else releases.READY_V0
    wrap(kind, ready, _work(_warming_up), required=True)
    wrap(kind, ready, after(STEPS, _ready), purpose="phase")
    wrap(kind, releases.STEP, _work(_execute_model), required=True)
    for name in releases.STEP_METHODS:
        wrap(kind, name, _work())
    wrap(kind, "sleep", before(STEPS, lambda recorder, *args, **kwargs: recorder.enter_phase(Phase.SLEEPING)))
    wrap(kind, "wake_up", after(STEPS, _ready))


def watch_ray_graph(worker: Any) -> None:
    """Once the worker has its model runner, whose methods a thread of Ray's will call."""
    wrap(type(worker), releases.READY_V1, before(STEPS, _watch_runner), purpose="ray")


def _watch_runner(recorder: Recorder, worker: Any, *args: Any, **kwargs: Any) -> None:
    kind = type(identity.runner_of(worker))
    wrap(kind, releases.STEP, _work(_execute_past_the_worker), required=True)
    for name in releases.STEP_METHODS:
        wrap(kind, name, _work())


def _execute_past_the_worker(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not recorder.is_busy:
        _execute_model(recorder, args, kwargs)


def _work(begin: Begin | None = None) -> Decorator:
    return working(begin, stops.mark_raise)


def _warming_up(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    recorder.enter_phase(Phase.COMPILING)
    worker = args[0]
    runner = identity.runner_of(worker)
    runner_class = f"{type(runner).__module__}.{type(runner).__name__}"
    config = identity.worker_fields(worker)
    recorder.journal.add_fact("identity", runner=runner_class, config=config)
    if config.get("expert_parallel") and not communicators.sees_experts():
        text = "all-to-all kernels such as DeepEP's are not tracked on this vLLM"
        recorder.blind_spot(Unrecorded.ALL_TO_ALL_KERNELS, text)
    elif config.get("all2all_backend") == releases.ALL_TO_ALL_IN_EXPERTS:
        text = f"with --all2all-backend {releases.ALL_TO_ALL_IN_EXPERTS}, the experts' own all-to-all is not tracked"
        recorder.blind_spot(Unrecorded.ALL_TO_ALL_KERNELS, text)
    with DEVICE.guard():
        device.identify(recorder)
    wrap(type(runner), "capture_model", before(STEPS, _capturing))
    if not hasattr(worker, releases.READY_V1):
        if getattr(worker, "rank", 0) != 0:
            wrap(type(runner), "execute_model", before(STEPS, _follow_driver))
        return
    # Missing one runner's dummy run would make every idle replica look out of step.
    wrap(type(runner), "_dummy_run", _dummy_run, required=True)
    _count_passes(runner, draft=False)
    if _count_passes(identity.first_of(runner, releases.DRAFTERS), draft=True):
        wrap(type(runner), "eplb_step", before(STEPS, _after_drafting))
    recorder.marks_openings = True


def _capturing(recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    if recorder.phase < Phase.SERVING:
        recorder.enter_phase(Phase.CAPTURING)


def _ready(result: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
    if recorder := STEPS.recorder:
        own_kernels.list_in_use(recorder, worker)
        recorder.enter_phase(Phase.SERVING)
    if recorder := DEVICE.recorder:
        with DEVICE.guard():
            device.set_up_marks(recorder)


def _count_passes(owner: Any, *, draft: bool) -> bool:
    modules = {sys.modules.get(kind.__module__) for kind in type(owner).__mro__}
    return sum(wrap(module, "set_forward_context", counting_passes(draft=draft)) for module in modules) > 0


def _after_drafting(recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    if recorder.is_undrafted:
        recorder.skipped_drafter(scheduler_output.longest_request(*recorder.outputs[-1][1]))


def _execute_model(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    output = args[1] if len(args) > 1 else kwargs.get("scheduler_output") or kwargs.get("execute_model_req")
    if output is None or recorder.phase < _SERVING:
        return
    tokens, requests, kept = scheduler_output.keep(output)
    if tokens:
        recorder.open_step(_REAL, tokens, requests)
        recorder.outputs.append((recorder.step, kept))
    else:
        recorder.empty_step()


def _follow_driver(recorder: Recorder, *args: Any, **kwargs: Any) -> None:
    """In V0 only the driver of a pipeline stage is handed a step; the other ranks learn of it from a broadcast."""
    is_driver = bool(recorder.outputs)
    if recorder.phase >= Phase.SERVING and not is_driver:
        tokens = getattr(argument(args, kwargs, 1, "model_input"), "input_tokens", None)
        recorder.open_step(StepKind.REAL, 0 if tokens is None else len(tokens), 0)


def _dummy_run(original: Function) -> Function:
    def hooked(*args: Any, **kwargs: Any) -> Any:
        recorder, thread = STEPS.recorder, threads.current
        if recorder is None or thread.in_dummy_run or recorder.phase < Phase.SERVING:
            return original(*args, **kwargs)
        try:
            recorder.open_step(StepKind.DUMMY, int(argument(args, kwargs, 1, "num_tokens", 0)), 0)
        except Exception as error:
            STEPS.fail(error)
        try:
            thread.in_dummy_run = True
            return original(*args, **kwargs)
        finally:
            thread.in_dummy_run = False

    return hooked
