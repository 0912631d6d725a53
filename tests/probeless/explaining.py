import json
import re
from pathlib import Path

from typer.testing import CliRunner

from stallscope.cli.main import app

SAMPLES = Path(__file__).parents[1] / "samples"
CASES = sorted(each for each in (SAMPLES / "cases").iterdir() if each.is_dir())


def files_of(case):
    return sorted(each for each in case.iterdir() if each.suffix in (".log", ".txt"))


def unwrapped(file):
    text = file.read_text()
    if text.startswith('{"log"'):
        return "".join(json.loads(line)["log"] for line in text.splitlines())
    return re.sub(r"(?m)^\S+ stdout (F (.*\n)|P (.*)\n)", lambda found: found[2] or found[3], text)


def run(*arguments, **options):
    return CliRunner().invoke(app, ["explain", *map(str, arguments)], catch_exceptions=False, **options)


def explain(*files):
    done = run("--json", *files)
    assert done.exit_code != 2, done.output
    return done.exit_code, json.loads(done.stdout)


def gist(*files):
    status, diagnosis = explain(*files)
    causes = [(f["verdict"], f["confidence"], f["culprits"], f["known_bug"]) for f in diagnosis["findings"][:1]]
    return causes[0] if causes else status


WORKER_LOOP = "    worker_busy_loop (vllm/v1/executor/multiproc_executor.py:9)\n"
IN_STEP = "    execute_model (vllm/v1/worker/gpu_model_runner.py:9)\n" + WORKER_LOOP
IN_ALL_REDUCE = "    all_reduce (vllm/distributed/parallel_state.py:9)\n" + IN_STEP
ON_LOCK = "    acquire (filelock/_api.py:9)\n" + IN_STEP


def timeout(rank, op="ALLREDUCE", number=11, size=8, group="3", position=None):
    head, position = f"[rank{rank}]:[E304 10:21:12.2 ProcessGroupNCCL.cpp:6] ", rank if position is None else position
    return (
        f"{head}[Rank {position}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={op}, "
        f"NumelIn={size}, NumelOut={size * (rank == 0)}, Timeout(ms)=600000) ran for 600012 milliseconds.\n"
        f"{head}[PG ID 2 PG GUID {group} Rank {position}]  failure detected by watchdog at work sequence id: {number}\n"
    )


def dump(*stacks):
    return "".join(
        f'Process {7 + n}: VLLM::Worker_TP{n}\nThread 1 (idle): "MainThread"\n{s}' for n, s in enumerate(stacks)
    )
