"""Each kind of fault on real vLLM, at random steps and ranks, beside what other observers said of it."""

import contextlib
import fcntl
import json
import os
import random
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx

from stallscope.cli import probe_folder
from tests.support.processes import HTTP, by_name, free_port, has_evidence, stallscope, until
from tests.vllm import environments
from tests.vllm.environments import COMPILING
from tests.vllm.offline_ray import Cluster
from tests.vllm.servers import (
    DEV_MODE,
    DP,
    EAGER,
    LOST_KV,
    ON_CPU_RUNNER,
    RAY_DP,
    RAY_GRAPH,
    RAY_GRAPH_VARIABLES,
    RAY_TP,
    TP,
    TP_ASYNC,
    TRAINABLE,
    Script,
    Server,
)
from tests.vllm.trainer import Trainer

WATCHED_SECONDS = 10


class Fault(NamedTuple):
    title: str
    verdicts: tuple
    culprit: str = "rank{}"
    ranks: tuple = (0, 1)
    layouts: tuple = (TP, TP_ASYNC)
    clears: bool = False
    order: str | None = None
    """What the plugin is told to do, if that is not this fault's name."""


MISMATCH, STALLED = ("collective_mismatch",), ("rank_stalled",)
FRONT_END, ENGINE, OUTSIDE = ("frontend_stalled",), ("engine_stalled",), ("outside_wait",)
REPLICAS = ["-dp", "2", "--api-server-count", "1", *EAGER, *ON_CPU_RUNNER]
BLOCKABLE, WITH_KV = [*TP_ASYNC, "--middleware", "faults.BlockLoop"], [*TP_ASYNC, *LOST_KV]
CHUNKED = [*TP_ASYNC, "--no-enable-prefix-caching", "--max-num-batched-tokens", "16"]
FAULTS = {
    "skip_gather": Fault("skipped logits gather", MISMATCH),
    "skip_all_reduce": Fault("skipped all-reduce", MISMATCH),
    "wrong_size": Fault("wrong size", MISMATCH),
    "wrong_dtype": Fault("wrong dtype", MISMATCH),
    "skip_dummy_step": Fault(
        "skipped dummy step", ("step_skew", "deadlock"), layouts=(DP, [*DP, "--no-async-scheduling"])
    ),
    "raise": Fault("worker raises", ("rank_failed",)),
    "sigkill": Fault("worker killed", ("rank_failed",)),
    "no_rendezvous": Fault("rank never reaches the rendezvous", ("startup_stalled",)),
    "lose_reply": Fault("lost reply", STALLED, ranks=(0,), layouts=(TP,)),
    "sigstop": Fault("worker stopped", STALLED, clears=True),
    "file_lock": Fault("rank stuck on a file lock", STALLED, clears=True),
    "hold_gil": Fault("rank holds the GIL", STALLED, clears=True),
    "admit_nothing": Fault("scheduler admits nothing", ("engine_stalled",), "engine0", (0,), clears=True),
    "straggle": Fault("steady straggler", ("straggler",), clears=True),
    "block_loop": Fault("API server's event loop blocked", FRONT_END, "frontend0", (0,), (BLOCKABLE,), clears=True),
    "stop_server": Fault("API server stopped", FRONT_END, "frontend0", (0,), clears=True),
    "block_input": Fault("engine's input thread stuck", ENGINE, "engine0", (0,), clears=True),
    "block_output": Fault("engine's output thread stuck", ENGINE, "engine0", (0,), clears=True),
    "thrash": Fault("scheduler only preempts", ENGINE, "engine0", (0,), (CHUNKED,), clears=True),
    "lose_kv": Fault("one request's KV is lost", ("request_stalled",), "engine0", (0,), (WITH_KV,), clears=True),
    "stop_coordinator": Fault("DP coordinator stopped", FRONT_END, "coordinator0", (0,), (DP,), clears=True),
    "kill_coordinator": Fault("DP coordinator dead", FRONT_END, "coordinator0", (0,), (DP,)),
    "block_replica": Fault(
        "one independent replica stuck", ENGINE, "engine{}", (0, 1), (REPLICAS,), True, "block_input"
    ),
    "no_trainer": Fault("trainer never comes", OUTSIDE, "", (0,), (TRAINABLE,), clears=True),
    "no_trainer_asleep": Fault("trainer never comes, asleep", OUTSIDE, "", (0,), (TRAINABLE,), clears=True),
    "stall_trainer": Fault("trainer stalls in a sync", OUTSIDE, "", (0,), (TRAINABLE,), clears=True),
    "stuck_in_sync": Fault("rank stuck in a sync", STALLED, layouts=(TRAINABLE,), clears=True),
    "dead_compiler": Fault("rank on a dead compiler's lock", STALLED, clears=True),
    "second_llm": Fault("second LLM of a script: skipped all-reduce", MISMATCH, order="skip_all_reduce"),
    "ray_graph": Fault(
        "Ray's compiled graph: skipped all-reduce", MISMATCH, layouts=(RAY_GRAPH,), order="skip_all_reduce"
    ),
    "ray_skip": Fault("Ray executor: skipped all-reduce", MISMATCH, layouts=(RAY_TP,), order="skip_all_reduce"),
    "ray_stuck": Fault("Ray executor: rank stuck", STALLED, layouts=(RAY_TP,), clears=True, order="stuck_in_step"),
    "ray_dp": Fault("Ray DP: rank stuck", STALLED, layouts=(RAY_DP,), clears=True, order="stuck_in_step"),
    "ray_no_probe": Fault(
        "Ray workers without the probe: rank stuck", STALLED, "", (0, 1), (RAY_TP,), True, "stuck_in_step"
    ),
}
SIGNALLED = {"stop_server": "frontend0", "stop_coordinator": "coordinator0", "kill_coordinator": "coordinator0"}
WITHOUT_OTHERS = ("second_llm", "ray_graph")  # no HTTP, or a release without these observers
AT_ONCE = ("admit_nothing", "block_loop", "block_input", "thrash", "block_replica")


class Trial(NamedTuple):
    finding: dict
    is_right: bool
    seconds: float
    evidence_seconds: float | None


def start(stack, folder, name, flags, rank):
    folder.mkdir(parents=True)
    (folder / "lock").touch()
    if name == "second_llm":
        steps = ["load", "generate", "drop", "load", "generate", "await fault", "generate"]
        return stack.enter_context(Script(folder, steps))
    if name == "ray_graph":
        probe_folder.write(folder / "probe")
        environments.build(COMPILING)
        variables = {
            **stack.enter_context(Cluster(folder, folder / "probe", COMPILING)).variables,
            **RAY_GRAPH_VARIABLES,
        }
        return stack.enter_context(Server(folder, flags, release=COMPILING, variables=variables))
    if name == "no_rendezvous":
        (folder / "order").write_text(json.dumps({"fault": name, "rank": rank, "after": 0}))
    # With the same patience as stallscope's, which is far less than its default.
    watchdog = ["--watchdog-config", json.dumps({"timeout": 5, "check_interval": 1, "dump_dir": str(folder)})]
    model = "moe" if "-dp" in flags and flags is not REPLICAS else "llama"
    variables = {"TORCH_FR_BUFFER_SIZE": "2000", **(DEV_MODE if flags is TRAINABLE else {})}
    if "ray" in flags:
        probe_folder.write(folder / "probe")
        ray = stack.enter_context(Cluster(folder, None if name == "ray_no_probe" else folder / "probe"))
        variables |= ray.variables
    in_a_start = {"waits": False, "hang_seconds": 5} if name == "no_rendezvous" else {}
    server = Server(folder, [*flags, *watchdog], model, variables=variables, faults=True, **in_a_start)
    stack.enter_context(server)
    server.trainer = stack.enter_context(Trainer(server)) if flags is TRAINABLE else None
    return server


def strike_in_training(server, name, rank):
    if name == "no_trainer_asleep":
        server.post("/sleep?level=1").answer()
    if name == "stuck_in_sync":
        server.order(name, rank)
        server.trainer.tell("send")
    else:
        (server.folder / "struck").write_text(str(time.time()))
    server.meeting = free_port()
    server.held = (
        server.rpc("receive_weights") if "no_trainer" not in name else server.rpc("meet_trainer", server.meeting)
    )
    return server.struck()


def strike(server, name, rank, chance):
    if name == "no_rendezvous":
        return until((server.folder / "struck").exists, 120) and server.struck()
    if name == "second_llm":
        server.reaches("fault")
        server.order(FAULTS[name].order, rank, after=chance.randint(2, 60))
        server.passes("fault")
        return server.struck()
    replica = {"skip_dummy_step": 1 - rank, "block_replica": rank}.get(name)
    server.complete(replica=replica)
    if name != "lose_kv":  # an engine goes on with empty steps for a cancelled request whose KV never came
        server.await_idle()
    if TRAINABLE in FAULTS[name].layouts:
        return strike_in_training(server, name, rank)
    if name in SIGNALLED or name == "lose_kv":
        (server.folder / "struck").write_text(str(time.time()))
        if name in SIGNALLED:
            number = signal.SIGKILL if name == "kill_coordinator" else signal.SIGSTOP
            os.kill(by_name(server.diagnose())[SIGNALLED[name]]["pid"], number)
        server.complete_in_background("w9 " * 40, **({} if name in SIGNALLED else {"kv_transfer_params": {"lost": 1}}))
        return server.struck()
    server.order(FAULTS[name].order or name, rank, after=0 if name in AT_ONCE else chance.randint(2, 60))
    server.complete_in_background("w9 " * 40 if name == "thrash" else "w5 w6 w7", tokens=150, replica=replica)
    return server.struck()


def judge(server, name, rank, struck):
    fault, finding = FAULTS[name], server.first_finding(60)
    seconds, evidence_seconds = time.time() - struck, None
    if name.startswith("skip"):
        server.diagnosis_when(has_evidence)
        evidence_seconds = time.time() - struck
    is_right = finding["verdict"] in fault.verdicts and finding["culprits"] == fault.culprit.format(rank).split()
    return Trial(finding, is_right, seconds, evidence_seconds)


def others(server, name, struck):
    """What vLLM's health routes, its watchdog, the Flight Recorder and `diagnose --pid` make of the same fault."""
    generates = ThreadPoolExecutor(1).submit(ask, server, "health_generate?timeout_s=5", 7)
    health = "not up yet" if name == "no_rendezvous" else "200 throughout"
    while time.time() < struck + WATCHED_SECONDS and name != "no_rendezvous" and health.startswith("200"):
        code = ask(server, "health", 3)
        health = health if code == 200 else f"{code} within {time.time() - struck:.0f} s"
        time.sleep(0.1)
    dumps = [file for file in server.folder.rglob("VLLM_STACK_DUMP*") if "feed timeout" in file.read_text()]
    dumps = [file for file in dumps if file.stat().st_mtime > struck]
    first = min((file.stat().st_mtime - struck for file in dumps), default=None)
    watchdog = f"{len(dumps)} stacks by {first:.0f} s, no culprit" if dumps else "nothing"

    by_pid = "-"
    if server.process.poll() is None and name not in ("wrong_size", "sigkill", "ray_no_probe"):
        with contextlib.suppress(httpx.TransportError, AssertionError, ValueError):
            _, verdict, culprits, _ = server.from_stacks()
            by_pid = f"{verdict}: {', '.join(culprits)}" if verdict else "nothing"
    (server.folder / "dump").touch()
    time.sleep(1)
    traces = sorted(server.folder.glob("trace_*.json"))
    findings = traces[1:] and json.loads(stallscope("explain", "--json", *traces).stdout)["findings"]
    recorder = (
        f"shows {findings[0]['verdict']}"
        if findings
        else "shows nothing"
        if traces[1:]
        else f"{len(traces)} of 2 dumps"
    )
    return health, "not up yet" if name == "no_rendezvous" else str(generates.result()), watchdog, recorder, by_pid


def ask(server, route, seconds):
    try:
        return HTTP.get(f"{server.vllm_url}/{route}", timeout=seconds).status_code
    except httpx.TimeoutException:
        return "no answer"
    except httpx.TransportError:
        return "down"


def recover(server, name, rank):
    (server.folder / "struck").unlink()
    if name == "sigstop" or name in SIGNALLED:
        os.kill(by_name(server.diagnose())[SIGNALLED.get(name, f"rank{rank}")]["pid"], signal.SIGCONT)
    if name in ("lose_kv", "thrash"):
        server.cancel()
    if name == "lose_kv":  # the finding lasts until such a request is answered
        time.sleep(2)
        server.complete_in_background(tokens=4, kv_transfer_params={"lost": False}).text()
    if TRAINABLE in FAULTS[name].layouts:
        if name != "stuck_in_sync":
            server.trainer.tell(*(("meet", server.meeting) if "no_trainer" in name else ("send",)))
        server.held.answer()
        server.post("/wake_up").answer()


def score(folder, name, trials, chance):
    fault, results, told = FAULTS[name], [], None
    with contextlib.ExitStack() as stack:
        server = None
        for number in range(trials):
            # Every rank and layout gets its turn.
            rank = fault.ranks[number % len(fault.ranks)]
            if server is None or not fault.clears:
                stack.close()
                flags = (
                    fault.layouts[(number + 1) // 2 % len(fault.layouts)]
                    if not fault.clears
                    else chance.choice(fault.layouts)
                )
                server = start(stack, folder / f"{name}{number}", name, flags, rank)
            with open(server.folder / "lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                struck = strike(server, name, rank, chance)
                results.append(judge(server, name, rank, struck))
                if number == len(fault.ranks) - 1 and name not in WITHOUT_OTHERS:
                    told = others(server, name, struck)
            if fault.clears:
                recover(server, name, rank)
                server.status_becomes("unknown" if name == "ray_no_probe" else "healthy", 60)
    return results, told


def run(folder, seed, trials, names):
    chance, passed = random.Random(seed), True
    print(
        "| fault | verdict | right | median s | worst s | evidence s | /health | /health_generate "
        "| watchdog | Flight Recorder | `--pid` |"
    )
    print("|---" * 11 + "|", flush=True)
    for name in names or FAULTS:
        results, told = score(folder, name, trials, chance)
        seconds = [each.seconds for each in results]
        evidence = max((each.evidence_seconds or 0 for each in results), default=0)
        verdicts = ", ".join(sorted({each.finding["verdict"] for each in results}))
        right = f"{sum(each.is_right for each in results)}/{trials}"
        figures = f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}", f"{evidence:.2f}" if evidence else "-"
        print("|", " | ".join((FAULTS[name].title, verdicts, right, *figures, *(told or "-----"))), "|", flush=True)
        for each in results:
            limit = 1 if each.finding["confidence"] == "proved" else 10
            passed &= each.is_right and each.seconds <= limit and (each.evidence_seconds or 0) <= 3
            if not each.is_right:
                print("Wrong:", each.finding["culprits"], each.finding["summary"], flush=True)
    return passed
