"""The lines that vLLM logs, as far as they say anything of a hang."""

import re

# Its life
START = re.compile(r"Initializing an? (V1 |V0 )?LLM engine \(v([\w.+]{1,60})\)|API server version|non-default args")
READY = re.compile(r"Application startup complete|init engine \(profile|Added request")
KV_CACHE = re.compile(
    r"KV cache size: ([\d,]{1,15}) tokens|Maximum concurrency for ([\d,]{1,15}) tokens per request: (\d{1,9}\.\d\d)x"
)
REQUEST_WORD = '"POST /v1/'
REQUEST = re.compile(r'"POST /v1/(?:chat/completions|completions|responses|messages)\S{0,200} HTTP/[\d.]{1,4}" (\d{3})')
NCCL_START = "vLLM is using nccl"
AWAITS_ENGINES = "core engine proc(s) to"
ENGINE_IS_DEAD = "EngineDeadError"
EXIT = re.compile(r"exited with code [1-9]|Engine core initialization failed|Main process exited, code=")
FAILED_START = "failed to start"
QUEUE_WORKER = "WorkerProc"
OTHER_ENGINES = {
    **dict.fromkeys(
        ("#running-req", "fired up and ready to roll", "Scheduler watchdog timeout", "sglang/srt/"), "SGLang"
    ),
    **dict.fromkeys(("[TensorRT-LLM]", "[TRT-LLM]"), "TensorRT-LLM"),
    "text_generation_launcher": "Text Generation Inference",
    " - lmdeploy - ": "LMDeploy",
}
# What people write around a log.
QUOTED_VERSION = re.compile(r"(?:vLLM Version {0,40}: *|\bvllm==|vllm-openai:v)(\d{1,3}\.\d{1,3}\.\d{1,3}[\w.+]{0,40})")
QUOTED_CONFIG = (
    "vLLM Version",
    "vllm==",
    "vllm-openai:",
    "parallel_size",
    "parallel-size",
    "vllm serve",
    "specula",
    'method"',
)
STOP = re.compile(r"INFO: +Shutting down|Received SIG(?:TERM|INT)|KeyboardInterrupt|Received Signals\.SIG(?:TERM|INT)")
OWN_RANK = re.compile(r"world_size=\d+ rank=(\d{1,6}) local_rank|rank (\d{1,6}) in world size \d+ is assigned")
STATISTICS = re.compile(
    r"(?:Engine (\d{1,4}): +)?Avg prompt throughput: +([\d.]+) tokens/s, +"
    r"Avg generation throughput: +([\d.]+) tokens/s, +Running: +(\d{1,9}) reqs,(?: +Swapped: +\d+ reqs,)? +"
    r"(?:Waiting|Pending): +(\d{1,9}) reqs(?:, +Deferred: +(\d{1,9}))?"
)
STATISTICS_WORD = "Avg prompt throughput"
REPEATED_CONFIG = re.compile(r"LLM engine \(v([\w.+]{1,60})\) with config")  # it says this again as it fails
SERVER_IS_UP = "startup complete"
REQUEST_ADDED = "Added request"
NO_NEW_TOKENS = "generation throughput: 0.0 "
FALLS_ASLEEP = "fall asleep"
WAKES_UP = "to wake up"
V0_SPECULATION = "SpecDecodeWorker with proposer"
V0_MEDUSA = "Medusa"

# Waits and dumps
QUEUE_NOTICE = ("No available ", "block found")
"""Both are in the line that a process logs for each minute that it waits on a queue."""
QUEUE_NOTICE_SECONDS = 60
V0_QUEUE_NOTICE = "No available block"
SCHEDULER_DUMP = "SchedulerOutput("
STACK_DUMP = "Call stack dump #"
STACK_DUMP_AT_SHUTDOWN = "due to shutdown"
STACK_DUMP_FILE = re.compile(r"VLLM_STACK_DUMP_for_(\w+?)_(\d{1,9})\b")

# Endings
TRACEBACK_OPENERS = (
    "WorkerProc hit an exception",
    "WorkerProc failed to start",
    "EngineCore encountered a fatal",
    "EngineCore failed to start",
    "Exception in worker",
    "Error executing method",
)
RPC_TIMEOUT = "RPC call"
TIMEOUT = re.compile(
    r"RPC call to \w+ timed out|Engine iteration timed out|Timed out (?:waiting|after) \S|client socket has timed out"
)
ANY_TIMEOUT = re.compile(r"(?i)time[ds]?[ _-]?out")
ERRORS_OF_CODE = ("TypeError", "AttributeError", "ValueError", "KeyError", "NameError", "AssertionError")
"""These may mention a timeout, and are none."""
RPC_TIMEOUT_SECONDS = 300
RENDEZVOUS = re.compile(r"waiting for clients|client socket has timed out|engine core processes to start")
LOST_PEER = re.compile(r"Connection (?:closed|reset) by peer|remote process exited|Broken pipe")
FOLLOWS = re.compile(
    r"RuntimeError: cancelled|TimeoutError|Worker failed with error|EngineDeadError|Executor failed|"
    r"initialization failed|KeyboardInterrupt|SystemExit|worker died"
)
DEATHS = (
    re.compile(r"Worker proc VllmWorker-(?P<local>\d{1,6}) died unexpectedly"),
    re.compile(r"Engine core proc (?P<title>\w+) died unexpectedly"),
    re.compile(r"Worker (?P<title>\w+) pid (?P<pid>\d{1,9}) died, exit code: (?!-15\b|0\b)"),
    re.compile(r"RayWorkerProc rank=\[(?P<rank>\d{1,6})"),
    re.compile(r"failed \(exitcode: -(?!15\b)\d+\) local_rank: (?P<rank>\d{1,6})"),
)

TRIGGERS = (
    *("LLM engine (v", "API server version", "non-default args", "SpecDecodeWorker with", SERVER_IS_UP),
    *("init engine (", "Maximum concurrency", "weights took", QUEUE_NOTICE[0], SCHEDULER_DUMP, STACK_DUMP),
    *("Shutting down", "Received S", FALLS_ASLEEP, WAKES_UP),
    *(*TRACEBACK_OPENERS, " died", "xitcode", "imed out", " by peer"),
    *("KV cache size", NCCL_START, AWAITS_ENGINES, ENGINE_IS_DEAD, "exited", "initialization failed"),
    *(*OTHER_ENGINES, *QUOTED_CONFIG),
)
"""A line is read only if it holds one of these, or statistics, or a frame. Add one for each new pattern above."""
