"""Each kind of log in several releases, layouts and wordings."""

import bz2
import gzip
import json
import lzma

import pytest

from stallscope.probeless.explain import of_files
from tests.probeless.explaining import SAMPLES, run
from tests.support.log_forms import saved

HEALTHY, CANNOT_TELL = ("healthy",), ("unknown",)
SERVER, ENGINE = "APIServer", "EngineCore"


def line(process, time, text, level="INFO", module="x"):
    """`time` is the minutes and seconds after 10:00."""
    minutes, _, seconds = str(time).partition(":")
    clock = f"{10 + int(minutes) // 60}:{int(minutes) % 60:02}:{seconds or '00'}"
    prefix = f"({process} pid={sum(process.encode())}) " if process else ""
    return f"{prefix}{level} 03-04 {clock} [{module}.py:9] {text}\n"


def start(process=ENGINE, tp=2, pp=1, dp=1, version="0.24.0", time=0):
    sizes = f"tensor_parallel_size={tp}, pipeline_parallel_size={pp}, data_parallel_size={dp}"
    return line(process, time, f"Initializing a V1 LLM engine (v{version}) with config: model='m', {sizes}")


def statistics(time, tokens=9.5, running=1, waiting=0, usage=1.0, engine=0, process=SERVER):
    text = f"Engine {engine:03}: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {tokens} tokens/s, "
    return line(process, time, f"{text}Running: {running} reqs, Waiting: {waiting} reqs, GPU KV cache usage: {usage}%")


def rust(time, tokens, running, waiting):
    text = f"Avg prompt tput: 0.0 toks/s, Avg generation tput: {tokens} toks/s, Reqs Running: {running}, "
    return line("RustFrontend", time, f"{text}Waiting: {waiting}, GPU KV cache used: 1.0%").replace(".py", ".rs")


def notice(time, process=ENGINE, seconds=60):
    text = f"No available shared memory broadcast block found in {seconds} seconds. This typically happens when"
    return line(process, time, text, module="shm_broadcast")


def answer(route="POST /v1/completions", status=200):
    return f'INFO:     10.0.0.1:9 - "{route} HTTP/1.1" {status} OK\n'


def errors(process, time, *texts, module="core"):
    return "".join(line(process, time, text, "ERROR", module) for text in texts)


def frame(file, function):
    return f'  File "/lib/{file}.py", line 9, in {function}'


def waits_for_engines(time, process=SERVER, text="1 local, 0 remote core engine proc(s) to start."):
    return line(process, time, f"Waiting for {text}", "DEBUG")


def placement(time, seconds, process=ENGINE):
    return line(process, time, f"Waiting for creating a placement group of specs for {seconds} seconds. specs=[]")


def scrape(running, waiting, tokens, labels='{engine="0",model_name="m"}', usage=0.5, end=""):
    values = {"num_requests_running": running, "num_requests_waiting": waiting, "kv_cache_usage_perc": usage}
    values["generation_tokens_total"] = tokens
    return "".join(f"# TYPE vllm:{name} gauge\nvllm:{name}{labels} {value}{end}\n" for name, value in values.items())


def connecting(title, *inner):
    frames = (*inner, "__init__ (vllm/distributed/device_communicators/pynccl.py:9)")
    return f'Process {sum(title.encode())}: {title}\nThread 1 (active): "MainThread"\n' + "".join(
        f"    {f}\n" for f in frames
    )


def gather(prefix="[rank0]:", ranks=2):
    work = f"SeqNum=9, OpType=GATHER, NumelIn=8, NumelOut={8 * ranks}, Timeout(ms)=600000"
    return (
        f"{prefix}[E ProcessGroupNCCL.cpp:9] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL({work})\n"
    )


UP = "INFO:     Application startup complete.\n"
INITIALISED = line(ENGINE, 2, "init engine (profile, create kv cache, warmup model) took 9 s")
SERVING = start() + UP + statistics(5)
IDLE = SERVING + statistics("5:10", 0.0, 0)
HEALTH = answer("GET /health")
HEAD, FATAL = "Traceback (most recent call last):", "EngineCore encountered a fatal error."
IN_MODEL = frame("vllm/model_executor/layers/linear", "forward")
IN_RAY = (frame("ray/dag/compiled_dag_node", "_execute_until"), frame("ray/experimental/channel/common", "_read_list"))
DEAD = errors(SERVER, 9, "AsyncLLM output_handler failed.", "EngineDeadError: EngineCore encountered an issue.")
TRIGGERED = line(SERVER, 9, "[shutdown] API server: shutdown triggered")
ENGINE_SIGNAL = line(ENGINE, 9, "[shutdown] EngineCore: trigger received signal=SIGTERM")
ENGINE_EXITED = line(SERVER, 9, "[shutdown] MPClient: engine core exited unexpectedly; starting cleanup", "WARNING")
NCCL = line("Worker", 1, "vLLM is using nccl==2.28.9", module="pynccl")
IN_NCCL = "ncclCommInitRank (vllm/distributed/device_communicators/pynccl_wrapper.py:9)"
LOADED = line("Worker_TP0", 1, "Model loading took 9 GiB")
BAR = "Processed prompts: {}%|#| 1/4 [00:01<00:00]\n"
SCRIPT = start("EngineCore_DP0") + INITIALISED
STALLED_START = ("hung", "startup_stalled")


def died(name, process=SERVER):
    return errors(process, 9, f"Engine core proc {name} died unexpectedly, shutting down client.", module="core_client")


KINDS = {
    # A dead engine
    "a dead engine in 0.11": (SERVING + died("EngineCore_DP0") + DEAD, ("crashed", "rank_failed", "engine0")),
    "a dead engine without prefixes": (SERVING + died("EngineCore_1", ""), ("crashed", "rank_failed", "engine1")),
    "a dead engine in 0.26": (SERVING + ENGINE_EXITED + DEAD, ("crashed", "rank_failed", "engine0")),
    "a dead engine of several": (start(dp=2) + UP + ENGINE_EXITED, CANNOT_TELL),
    "a dead engine behind several API servers": (
        SERVING + "RuntimeError: Process EngineCore_DP1 (PID: 7) died with exit code -9\n",
        ("crashed", "rank_failed", "engine1"),
    ),
    "a script that exits": (SCRIPT + BAR.format(100) + died("EngineCore_DP0", ""), HEALTHY),
    "a script whose engine dies": (
        SCRIPT + BAR.format(25) + died("EngineCore_DP0", ""),
        ("crashed", "rank_failed", "engine0"),
    ),
    # Stops
    "a stop in 0.11": (IDLE + line(SERVER, 9, "Shutting down FastAPI HTTP server.") + DEAD, HEALTHY),
    "a stop in 0.20": (IDLE + line(ENGINE, 9, "Shutdown initiated (timeout=0)") + DEAD, HEALTHY),
    "a stop that the engine logs first": (IDLE + ENGINE_SIGNAL + ENGINE_EXITED + TRIGGERED + DEAD, HEALTHY),
    "Ctrl-C that ends a worker first": (
        IDLE + errors(ENGINE, 9, "Worker proc VllmWorker-1 died unexpectedly") + TRIGGERED,
        HEALTHY,
    ),
    "a signal to the engine alone": (IDLE + ENGINE_SIGNAL + ENGINE_EXITED + DEAD, CANNOT_TELL),
    "a hang that is then stopped": (SERVING + statistics("5:10", 0.0) + TRIGGERED + DEAD, CANNOT_TELL),
    "a stop long after the last statistics": (SERVING + TRIGGERED, CANNOT_TELL),
    "a prompt that quotes a stop": (
        SERVING + line(SERVER, "5:01", "Received request a: prompt: 'Shutting down FastAPI HTTP server'") + DEAD,
        CANNOT_TELL,
    ),
    "a prompt that quotes a crash": (
        line(SERVER, 1, f"Received request a: prompt: {(start() + died('EngineCore'))!r}") + statistics("1:05"),
        HEALTHY,
    ),
    # Tracebacks
    "a worker's traceback without its opening": (
        errors("Worker_PP1_TP1", 9, IN_MODEL, "torch.OutOfMemoryError: CUDA", module="multiproc_executor"),
        ("hung", "rank_failed", "rank3"),
    ),
    "the same in 0.8": (
        errors("VllmWorker rank=1", 9, IN_MODEL, "KeyError: 7", module="multiproc_executor"),
        ("hung", "rank_failed", "rank1"),
    ),
    "only its last line": (
        errors("Worker_TP1", 9, "RuntimeError: CUDA error", module="multiproc_executor"),
        ("hung", "rank_failed", "rank1"),
    ),
    "the same from torch": (f"[rank1]: {IN_MODEL}\n[rank1]: KeyError: 7\n", ("hung", "rank_failed", "rank1")),
    "the same from a victim": (
        errors("Worker_TP1", 9, IN_MODEL, "RuntimeError: Connection closed by peer", module="multiproc_executor"),
        CANNOT_TELL,
    ),
    "a traceback of one request in the engine": (
        SERVING
        + errors(ENGINE, "5:01", "Unexpected error pre-processing request a", HEAD, IN_MODEL, "ValueError: no")
        + statistics("5:10", 3.0, 0),
        HEALTHY,
    ),
    "a warning with a traceback": (
        start() + "".join(line("Worker_TP0", 1, text, "WARNING") for text in (HEAD, IN_MODEL, "ImportError: a")) + UP,
        HEALTHY,
    ),
    "an unknown error of a worker": (IDLE + errors("Worker_TP0", 9, "It broke", module="new"), CANNOT_TELL),
    "a kill by the kernel": (IDLE + "Killed\n", CANNOT_TELL),
    "an engine cut off in Ray's channel": (SERVING + errors(ENGINE, 9, FATAL, HEAD, *IN_RAY) + DEAD, CANNOT_TELL),
    "the same without a prefix": (errors("", 9, FATAL, HEAD, *IN_RAY) + statistics(12, 0.0), CANNOT_TELL),
    "an engine cut off after one frame": (
        errors(ENGINE, 9, FATAL, HEAD, frame("vllm/v1/engine/core", "step")),
        CANNOT_TELL,
    ),
    "an engine whose read from Ray times out": (
        SERVING + errors(ENGINE, 9, FATAL, *IN_RAY, "ray.exceptions.RayChannelTimeoutError: System error: Timed out"),
        ("hung", "rank_stalled"),
    ),
    "an engine whose Ray actor died": (
        errors(ENGINE, 9, FATAL, *IN_RAY, "ray.exceptions.ActorDiedError: a"),
        CANNOT_TELL,
    ),
    "an engine's own error": (
        SERVING + errors(ENGINE, 9, FATAL, frame("vllm/v1/core/sched/scheduler", "schedule"), "AssertionError"),
        ("crashed", "rank_failed", "engine0"),
    ),
    # Statistics
    "a long prefill": ("".join(statistics(minute, 0.0, usage=1.0 + minute) for minute in range(9)), CANNOT_TELL),
    "a long prefill at INFO": (
        SERVING + statistics(6, 0.0) + line(SERVER, 7, "Added request a.") + line(SERVER, 9, "Added request b."),
        CANNOT_TELL,
    ),
    "a prefill that stops": (
        "".join(statistics(minute, 0.0, usage=1.0 + min(minute, 3)) for minute in range(9)),
        ("hung", "engine_stalled", "engine0"),
    ),
    "no token where workers may be at fault": (
        SERVING + statistics(6, 0.0) + statistics(9, 0.0),
        ("hung", "engine_stalled"),
    ),
    "clients that give up": (SERVING + statistics(6, 0.0) + statistics(7, 0.0, 0), CANNOT_TELL),
    "a pause": (SERVING + answer("POST /pause") + statistics("5:10", 0.0) + statistics(9, 0.0), CANNOT_TELL),
    "one stuck engine of two": (
        "".join(statistics(minute) + statistics(minute, 0.0, 0, 3, engine=1) for minute in range(3)),
        ("hung", "engine_stalled", "engine1"),
    ),
    "the Rust front end, busy": (rust(1, 9.5, 2, 0), HEALTHY),
    "the Rust front end, stuck": (rust(1, 0.0, 0, 2) + rust(9, 0.0, 0, 5), ("hung", "engine_stalled", "engine0")),
    "statistics in an unknown form": (IDLE + line(SERVER, 9, "Avg prompt rate: 0, in flight: 7"), CANNOT_TELL),
    "a hung pod beside a healthy one": (
        "".join(f"[pod/a/v] {statistics(minute, 0.0, 0, 3)}[pod/b/v] {statistics(minute)}" for minute in range(3)),
        ("hung", "engine_stalled", "engine0"),
    ),
    "two short waits with answers between": (start() + UP + notice(5) + answer() + notice(30), CANNOT_TELL),
    "a worker's wait": (IDLE + notice(9, "Worker_TP0"), CANNOT_TELL),
    # Requests
    "standard error alone": (UP + "INFO:     Shutting down\n", CANNOT_TELL),
    "requests in a file of their own": ({"a.log": statistics(5), "b.log": answer() * 5}, CANNOT_TELL),
    "health checks alone": (HEALTH * 9, CANNOT_TELL),
    "streams that were accepted": (answer() * 9, CANNOT_TELL),
    "streams that no token follows": (IDLE + answer() * 3, CANNOT_TELL),
    "added requests that no token follows": (
        IDLE + line("", 9, "Added request a.") + waits_for_engines(12),
        CANNOT_TELL,
    ),
    "a failing health check": (IDLE + answer("GET /health", 503), CANNOT_TELL),
    "finished requests in V0": (line("", 1, "Added request a.") + line("", 9, "Finished request a."), HEALTHY),
    "up, by its list of models": (start() + INITIALISED + answer("GET /v1/models"), HEALTHY),
    "up, by its routes and an answer": (line("", 1, "Route: /health, Methods: GET") + answer(), HEALTHY),
    "a proxy's health check during start-up": (start() + HEALTH, CANNOT_TELL),
    "a script that has only loaded": (SCRIPT, CANNOT_TELL),
    "a script that is interrupted": (SCRIPT + BAR.format(100) + BAR.format(0) + "KeyboardInterrupt\n", CANNOT_TELL),
    # Metrics
    "scrapes without a token": (
        f"2028-03-04T10:00:00+01:00\n{scrape(0, 3, 7.5e6)}2028-03-04T10:09:00+01:00\n{scrape(0, 3, 7.5e6)}",
        ("hung", "engine_stalled", "engine0"),
    ),
    "the same over midnight, without labels": (
        f"# 23:58\n{scrape(2, 3, 7, '')}# 00:05\n{scrape(2, 9, 7, '')}",
        ("hung", "engine_stalled", "engine0"),
    ),
    "the same with Prometheus's times, newest first": (
        scrape(0, 3, 7, end=" 1800000900000") + scrape(0, 3, 7, end=" 1800000000000"),
        ("hung", "engine_stalled", "engine0"),
    ),
    "scrapes without times": (IDLE + scrape(0, 3, 7) + scrape(0, 9, 7), CANNOT_TELL),
    "scrapes with tokens": (f"10:00:00\n{scrape(2, 3, 7)}10:09:00\n{scrape(2, 3, 99)}", HEALTHY),
    "scrapes of a long prefill": (f"10:00:00\n{scrape(1, 0, 7)}10:09:00\n{scrape(1, 0, 7, usage=0.9)}", CANNOT_TELL),
    "scrapes of an idle server": (f"{IDLE}10:09:00\n{scrape(0, 0, 7)}10:19:00\n{scrape(0, 0, 7)}", HEALTHY),
    # Start-up
    "a placement group in V0": (placement(5, 310, "") + placement(10, 630, ""), STALLED_START),
    "a short wait for a placement group": (start() + placement(1, 70), CANNOT_TELL),
    "a placement group that comes": (start() + placement(10, 630) + LOADED.replace("10:01", "10:11"), CANNOT_TELL),
    "a placement group that never comes": (
        start()
        + errors(
            ENGINE,
            30,
            "EngineCore failed to start.",
            "ValueError: Cannot provide a placement group of a within 1800 seconds.",
        ),
        ("crashed", "startup_stalled"),
    ),
    "NCCL's start with its own debug lines": (
        start(pp=2) + NCCL + "n1:9:9 [0] NCCL INFO Connected all rings\n" + waits_for_engines(9),
        STALLED_START,
    ),
    "NCCL's start in 0.8": (
        start("")
        + NCCL.replace("Worker", "VllmWorker rank=0")
        + waits_for_engines(9, "", "1 core engine proc(s) to start: {0}"),
        STALLED_START,
    ),
    "NCCL's start until Ctrl-C": (start() + NCCL + line(SERVER, 20, "Received KeyboardInterrupt"), STALLED_START),
    "a minute in NCCL's start": (start() + NCCL + waits_for_engines(2), CANNOT_TELL),
    "a download after NCCL's start": (
        start() + NCCL + line("Worker_TP0", 1, "Starting to load model m...") + waits_for_engines(200),
        CANNOT_TELL,
    ),
    "a node that never comes": (
        "".join(
            waits_for_engines(minute, text="0 local, 2 remote core engine proc(s) to connect.") for minute in (1, 30)
        ),
        STALLED_START,
    ),
    "Ray's workers in NCCL's start": (
        start() + NCCL + "Sat 04 Mar 2028 10:32:00 AM UTC\n" + connecting("ray::RayWorkerWrapper", IN_NCCL),
        STALLED_START,
    ),
    "ranks in NCCL's first all-reduce": (
        start(dp=2)
        + NCCL
        + waits_for_engines(9)
        + connecting("VLLM::Worker_DP1_TP0", "synchronize (torch/cuda/streams.py:9)"),
        STALLED_START,
    ),
    "a V0 worker twice in NCCL's start": (connecting("python -c spawn_main", IN_NCCL) * 2, STALLED_START),
    "NCCL's start, by the reporter's word": (
        "After 25 minutes:\n" + connecting("VLLM::Worker", IN_NCCL),
        STALLED_START,
    ),
    "one dump in NCCL's start": (connecting("VLLM::Worker", IN_NCCL), CANNOT_TELL),
    "a date from before the log": (
        "Sat Mar  4 09:50:00 UTC 2028\n" + start() + NCCL + connecting("VLLM::Worker", IN_NCCL),
        CANNOT_TELL,
    ),
    "hours of notices in 0.11": (
        start("EngineCore_DP0") + notice(5, "EngineCore_DP0") + notice(99, "EngineCore_DP0"),
        STALLED_START,
    ),
    "hours of notices with progress between": (
        start() + notice(5) + line("Worker_TP0", 60, "Compiling a graph") + notice(99),
        CANNOT_TELL,
    ),
    "hours of notices beside a progress bar": (start() + notice(5) + "Capturing: 40%|#|\n" + notice(99), CANNOT_TELL),
    "hours of notices that end": (start() + notice(5) + notice(99) + UP + statistics(101), HEALTHY),
    "hours of notices and nothing else": (notice(5) + notice(99), ("hung", "rank_stalled")),
}


def explained(folder, text):
    return of_files(list(map(str, saved(folder, text if isinstance(text, dict) else {"v.log": text}))))


def gist(diagnosis):
    return diagnosis.status, *(part for cause in diagnosis.findings for part in (cause.verdict, *cause.culprits))


@pytest.mark.parametrize("kind", KINDS)
def test_kind(tmp_path, kind):
    assert gist(explained(tmp_path, KINDS[kind][0])) == KINDS[kind][1]


@pytest.mark.parametrize(
    "text",
    [
        "I run vLLM 0.8.4 with a Medusa head and tensor parallel size 2.\n" + gather(),
        "We use Medusa heads.\n" + gather(),
        "vllm v0.7.3, medusa, on four GPUs\n" + gather(ranks=4),
        "Medusa works with tp=1, and hangs with tp=2 (vllm==0.6.3.post1).\n" + gather(""),
        "vllm                0.9.2\nSPEC = 'a/llama-medusa'\nLLM(speculative_model=SPEC)\n" + gather(),
    ],
)
def test_a_medusa_launch_in_prose_is_named(tmp_path, text):
    assert explained(tmp_path, text).findings[0].known_bug == "medusa-tp"


@pytest.mark.parametrize("prose", ["vLLM 0.8.4 without Medusa", "vLLM 0.8.4 with EAGLE", "vLLM 0.11.0 with Medusa"])
def test_other_launches_are_not(tmp_path, prose):
    assert explained(tmp_path, f"{prose}\n{gather()}").findings[0].known_bug is None


def test_only_times_that_the_text_shows_are_told(tmp_path):
    timeout = errors(ENGINE, 6, "TimeoutError: RPC call to execute_model timed out.")
    notices = notice(6, seconds=30) + notice(13, seconds=30)

    assert not any(map(str.isdigit, explained(tmp_path, SERVING + timeout).findings[0].summary.replace("engine0", "")))
    assert "waited 7 min" in explained(tmp_path, SERVING + notices).findings[0].summary


@pytest.mark.parametrize("beginning", ["", start()])
def test_a_failed_start_is_not_serving(tmp_path, beginning):
    failure = errors("Worker_TP1", 1, "WorkerProc failed to start.", "KeyError: 7", module="multiproc_executor")

    [deployment] = explained(tmp_path, beginning + failure).deployments

    assert (deployment.status, deployment.phase) == ("crashed", "loading")


def test_too_many_processes_are_noted_and_never_healthy(tmp_path):
    workers = "".join(f"(RayWorkerWrapper pid={pid}) INFO 03-04 10:01:00 [x.py:9] Here\n" for pid in range(1, 5000))

    diagnosis = explained(tmp_path, workers + UP + statistics(5))

    assert diagnosis.status == "unknown"
    assert "more than 4096 processes" in diagnosis.blind_spots[0]


def test_a_hung_log_beside_a_later_healthy_one(tmp_path):
    logs = {"a.log": SERVING + statistics(6, 0.0), "b.log": statistics(30)}

    assert gist(explained(tmp_path, logs)) == CANNOT_TELL


def test_a_wait_that_ends_in_the_next_rotated_file(tmp_path):
    assert gist(explained(tmp_path, {"v.log": statistics(30), "v.log.1": SERVING + notice(6) + notice(15)})) == HEALTHY


def test_a_worker_on_a_host_in_another_time_zone(tmp_path):
    failure = errors("RayWorkerWrapper", 6, "Error executing method a", "KeyError: 7").replace(") ", ", ip=10.0.0.2) ")

    diagnosis = explained(tmp_path, SERVING + statistics("5:50") + failure.replace(" 10:", " 02:"))

    assert [finding.verdict for finding in diagnosis.findings] == ["rank_failed"]
    assert "earlier_start" not in [spot.code for spot in diagnosis.blind_spot_details]


def test_vllms_own_json_format(tmp_path):
    fields = {"asctime": "2028-03-04 10:00:00,100", "levelname": "ERROR", "processName": "Worker_TP1", "process": 7}
    record = {**fields, "message": "WorkerProc hit an exception.", "exc_info": f"{HEAD}\n{IN_MODEL}\nKeyError: 7"}

    assert gist(explained(tmp_path, f"{json.dumps(record)}\n" * 2)) == ("hung", "rank_failed", "rank1")


def test_a_prompt_is_never_quoted(tmp_path):
    requests = [line(SERVER, minute, "Received request a: prompt: 'SECRET'") for minute in (9, 12)]

    diagnosis = explained(tmp_path, IDLE + "".join(requests))

    assert "Received request a" in diagnosis.quotes[-1].text
    assert "SECRET" not in str(diagnosis)


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, bytes])
def test_compression_is_known_by_content(tmp_path, pack):
    (tmp_path / "v.log.gz").write_bytes(pack(IDLE.encode()))

    assert run(tmp_path / "v.log.gz").exit_code == 0


def test_the_report_that_stallscope_writes_into_vllms_log(tmp_path):
    report = run(*sorted((SAMPLES / "cases" / "captured-medusa-0.6.3").glob("*.txt"))).stdout
    logged = errors(SERVER, 9, *(f"stallscope: {text}" for text in report.splitlines()), module="from_sidecar")

    [finding] = explained(tmp_path, IDLE + logged).findings

    assert (finding.verdict, finding.culprits, finding.known_bug) == ("collective_mismatch", ("rank0",), "medusa-tp")
    assert finding.summary.startswith("rank0 is in a gather")
    assert explained(tmp_path, IDLE + logged + statistics(12)).status == "healthy"
