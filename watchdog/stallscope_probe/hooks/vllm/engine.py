"""An engine core's scheduler, its rounds, and the group in which lockstep DP engines meet."""

import weakref
from typing import Any

from stallscope_probe.hooks.torch import membership
from stallscope_probe.hooks.vllm import hand_overs, releases, scheduler_output, stalled_requests, stops
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import Phase
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import OPERATIONS, SCHEDULER
from stallscope_probe.wrapping import after, before, wrap


def watch(engine: Any) -> None:
    kind = type(engine)
    for name in releases.ENGINE_LOOPS:
        wrap(kind, name, stops.failures)
    hand_overs.watch_engine(kind)
    wrap(kind, "_has_global_unfinished_reqs", before(SCHEDULER, _end_round))
    if (group := getattr(engine, "dp_group", None)) is not None:
        watch_dp_group(engine, group)


def watch_scheduler(engine: Any, scheduler: Any) -> None:
    if recorder := SCHEDULER.recorder:
        first = scheduler[0] if isinstance(scheduler, list) else scheduler  # V0 has one per pipeline stage
        wrap(type(first), "schedule", after(SCHEDULER, _scheduled), required=True)
        recorder.scheduler = weakref.ref(first)
        recorder.journal.add_fact("identity", has_loop=hasattr(engine, releases.BUSY_LOOP))
        if "worker" not in recorder.roles:
            recorder.enter_phase(Phase.SERVING)


def watch_dp_group(engine: Any, process_group: Any) -> None:
    if recorder := OPERATIONS.recorder:
        with OPERATIONS.guard():
            membership.add_alone(recorder, process_group, layout.ENGINE_GROUP)


def _end_round(recorder: Recorder, engine: Any, *args: Any, **kwargs: Any) -> None:
    """Unless it sleeps, a lockstep engine must make one forward pass, real or dummy, in each round."""
    if not getattr(engine.model_executor, "is_sleeping", False):
        recorder.round += 1


def _scheduled(output: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    if (recorder := SCHEDULER.recorder) is None:
        return
    if isinstance(output, tuple):  # V0, whose driver keeps the output itself
        recorder.scheduled(output[1].num_batched_tokens)
        return
    recorder.finished_requests += len(output.finished_req_ids)
    if started := output.scheduled_new_reqs:
        request = getattr(scheduler, "requests", {}).get(started[-1].req_id)
        recorder.started_request = started[-1].req_id, getattr(request, "priority", 0)
        stalled_requests.note_start(request)
    if "worker" in recorder.roles:
        tokens = output.total_num_scheduled_tokens
    else:
        tokens, _, kept = scheduler_output.keep(output)
        if tokens:
            outputs = recorder.outputs  # an engine has no steps, so it numbers its outputs itself
            outputs.append((outputs[-1][0] + 1 if outputs else 1, kept))
    recorder.scheduled(tokens)
