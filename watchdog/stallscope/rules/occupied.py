"""Processes that keep others waiting for a good reason: a compile, a task, or the script that they belong to."""

import math

from stallscope.model.snapshot import Occupation, Process
from stallscope.rules import outsiders
from stallscope.rules.context import RuleContext

_BRIEF_TASK_SECONDS = 0.5
_PHASE_OF_RPC = {"sleep": "sleeping", "wake_up": "waking"}


def is_at_work(context: RuleContext, process: Process) -> bool:
    """In a step, only a compile counts. Any other step that long is a stall, however busy."""
    if process.is_stopped or process.observed or context.now.is_starting:
        return False
    if process.is_compiling:
        return True
    if process.vitals and process.vitals.state == Occupation.IN_COMPILER and _has_a_compile(context):
        return True
    if process.task_since is None and not is_with_its_script(context, process):
        return False
    signs = [process.vitals.last_work] if process.vitals and not context.is_glance else []
    signs.append(last_computed(context, process))
    return any((process.seen or context.now.taken) - sign < context.limits.stall_seconds for sign in signs)


def last_computed(context: RuleContext, process: Process) -> float:
    """CPU time is a sign of work only in a task or a script, and not in vLLM's own waits, which may spin."""
    counts = process.task_since is not None or is_with_its_script(context, process)
    return process.computed_at if counts and not outsiders.waits_among_vllm(process) else -math.inf


def _has_a_compile(context: RuleContext) -> bool:
    """Ranks that share a cache take turns at its lock, and a cache may be shared between nodes."""
    return any(process.is_compiling for process in context.now.core)


def is_with_its_script(context: RuleContext, process: Process) -> bool:
    """An engine in a script's own process, between two of that script's calls."""
    if not process.is_engine or process.identity.has_loop or process.observed or context.now.is_starting:
        return False
    return not process.busy and process.task_since is None and not process.device_is_behind


def phase(context: RuleContext, process: Process) -> str:
    """The phase of its life, unless something that will pass says more."""
    if not process.alive or context.now.is_starting:
        return process.phase
    if process.is_compiling:
        return "compiling"
    if process.task_since is not None and context.age(process.task_since) > _BRIEF_TASK_SECONDS:
        return _PHASE_OF_RPC.get(process.rpc or "", f"rpc:{process.rpc or 'other'}")
    return "paused" if process.paused and process.phase == "serving" else process.phase
