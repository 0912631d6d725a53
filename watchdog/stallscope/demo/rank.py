"""One rank of the miniature: `python -m stallscope.demo.rank SCENARIO RANK STORE [HEALTHY_STEPS]`.

STORE is a file, or a tcp:// address. With HEALTHY_STEPS, it runs that many more first, at twenty a second.
"""

import os
import sys
import threading
import time
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from stallscope.demo import parallel
from stallscope.demo.scenarios import DRAFT_TOKENS, RANKS, SCENARIOS, Scenario
from stallscope.demo.worker import ModelRunner, SchedulerOutput, Worker
from stallscope_probe import register
from stallscope_probe.hooks.vllm import groups, roles

_FAULTY_STEP = 6
_PROMPT_TOKENS = 12
_PACE_SECONDS = 0.05


def main(name: str, rank: int, store: str, healthy_steps: int = 0) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    scenario = SCENARIOS[name]
    register()
    groups.watch_coordinator(parallel)
    worker = Worker(_config(name, scenario, rank), rank if scenario.tp > 1 or scenario.executor != "mp" else 0)
    roles.adopt_worker(worker)

    dist.init_process_group("gloo", store if "://" in store else f"file://{store}", rank=rank, world_size=RANKS)
    group = parallel.GroupCoordinator("tp" if scenario.tp > 1 else "dp")
    tp, dp = (group, None) if scenario.tp > 1 else (None, group)
    worker.model_runner = ModelRunner(tp, dp, scenario.drafter)
    worker.compile_or_warm_up_model()
    for step in range(1, healthy_steps + _FAULTY_STEP + 2):
        _step(name, worker, group, step, is_faulty=step >= healthy_steps + _FAULTY_STEP)
        time.sleep(_PACE_SECONDS if healthy_steps else 0)
    dist.barrier()


def _step(name: str, worker: Worker, group: parallel.GroupCoordinator, step: int, *, is_faulty: bool) -> None:
    tokens = _PROMPT_TOKENS if step == 1 else 1
    output = SchedulerOutput(tokens, {f"request-{group.rank if name in ('eagle', 'empty-step') else 0}": tokens})
    is_at_fault = is_faulty and f"rank{group.rank}" == SCENARIOS[name].culprit
    if name == "medusa":
        output = group.broadcast_object(output)
        worker.model_runner.runs_medusa = is_at_fault
    elif name == "skipped-all-reduce":
        worker.model_runner.skips_all_reduce = is_at_fault
    elif name == "empty-step":
        has_unfinished_dp(group)
        output = SchedulerOutput(0, {}) if is_at_fault else output
    if name == "eagle" and is_at_fault:
        worker.execute_dummy_batch()
    else:
        worker.execute_model(output)


def has_unfinished_dp(group: parallel.GroupCoordinator) -> None:
    dist.all_reduce(torch.ones(1, dtype=torch.int32), dist.ReduceOp.MAX, group=group.cpu_group)


def _config(name: str, scenario: Scenario, rank: int) -> Any:
    parallel_config = SimpleNamespace(
        tensor_parallel_size=scenario.tp,
        data_parallel_size=scenario.dp,
        data_parallel_rank=rank if scenario.dp > 1 else 0,
        world_size=scenario.tp,
        distributed_executor_backend=scenario.executor,
    )
    return SimpleNamespace(
        model_config=SimpleNamespace(model=f"miniature-{name}"),
        parallel_config=parallel_config,
        speculative_config=scenario.drafter
        and SimpleNamespace(method=scenario.drafter, num_speculative_tokens=DRAFT_TOKENS),
    )


def _end_with_parent() -> None:
    """However the demo ends, its end of this pipe closes."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3], *map(int, sys.argv[4:5]))
