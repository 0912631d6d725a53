"""Other kinds of input than the cases have."""

import contextlib
import gzip
import io
import json
import pickle
import sys
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.probeless.text import files, inputs
from tests.probeless.explaining import (
    CASES,
    IN_ALL_REDUCE,
    IN_STEP,
    ON_LOCK,
    SAMPLES,
    dump,
    explain,
    files_of,
    gist,
    run,
    timeout,
)
from tests.support.processes import Job, by_name
from tests.support.sidecars import SteppedSidecar, with_wrong_dtype

START = (
    "(EngineCore pid=9) INFO 03-04 10:00:00 [core.py:1] Initializing a V1 LLM engine (v0.20.1) with config: "
    "model='m', speculative_config=None, tensor_parallel_size=4, pipeline_parallel_size=1, data_parallel_size=1\n"
    "INFO:     Application startup complete.\n"
)
DIED = "(EngineCore pid=9) ERROR 03-04 10:21:15 [x.py:1] Worker proc VllmWorker-0 died unexpectedly (exit code: -6)\n"
ON_GPU = "    synchronize (torch/cuda/streams.py:9)\n" + IN_STEP


def statistics(minute, tokens, running):
    return (
        f"INFO 03-04 10:{minute}:00 [loggers.py:1] Engine 000: Avg prompt throughput: 0.0 tokens/s, "
        f"Avg generation throughput: {tokens} tokens/s, Running: {running} reqs, Waiting: 0 reqs\n"
    )


NOTICE = (
    "(EngineCore pid=9) INFO 03-04 10:12:00 [shm.py:1] No available shared memory broadcast block found in 60 seconds\n"
)
RPC_TIMEOUT = "(EngineCore pid=9) ERROR 03-04 10:16:00 [core.py:1] TimeoutError: RPC call to sample_tokens timed out.\n"
EVERY_RANK = [f"rank{rank}" for rank in range(4)]


def answered(minute, status=200):
    return f'Mar 04 {minute}:00 a: INFO:     127.0.0.1:9 - "POST /v1/completions HTTP/1.1" {status} OK\n'


def raised(rank, error, file="v1/worker/gpu_worker", function="execute_model"):
    lines = ("WorkerProc hit an exception.", f'  File "/x/vllm/{file}.py", line 1, in {function}', error)
    return "".join(f"(Worker_TP{rank} pid=2{rank}) ERROR 03-04 10:20:00 [e.py:1] {line}\n" for line in lines)


def suspected(verdict, *culprits):
    return verdict, "suspected", list(culprits), None


def proved(*culprits):
    return "collective_mismatch", "proved", list(culprits), None


KINDS = {
    "watchdogs with another operation": (
        START + timeout(0) + timeout(1) + timeout(2, "_ALLGATHER_BASE") + timeout(3) + DIED,
        proved("rank2"),
    ),
    "watchdogs with another size": (timeout(0) + timeout(1, size=16) + timeout(2) + timeout(3), proved("rank1")),
    "one rank without a watchdog line": (
        START + timeout(0) + timeout(1) + timeout(3) + DIED,
        suspected("rank_stalled", "rank2"),
    ),
    "the same where Ray merges lines": (
        START + timeout(0) + timeout(1).strip() + " [repeated 2x across cluster]\n",
        suspected("rank_stalled"),
    ),
    "every rank in one gather": (
        START + "".join(timeout(r, "GATHER") for r in range(4)),
        suspected("device_stalled", *EVERY_RANK),
    ),
    "a crash that the watchdog reports": (
        START
        + "[rank2]:[E ProcessGroupNCCL.cpp:1] [PG 3 Rank 2] Process group watchdog thread terminated with exception: "
        "CUDA error: an illegal memory access was encountered\n" + timeout(0),
        suspected("rank_failed", "rank2"),
    ),
    "fingerprints": (
        "Detected mismatch between collectives on ranks. Rank 2 is running collective: CollectiveFingerPrint("
        "SequenceNumber=9, OpType=BROADCAST, TensorShape=[8]), but Rank 0 is running collective: "
        "CollectiveFingerPrint(SequenceNumber=9, OpType=ALLREDUCE, TensorShape=[8])",
        proved("rank0", "rank2"),
    ),
    "gloo's abort alone": (
        "  what():  [enforce fail at pair.cc:454] op.preamble.length <= op.nbytes. 8 vs 4",
        proved(),
    ),
    "a rendezvous that times out": (
        "[rank0]: Traceback (most recent call last):\n[rank0]: torch.distributed.DistStoreError: Timed out after 601 "
        "seconds waiting for clients. 3/4 clients joined.",
        suspected("startup_stalled"),
    ),
    "a death and nothing else": (DIED, suspected("rank_failed", "rank0")),
    "an RPC timeout alone": (START + NOTICE + RPC_TIMEOUT, suspected("rank_stalled")),
    "one zero line and then silence": (START + statistics(10, 9.5, 1) + statistics(11, 0.0, 1), 3),
    "a pause that ends": (START + statistics(11, 0.0, 1) + NOTICE + statistics(13, 9.5, 1), 0),
    "idle workers at DEBUG level": (START + NOTICE.replace("EngineCore", "Worker_TP0") + statistics(13, 0.0, 0), 0),
    "an ordinary stop": (START + "INFO:     Shutting down\n" + DIED, 0),
    "a bad request": (
        START + "(APIServer pid=1) ERROR [x.py:1] Traceback (most recent call last):\nValueError: long",
        0,
    ),
    "one dump of a busy server": (dump(IN_ALL_REDUCE, ON_LOCK), 3),
    "two dumps of a busy GPU server": (dump(ON_GPU, ON_GPU) * 2, 3),
    "the same with the engine kept waiting": (
        START + NOTICE + dump(*[ON_GPU] * 4),
        suspected("device_stalled", *EVERY_RANK),
    ),
    "two dumps that differ": (
        dump(IN_ALL_REDUCE, ON_LOCK) + dump(ON_LOCK.replace(":9", ":8"), ON_GPU.replace(":9", ":8")),
        0,
    ),
    "trimmed dumps": (
        (f"rank 0:\n{IN_ALL_REDUCE}\nTP1\n{ON_LOCK}\n".replace("(", " ").replace(")", "  <-- here")) * 2,
        suspected("rank_stalled", "rank1"),
    ),
    "one notice while serving": (START + NOTICE, 3),
    "notices for minutes while serving": (START + NOTICE + NOTICE.replace(":12:", ":17:"), suspected("rank_stalled")),
    "the same in start-up": (START.partition("INFO:  ")[0] + NOTICE + NOTICE.replace(":12:", ":37:"), 3),
    "notices over the year's end": (
        START + NOTICE.replace("03-04 10:12", "12-31 23:58") + NOTICE.replace("03-04 10:12", "01-01 00:04"),
        suspected("rank_stalled"),
    ),
    **{
        f"two minutes from {day} to March": (
            START.replace("03-04", "02-27")
            + NOTICE.replace("03-04 10:12", f"{day} 23:59")
            + NOTICE.replace("03-04 10:12", "03-01 00:00"),
            3,
        )
        for day in ("02-28", "02-29")
    },
    "the last rank without a watchdog line": (timeout(0) + timeout(1) + timeout(2), suspected("rank_stalled")),
    "an engine that is ready behind an API server that is not": (
        "(APIServer pid=1) INFO 03-04 09:59:00 [a.py:1] vLLM API server version 0.20.1\n"
        + START.partition("INFO:  ")[0]
        + "(EngineCore pid=9) INFO 03-04 10:02:00 [core.py:1] init engine (profile, create kv cache) took 9 s\n",
        3,
    ),
    "errors after the last tokens": (START + statistics(10, 9.5, 1) + answered("10:12", 500), 3),
    "an error that later answers follow": (START + answered("10:12", 500) + answered("10:13"), 0),
    "requests long after zero tokens": (
        f"Mar 04 10:11:00 a: {statistics(11, 0.0, 1)}{answered('10:15')}{answered('10:25')}",
        suspected("engine_stalled", "engine0"),
    ),
    "one request long after zero tokens": (f"Mar 04 10:11:00 a: {statistics(11, 0.0, 1)}{answered('10:25')}", 3),
    "an error that mentions a timeout": (
        raised(0, "TypeError: wait() got no 'timeout'"),
        suspected("rank_failed", "rank0"),
    ),
    "an error that is a timeout": (raised(0, "RuntimeError: NVSHMEM wait timed-out"), suspected("rank_stalled")),
    "a cut traceback of a rank in a collective": (raised(0, "", "distributed/parallel_state", "all_reduce"), 3),
    "an error on a rank that does not reply": (
        START + raised(1, "IndexError: 7"),
        ("rank_failed", "suspected", ["rank1"], "worker-error-unreported"),
    ),
    "another engine": ("[TensorRT-LLM][INFO] Loaded engine\nINFO:     Application startup complete.\n", 3),
    "prose": ("My server hangs.\nIs it rank 3?", 3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kind(tmp_path, kind):
    (tmp_path / "input").write_text(KINDS[kind][0])

    assert gist(tmp_path / "input") == KINDS[kind][1]


def test_equal_numbers_in_two_groups_are_no_mismatch(tmp_path):
    (tmp_path / "log").write_text(timeout(0, group="3") + timeout(1, "BROADCAST", group="5"))

    assert "collective_mismatch" not in str(gist(tmp_path / "log"))


def test_the_scheduler_output_comes_in_fields():
    _, diagnosis = explain(*files_of(SAMPLES / "cases" / "captured-skipped-all-reduce"))

    output, request = by_name(diagnosis)["engine0"]["scheduler_output"], "cmpl-853fce95934ec1b6-0-be8b782c"
    assert (output["total_num_scheduled_tokens"], output["num_scheduled_tokens"]) == (1, {request: 1})
    assert output["num_computed_tokens"] == {request: 48}


def test_an_older_scheduler_output_on_the_next_line_leaves_its_token_ids_out():
    log = (
        "ERROR 06-01 01:01:01 [dump_input.py:1] Dumping scheduler output for model execution:\n"
        "ERROR 06-01 01:01:01 [dump_input.py:1] SchedulerOutput(scheduled_new_reqs=[NewRequestData(req_id=a,"
        "prompt_token_ids_len=9,num_computed_tokens=0)], scheduled_cached_reqs=[CachedRequestData(req_id='b', "
        "new_token_ids=[31337], num_computed_tokens=5)], num_scheduled_tokens={a: 9, b: 1}, "
        "total_num_scheduled_tokens=10, scheduled_spec_decode_tokens={b: [31337, 31337]}, finished_req_ids=[])\n"
    )

    answer = run("--json", "-", input=log).stdout

    [engine] = json.loads(answer)["processes"]
    assert engine["scheduler_output"] == {
        "total_num_scheduled_tokens": 10,
        "num_requests": 2,
        "num_scheduled_tokens": {"a": 9, "b": 1},
        "scheduled_new_reqs": [{"req_id": "a", "prompt_token_ids_len": 9, "num_computed_tokens": 0}],
        "num_computed_tokens": {"b": 5},
        "num_spec_decode_tokens": {"b": 2},
        "finished_req_ids": [],
    }
    assert "31337" not in answer


def test_a_native_and_a_json_dump_together():
    status, diagnosis = explain(SAMPLES / "py-spy-native.txt", SAMPLES / "py-spy-dump.json")

    assert (status, [(each["name"], each["activity"]) for each in diagnosis["processes"]]) == (
        3,
        [("rank0", "is in an all-reduce of group tp"), ("rank1", "is waiting for the engine's next RPC")],
    )


def test_vllms_own_dumps(tmp_path):
    for rank, function in enumerate(("all_reduce", "all_gather")):
        frames = (("v1/executor/multiproc_executor", "worker_busy_loop"), ("distributed/parallel_state", function))
        lines = "".join(f'  File "/x/vllm/{file}.py", line 1, in {name}\n    code()\n' for file, name in frames)
        head = ">>> Call stack dump #1 at Thu Oct  1 10:00:00 2026 due to feed timeout\n\n--- (Main)thread 14 ---\n"
        (tmp_path / f"VLLM_STACK_DUMP_for_Worker_TP{rank}_4{rank}.log").write_text(head + lines)

    assert gist(*files_of(tmp_path)) == suspected("collective_mismatch", "rank0", "rank1")
    assert gist(SAMPLES / "vllm-0.35-watchdog-dump.log") == 3


FLIGHT = """
import os, sys, time, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
dist.all_reduce(torch.ones(4))
open(f"agree_{rank}.json", "wb").write(torch._C._distributed_c10d._dump_fr_trace_json())
dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]))
open(f"differ_{rank}.json", "wb").write(torch._C._distributed_c10d._dump_fr_trace_json())
"""


@pytest.mark.slow
def test_real_flight_recorder_dumps(tmp_path):
    env = {"TORCH_FR_BUFFER_SIZE": "100", "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        for job in [stack.enter_context(Job([sys.executable, "-c", FLIGHT, r], tmp_path / "log", env)) for r in (0, 1)]:
            job.wait()

    assert gist(*tmp_path.glob("agree*")) == 3
    assert gist(*tmp_path.glob("differ*")) == proved("rank0", "rank1")
    assert "4 x Int" in explain(*tmp_path.glob("differ*"))[1]["findings"][0]["summary"]


def test_a_bundle_an_incident_folder_and_a_saved_diagnosis(a_job, tmp_path):
    sidecar = SteppedSidecar(with_wrong_dtype(a_job(tp=2)))
    diagnosis = sidecar.step()
    incident = diagnosis["findings"][0]["incident"]
    (tmp_path / "bundle.tar.gz").write_bytes(sidecar.http.get(f"/incidents/{incident}/bundle").content)
    (tmp_path / "saved.json").write_text(json.dumps(diagnosis, indent=2), "utf-16")
    stored = json.loads((sidecar.state / incident / "incident.json").read_text())
    for name, content in (("sorted-incident.json", stored), ("sorted-diagnosis.json", diagnosis)):
        (tmp_path / name).write_text(json.dumps(content, indent=2, sort_keys=True))

    for file in (tmp_path / "bundle.tar.gz", sidecar.state / incident, *tmp_path.glob("*.json")):
        status, explained = explain(file)
        assert (status, explained["findings"]) == (1, diagnosis["findings"])


THREAD = json.loads((SAMPLES / "py-spy-dump.json").read_text())[0] | {"frames": []}


def test_where_it_cannot_tell_it_says_what_it_saw():
    cases = ("written-sglang-watchdog", "written-stuck-after-kv-sizing", "written-engine-traceback-cut")

    told = [explain(*files_of(SAMPLES / "cases" / case))[1]["blind_spots"][0] for case in cases]

    assert told[0].endswith("It is a log of SGLang.")
    assert told[1].endswith("vLLM 0.22.1 started, and has not served.")
    assert told[2].endswith("engine0 is not running, after an error.")


def archive(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for number in range(members):
            tar.addfile(tarfile.TarInfo(f"../{number}"))
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (lambda: b" \n", "is empty"),
        (lambda: bytes(range(256)) * 9, "is binary"),
        (lambda: pickle.dumps({"entries": []}), "is a pickle"),
        (lambda: b"PK\x03\x04 logs", "packed with zip"),
        (lambda: b"\x1f\x8b no gzip", "is damaged"),
        (lambda: gzip.compress(b"x" * 2 * files.MAX_LINE), "line of more than 8 MB"),
        (lambda: archive(inputs.MAX_MEMBERS + 1), "more than 256 files"),
        (lambda: b'{"version": "2.4", "entries": [{"process', "cut short"),
        (lambda: START.replace("size=1", "size=9999").encode(), "the parallel sizes make"),
        (lambda: json.dumps([{**THREAD, "pid": pid} for pid in range(5000)]).encode(), "more than 4096 processes"),
        (lambda: json.dumps({"entries": [{"input_sizes": [[9] * 5000]}]}).encode(), "no tensor has"),
        (lambda: b'{"version": "2.4", "entries": []}', "Rename it to end in the rank"),
    ],
)
def test_bad_input_gets_a_clear_message(tmp_path, content, words):
    if content:
        (tmp_path / "input").write_bytes(content())

    done = run(tmp_path / "input")

    assert (done.exit_code, words in done.stderr) == (2, True)


def test_quoted_lines_cannot_steer_a_terminal():
    assert "\x1b" not in run("-", input=DIED.strip() + "\x1b]0;title\x07\n").stdout


LINES = sorted({line for case in CASES for file in files_of(case) for line in file.read_text().splitlines()})
LINES += [line for text, _ in KINDS.values() for line in text.splitlines()] * 2


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.sampled_from(LINES), st.integers(0, 400), st.sampled_from(["", "0", "9" * 12, "\n", "é"])),
        max_size=40,
    )
)
def test_no_mixture_of_damaged_lines_crashes_it(damaged):
    log = "log\n" + "\n".join(line[:at] + insert + line[at:] for line, at, insert in damaged)

    done = run("-", input=log)

    assert done.exit_code in (0, 1, 3) or "the parallel sizes make" in done.stderr


def test_a_log_that_names_no_worker_still_gives_its_release_and_its_bugs(tmp_path):
    tight = "(EngineCore pid=9) INFO 03-04 10:00:01 [x.py:1] Maximum concurrency for 1,024 tokens per request: 1.00x\n"
    served = 'INFO:     127.0.0.1:48338 - "POST /v1/completions HTTP/1.1" 200 OK\n'
    first, last = START.replace("size=4", "size=1").splitlines(keepends=True)
    (tmp_path / "log").write_text(first + tight + last + served)

    [deployment] = explain(tmp_path / "log")[1]["deployments"]

    assert (deployment["status"], deployment["phase"], deployment["versions"]) == (
        "healthy",
        "serving",
        {"vllm": "0.20.1"},
    )
    assert {each["id"]: each["exposure"] for each in deployment["known_bugs"]}["kv-null-block"] == "exposed"
