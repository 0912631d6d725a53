"""Counts the blocks for draft tokens among those that a new KV load must leave free."""

import math
from typing import Any

from stallscope_probe.patches.shape import AlreadyFixed, Source
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap

_RESERVED = "_inflight_prefill_reserved_blocks"


def check_shape(engine: Any) -> None:
    kind = type(engine.scheduler)
    if hasattr(engine.scheduler, "_spec_decode_step_blocks"):
        raise AlreadyFixed("it reserves blocks for a step with drafts")
    schedule = Source(kind, "schedule")
    schedule.expect(schedule.calls(_RESERVED) == 1, "reserves no blocks for loads, as it does from 0.23.0")
    reserved = Source(kind, _RESERVED)
    reserved.expect(reserved.mentions("_inflight_prefills"), "does not go through the loads in flight")


def apply(engine: Any) -> None:
    scheduler = engine.scheduler
    tokens = 1 + scheduler.num_spec_tokens + scheduler.num_lookahead_tokens
    blocks = math.ceil(tokens / scheduler.block_size) * len(scheduler.kv_cache_config.kv_cache_groups)

    def decorate(reserved: Function) -> Function:
        def reserved_with_drafts() -> Any:
            # A lone load waits for no other, and one that just fits an empty cache must still get in.
            others = len(scheduler._inflight_prefills)
            return reserved() + (blocks * (others + 1) if others else 0)

        return reserved_with_drafts

    wrap(scheduler, _RESERVED, decorate, purpose=__name__)
