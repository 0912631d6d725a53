"""Takes the table of draft counts by batch size from a DP scheduler, which then always asks for the full count.

That is also how many passes an idle replica's dummy step makes.
"""

from typing import Any

from stallscope_probe.bugs import drafting
from stallscope_probe.patches.shape import Source, Unfamiliar

BUG = drafting.DYNAMIC_DRAFT_COUNT


def check_shape(engine: Any) -> None:
    """The engine has no scheduler yet when it votes."""
    config = engine.vllm_config
    if config.use_v2_model_runner:
        raise Unfamiliar("its V2 model runner captures graphs only for the counts in the table")
    kind = config.scheduler_config.get_scheduler_cls()
    schedule = Source(kind, "schedule")
    schedule.expect(schedule.mentions("dynamic_sd_lookup"), "looks up no draft count")


def apply(engine: Any) -> None:
    engine.scheduler.dynamic_sd_lookup = None
