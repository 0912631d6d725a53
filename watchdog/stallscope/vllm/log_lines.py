"""The lines that vLLM and its libraries log, as far as they say anything of a hang."""

import re

PATTERNS: list["LogPattern"] = []


class LogPattern:
    """One message, in each of its wordings.

    A wording is a regular expression that begins with plain text. That text is its keyword: a long log is searched for
    the keywords, and only the lines that hold one are taken apart.
    """

    def __init__(self, *wordings: str) -> None:
        keywords = (re.split(r".?[?*{]|\\\w|(?<!\\)[(\[.+|$]", wording)[0].replace("\\", "") for wording in wordings)
        self.wordings = dict(zip(keywords, map(re.compile, wordings), strict=True))
        PATTERNS.append(self)

    def search(self, text: str) -> re.Match[str] | None:
        for keyword, wording in self.wordings.items():
            if keyword in text and (found := wording.search(text)):
                return found
        return None


# Start-up
ENGINE_START = LogPattern(r"Initializing an? (V1 |V0 )?LLM engine \(v([\w.+]{1,60})\)")
SERVER_START = LogPattern("API server version", "non-default args")
REPEATED_CONFIG = LogPattern(r"LLM engine \(v([\w.+]{1,60})\) with config")  # it says this again as it fails
V0_DRAFTER = LogPattern(r"SpecDecodeWorker with proposer(.*Medusa)?")
OWN_RANK = re.compile(r"world_size=\d+ rank=(\d{1,6}) local_rank|rank (\d{1,6}) in world size \d+ is assigned")
NCCL_START = LogPattern("vLLM is using nccl")
AWAITS_ENGINES = LogPattern(r"core engine proc\(s\) to")
KV_CACHE_SIZE = LogPattern(r"KV cache size: ([\d,]{1,15}) tokens")
CONCURRENCY = LogPattern(r"Maximum concurrency for ([\d,]{1,15}) tokens per request: (\d{1,9}\.\d\d)x")
ENGINE_READY = LogPattern(r"init engine \(profile")
SERVER_READY = LogPattern("Application startup complete")

# Serving
REQUEST_ADDED = LogPattern("Added request")
REQUEST = LogPattern(r'POST /v1/(?:chat/completions|completions|responses|messages)\S{0,200} HTTP/[\d.]{1,4}" (\d{3})')
STATISTICS = LogPattern(
    r"Avg prompt throughput: +([\d.]+) tokens/s, +Avg generation throughput: +([\d.]+) tokens/s, +"
    r"Running: +(\d{1,9}) reqs,(?: +Swapped: +\d+ reqs,)? +(?:Waiting|Pending): +(\d{1,9}) reqs"
    r"(?:, +Deferred: +(\d{1,9}))?"
)
ENGINE_NUMBER = re.compile(r"Engine (\d{1,4}): +Avg")
FALLS_ASLEEP = LogPattern("fall asleep")
WAKES_UP = LogPattern("to wake up")

# Waits and dumps
QUEUE_NOTICE = LogPattern(r"No available (shared memory broadcast )?block found")
"""A process logs this for each minute that it waits on a queue. V0's wording is the shorter."""
QUEUE_NOTICE_SECONDS = 60
SCHEDULER_DUMP = LogPattern(r"SchedulerOutput\(")
STACK_DUMP = LogPattern(r"Call stack dump #(.*due to shutdown)?")
STACK_DUMP_FILE = re.compile(r"VLLM_STACK_DUMP_for_(\w+?)_(\d{1,9})\b")

# Endings
STOP = LogPattern(r"Shutting down$", r"Received (?:Signals\.)?SIG(?:TERM|INT)", "KeyboardInterrupt")
PARENT_EXITED = LogPattern("Parent process exited")
ENGINE_IS_DEAD = LogPattern("EngineDeadError")
EXIT = LogPattern("exited with code [1-9]", "Engine core initialization failed", "Main process exited, code=")
FAILED_START = LogPattern("WorkerProc failed to start", "EngineCore failed to start")
FAILED_STEP = LogPattern(
    "WorkerProc hit an exception", "EngineCore encountered a fatal", "Exception in worker", "Error executing method"
)
TRACEBACK = LogPattern(r"Traceback \(most recent call last")
RPC_TIMEOUT = LogPattern(r"RPC call to \w+ timed out")
RPC_TIMEOUT_SECONDS = 300
TIMEOUT = LogPattern("Engine iteration timed out", r"Timed out (?:waiting|after) \S", "client socket has timed out")
RENDEZVOUS = re.compile(r"waiting for clients|client socket has timed out|engine core processes to start")
LOST_PEER = LogPattern("Connection (?:closed|reset) by peer", "remote process exited", "Broken pipe")
SIZES_DIFFER = LogPattern(r"op\.preamble\.length")
NATIVE_CRASH = LogPattern("Fatal Python error")
FOLLOWS = re.compile(
    r"RuntimeError: cancelled|TimeoutError|Worker failed with error|EngineDeadError|Executor failed|"
    r"initialization failed|KeyboardInterrupt|SystemExit|worker died"
)
DEATH = LogPattern(
    r"Worker proc VllmWorker-(?P<local>\d{1,6}) died unexpectedly",
    r"Engine core proc (?P<title>\w+) died unexpectedly",
    r"Worker (?P<title>\w+) pid (?P<pid>\d{1,9}) died, exit code: (?!-15\b|0\b)",
    r"RayWorkerProc rank=\[(?P<rank>\d{1,6})",
    r"failed \(exitcode: -(?!15\b)\d+\) local_rank: (?P<rank>\d{1,6})",
)

# What is not vLLM's own log
OTHER_ENGINES = {
    "SGLang": LogPattern("#running-req", "fired up and ready to roll", "Scheduler watchdog timeout", "sglang/srt/"),
    "TensorRT-LLM": LogPattern(r"TensorRT-LLM\]", r"TRT-LLM\]"),
    "Text Generation Inference": LogPattern("text_generation_launcher"),
    "LMDeploy": LogPattern(" - lmdeploy - "),
}
MERGED_BY_RAY = LogPattern(r"across cluster\]")
_VERSION = r"(\d{1,3}\.\d{1,3}\.\d{1,3}[\w.+]{0,40})"
QUOTED_VERSION = LogPattern(f"vLLM Version *: *{_VERSION}", f"vllm=={_VERSION}", f"vllm-openai:v{_VERSION}")
QUOTED_CONFIG = LogPattern("parallel[_-]size", "vllm serve", "specula", 'method"')
