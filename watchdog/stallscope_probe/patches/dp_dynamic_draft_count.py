"""Takes the table of draft counts by batch size from a DP scheduler, which then always asks for the full count.

That is also how many passes an idle replica's dummy step makes.
"""

from typing import Any

from stallscope_probe.patches.shape import Source


def check_shape(engine: Any) -> None:
    schedule = Source(engine.vllm_config.scheduler_config.get_scheduler_cls(), "schedule")
    schedule.expect(schedule.mentions("dynamic_sd_lookup"), "looks up no draft count")


def apply(engine: Any) -> None:
    engine.scheduler.dynamic_sd_lookup = None
