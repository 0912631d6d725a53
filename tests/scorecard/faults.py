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

from tests.processes import HTTP, by_name, has_evidence, stallscope, until
from tests.vllm.servers import DP, LOST_KV, TP, TP_ASYNC, Server

WATCHED_SECONDS = 10


class Fault(NamedTuple):
    title: str
    verdicts: tuple
    culprit: str = "rank{}"
    ranks: tuple = (0, 1)
    layouts: tuple = (TP, TP_ASYNC)
    clears: bool = False


MISMATCH, STALLED = ("collective_mismatch",), ("rank_stalled",)
FRONT_END, ENGINE = ("frontend_stalled",), ("engine_stalled",)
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
}
SIGNALLED = {"stop_server": "frontend0", "stop_coordinator": "coordinator0"}
AT_ONCE = ("admit_nothing", "block_loop", "block_input", "thrash")


class Trial(NamedTuple):
    finding: dict
    is_right: bool
    seconds: float
    evidence_seconds: float | None


def start(folder, name, flags, rank):
    folder.mkdir(parents=True)
    (folder / "lock").touch()
    if name == "no_rendezvous":
        (folder / "order").write_text(json.dumps({"fault": name, "rank": rank, "after": 0}))
    # With the same patience as stallscope's, which is far less than its default.
    watchdog = ["--watchdog-config", json.dumps({"timeout": 5, "check_interval": 1, "dump_dir": str(folder)})]
    model, variables = "moe" if "-dp" in flags else "llama", {"TORCH_FR_BUFFER_SIZE": "2000"}
    return Server(folder, [*flags, *watchdog], model, variables=variables, faults=True, waits=name != "no_rendezvous")


def strike(server, name, rank, chance):
    if name == "no_rendezvous":
        return until((server.folder / "struck").exists, 120) and server.struck()
    replica = 1 - rank if name == "skip_dummy_step" else None
    server.complete(replica=replica)
    server.await_idle()
    if name in SIGNALLED or name == "lose_kv":
        (server.folder / "struck").write_text(str(time.time()))
        if name in SIGNALLED:
            os.kill(by_name(server.diagnose())[SIGNALLED[name]]["pid"], signal.SIGSTOP)
        server.complete_in_background("w9 " * 40, **({} if name in SIGNALLED else {"kv_transfer_params": {"lost": 1}}))
        return server.struck()
    server.order(name, rank, after=0 if name in AT_ONCE else chance.randint(2, 60))
    server.complete_in_background("w9 " * 40 if name == "thrash" else "w5 w6 w7", tokens=150, replica=replica)
    return server.struck()


def judge(server, name, rank, struck):
    fault, finding = FAULTS[name], server.first_finding(60)
    seconds, evidence_seconds = time.time() - struck, None
    if name.startswith("skip"):
        server.diagnosis_when(has_evidence)
        evidence_seconds = time.time() - struck
    is_right = finding["verdict"] in fault.verdicts and finding["culprits"] == [fault.culprit.format(rank)]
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
    if server.process.poll() is None and name not in ("wrong_size", "sigkill"):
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
                server = stack.enter_context(start(folder / f"{name}{number}", name, flags, rank))
            with open(server.folder / "lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                struck = strike(server, name, rank, chance)
                results.append(judge(server, name, rank, struck))
                if number == len(fault.ranks) - 1:
                    told = others(server, name, struck)
            if fault.clears:
                recover(server, name, rank)
                server.status_becomes("healthy", 60)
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
