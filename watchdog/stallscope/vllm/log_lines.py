"""The lines that vLLM and its libraries log, as far as they say anything of a hang.

tests/probeless/test_log_lines.py finds each of vLLM's own wordings in the source of the releases that have it.
"""

import re

PATTERNS: list["LogPattern"] = []
_FIRST_SPECIAL = re.compile(r".?[?*{]|\\\w|(?<!\\)[(\[.+|$]")


class LogPattern:
    """One message, in each of its wordings.

    A wording is a regular expression that begins with plain text. That text is its keyword: the middle of a long log is
    searched for the keywords, and read only around them. `is_routine` leaves a frequent message out of that search.
    """

    def __init__(self, *wordings: str, is_routine: bool = False) -> None:
        self.wordings = [(_FIRST_SPECIAL.split(text)[0].replace("\\", ""), re.compile(text)) for text in wordings]
        self.is_routine = is_routine
        PATTERNS.append(self)

    def search(self, text: str) -> re.Match[str] | None:
        for keyword, wording in self.wordings:
            if keyword in text and (found := wording.search(text)):
                return found
        return None


# Start-up
SERVER_START = LogPattern("API server version", "non-default args")
ENGINE_START = LogPattern(r"Initializing an? (V1 |V0 )?LLM engine \(v([\w.+]{1,60})\)")
V0_DRAFTER = LogPattern(r"SpecDecodeWorker with proposer(.*Medusa)?")
JOINS_WORLD = LogPattern(r"world_size=\d+ rank=(\d{1,6}) local_rank")
NCCL_START = LogPattern("vLLM is using nccl")
GROUPS_READY = LogPattern(r" in world size \d+ is assigned", "Starting to load model", "Loading model from scratch")
OWN_RANK = re.compile(r"world_size=\d+ rank=(\d{1,6}) local_rank|rank (\d{1,6}) in world size \d+ is assigned")
CONNECTING_MODULE = re.compile(
    r"(?:py)?nccl|parallel_state|shm_broadcast|custom_all_reduce$|symm_mem|cuda_communicator"
)
"""The modules that log while the ranks set up their groups."""
MODEL_LOADED = LogPattern("Loading model weights took", "Model loading took", r"torch\.compile t(?:akes|ook)")
KV_CACHE_SIZE = LogPattern(r"KV cache size: ([\d,]{1,15}) tokens")
CONCURRENCY = LogPattern(r"Maximum concurrency for ([\d,]{1,15}) tokens per request: (\d{1,9}\.\d\d)x")
ENGINE_READY = LogPattern(r"init engine \(profile")
ROUTES = LogPattern("Available routes are", r"Route: \S+, Methods")
SERVER_READY = LogPattern("Application startup complete", "Uvicorn running on")

# Waits in start-up
AWAITS_PLACEMENT = LogPattern(
    r"Waiting for creating a placement group of specs for (\d{1,9}) seconds",
    r"Cannot provide a placement group .* within (\d{1,9}) seconds",
)
AWAITS_OTHER_NODE = LogPattern(
    r"Waiting for \d+ local, [1-9]\d* remote core engine proc\(s\) to connect",
    "Waiting for init message from front-end",
)
AWAITS_ENGINES = LogPattern(r"core engine proc\(s\) to")

# Serving
REQUEST_TEXT = LogPattern(r"Received request \S+:", r" details: prompt", r"Generated response \S+", is_routine=True)
"""These lines quote a client's text, which may look like any other line."""
REQUEST_ADDED = LogPattern("Added request", is_routine=True)
REQUEST_FINISHED = LogPattern("Finished request ", is_routine=True)
ANSWER = LogPattern(
    r"POST /(?:v1/(?:chat/completions|completions|responses|messages|embeddings|audio/\w+)|generate|invocations)"
    r'(?:\?\S{0,200})? HTTP/[\d.]{1,4}"? (\d{3})',
    is_routine=True,
)
HEALTH_ANSWER = LogPattern(r'GET /(?:health|ping|v1/models|metrics)/? HTTP/[\d.]{1,4}"? (\d{3})', is_routine=True)
STATISTICS = LogPattern(
    r"Avg prompt throughput: +(?P<prompt>[\d.]+) tokens/s, +Avg generation throughput: +(?P<output>[\d.]+) tokens/s, +"
    r"Running: +(?P<running>\d{1,9}) reqs,(?: +Swapped: +\d+ reqs,)? +(?:Waiting|Pending): +(?P<waiting>\d{1,9})",
    # The Rust front end's
    r"Avg prompt tput: +(?P<prompt>[\d.]+) toks/s, +Avg generation tput: +(?P<output>[\d.]+) toks/s, +"
    r"Reqs Running: +(?P<running>\d{1,9}), +Waiting: +(?P<waiting>\d{1,9})",
    is_routine=True,
)
STATISTICS_OPENING = "Avg prompt"
ENGINE_NUMBER = re.compile(r"Engine (\d{1,4}): +Avg")
DEFERRED = re.compile(r"Deferred: +(\d{1,9})")
KV_USAGE = re.compile(r"KV cache us(?:age|ed): +(\d{1,3}\.\d{1,9})%")
OFFLINE_PROGRESS = LogPattern(
    r"Processed prompts: +(\d{1,3})%", "Adding requests:()", "Rendering prompts:()", is_routine=True
)
PAUSES = LogPattern("seconds to fall asleep", r'POST /pause\S* HTTP/[\d.]+"? 200')
RESUMES = LogPattern("seconds to wake up", r'POST /resume\S* HTTP/[\d.]+"? 200')
METRIC = LogPattern(
    r"vllm:(num_requests_running|num_requests_waiting|prompt_tokens_total|generation_tokens_total|"
    r"kv_cache_usage_perc|gpu_cache_usage_perc)(\{[^}]{0,1000}\})? +"
    r"(\d{1,20}(?:\.\d{1,20})?(?:e[+-]?\d\d?)?)(?: (\d{13}))?"
)

# Waits and dumps
QUEUE_NOTICE = LogPattern(r"No available (shared memory broadcast )?block found(?: in (\d{1,6}) second)?")
"""A process logs this at intervals while it waits on a queue. V0's wording is the shorter."""
NOTICE_OF_A_REAL_WAIT = "This typically happens"
"""Before this sentence was added, idle workers logged the notice too."""
FAILED_STEP_CONFIG = LogPattern(r"LLM engine \(v([\w.+]{1,60})\) with config")
SCHEDULER_DUMP = LogPattern(r"SchedulerOutput\(")
STACK_DUMP = LogPattern(r"Call stack dump #(.*due to shutdown)?")
STACK_DUMP_FILE = re.compile(r"VLLM_STACK_DUMP_for_(\w+?)_(\d{1,9})\b")

# Stops
SIGNAL_STOP = LogPattern(
    "API server: shutdown triggered",
    "Shutting down FastAPI HTTP server",
    "Received KeyboardInterrupt",
    "Received shutdown signal",
    r"Received (?:Signals\.)?SIG(?:TERM|INT)",
)
OTHER_STOP = LogPattern(r"Shutting down\.?$", r"KeyboardInterrupt(?<![a-z] .{17})(?:$|: )")
"""uvicorn logs the first after a crash too."""
ENGINE_STOP = LogPattern("EngineCore: trigger received signal", r"Shutdown initiated \(timeout")
"""The engine logs this whether the whole server is stopped, or only the engine."""
PARENT_EXITED = LogPattern("Parent process exited")

# Failures
FAILED_START = LogPattern("WorkerProc failed to start", "EngineCore failed to start")
FAILED_STEP = LogPattern(
    "WorkerProc hit an exception",
    "WorkerProc failed",
    "EngineCore encountered a fatal",
    "EngineCore hit an exception",
    "Exception in worker",
    "Error executing method",
)
OF_THE_MP_EXECUTOR = "WorkerProc"
FATAL_MODULE = re.compile(r"multiproc_executor|multiproc_worker_utils|worker_base|ray_executor_v2|core")
"""The modules that log the traceback which ends a worker's or an engine's work."""
FRONT_END_MODULE = re.compile(
    r".*(?:serving|chat|protocol|parser|template|tokeniz|server_utils|api_|render).*|hf|h11_impl"
)
"""The modules whose errors concern one request."""
TRACEBACK = LogPattern(r"Traceback \(most recent call last")
ENGINE_IS_DEAD = LogPattern("EngineDeadError", "AsyncLLM output_handler failed", "is already dead, terminating server")
EXIT = LogPattern("exited with code [1-9]", "Engine core initialization failed", "Main process exited, code=")
ENGINE_DEATH = LogPattern(
    r"Engine core proc(?:ess)? (?P<title>\w+) died unexpectedly",
    "engine core exited unexpectedly",
    r"Engine process \(pid \d+\) died",
    r"Process (?P<title>\w+) \(PID: \d+\) died with exit code (?!-15\b|0\b)",
)
WORKER_DEATH = LogPattern(
    r"Worker proc \D*(?P<local>\d{1,6}) died unexpectedly(?: \(exit code: (?P<code>-?\d+))?",
    r"Worker (?P<title>\w+) pid (?P<pid>\d{1,9}) died, exit code: (?!-15\b|0\b)",
    r"RayWorkerProc rank=\[?(?P<rank>\d{1,6})[\d, \]]* died",
    r"failed \(exitcode: -(?!15\b)\d+\) local_rank: (?P<rank>\d{1,6})",
)
NATIVE_CRASH = LogPattern("Fatal Python error")
RPC_TIMEOUT = LogPattern(r"RPC call to \w+ timed out", r"RayChannelTimeoutError: ")
TIMEOUT = LogPattern("Engine iteration timed out", r"Timed out (?:waiting|after) \S", "client socket has timed out")
RENDEZVOUS = re.compile(r"waiting for clients|client socket has timed out|engine core processes to start")
LOST_PEER = LogPattern("Connection closed by peer", "Connection reset by peer", "remote process exited", "Broken pipe")
SIZES_DIFFER = LogPattern(r"op\.preamble\.length")
CAUSED_BY_ANOTHER = re.compile(
    r"RuntimeError: cancelled|TimeoutError|Worker failed with error|EngineDeadError|Executor failed|ray\.exceptions\.|"
    r"initialization failed|KeyboardInterrupt|SystemExit|worker died|/gloo/transport/|Cannot provide a placement group"
)
"""The errors that a process raises because of another."""
ERROR_LEVEL = LogPattern("ERROR ", "CRITICAL ")
OTHER_TROUBLE = LogPattern(
    *("Segmentation fault", "Bus error", r"core dumped\)", "Killed(?:$| +(?:vllm|python|process))", "OOMKilled"),
    *("terminate called", "CUDA error", "Watchdog caught", "Received a dump signal", "due to feed timeout"),
    "No available (?:sh|bl)",
)

# What is not vLLM's own log
OTHER_ENGINES = {
    "SGLang": LogPattern("#running-req", "fired up and ready to roll", "Scheduler watchdog timeout", "sglang/srt/"),
    "TensorRT-LLM": LogPattern(r"TensorRT-LLM\]", r"TRT-LLM\]"),
    "Text Generation Inference": LogPattern("text_generation_launcher"),
    "LMDeploy": LogPattern(" - lmdeploy - "),
}
MERGED_BY_RAY = LogPattern(r"across cluster\]")
QUOTED_VERSION = re.compile(
    r"(?i)\bvllm(?:-openai)?(?:[ :=*`(]|version|is){1,40}v?(0\.\d{1,3}\.\d{1,3}(?:[.+]?\w){0,40})"
)
