"""vLLM's processes, by their command lines and by the titles that they give themselves, such as `Worker_DP1_TP0`."""

import re

SERVER = re.compile(r"^VLLM::|(?:^|[ /])vllm (?:serve|run-batch)\b|-m vllm\.entrypoints")
CHILD = re.compile(r"^VLLM::|from multiprocessing\.")
BYSTANDER = re.compile(
    r"resource_tracker|^VLLM::DPCoordinator|compile_worker"
    r"|^ray::(?:IDLE|Dashboard|RuntimeEnv|Spill|Restore|Delete)|^ray-dashboard"
    r"|/ray/(?:_private|autoscaler|dashboard)/|-m ray\."
)
"""Its children that are no front end, engine or worker."""
RAY_ACTOR = re.compile(r"^(?:VLLM::|ray::(?:RayWorker|\w*EngineCoreActor))")
"""Matches the children of Ray's node manager that are vLLM's."""
RAY_NODE_MANAGER = "raylet"
LIBRARY = "/vllm/_"
"""In the memory map of any process that has imported vLLM."""
DISTRIBUTION = re.compile(r"vllm(?:_cpu)?-(.+)\.dist-info")
HOW_TO_FIND = "pgrep -fa 'VLLM::|vllm serve'"

TITLE = re.compile(r"(?:VLLM::|ray::(?:Ray|DP(?:MoE)?)?)?((?:Worker|EngineCore|APIServer|ApiServer|DPCoordinator)\w*)")
AXES = ("DP", "PP", "PCP", "TP")
"""As titles spell them, from the outermost to the innermost."""


def is_engine(title: str) -> bool:
    return title.startswith("EngineCore")


def is_worker(title: str) -> bool:
    return "Worker" in title


def is_v0_worker(title: str) -> bool:
    return title == "VllmWorkerProcess"


def is_front_end(title: str) -> bool:
    return bool(re.match("api|DPCoord|RustFrontend", title, re.IGNORECASE))


def is_vllms(title: str) -> bool:
    """Other titles are those of the Ray actors that run a vLLM."""
    return is_front_end(title) or is_engine(title) or (is_worker(title) and "MapWorker" not in title)


def index(title: str, axis: str) -> int | None:
    found = re.search(rf"_{axis}(\d{{1,5}})(?!\d)", title)
    return int(found[1]) if found else None


def replica(title: str) -> int:
    """Older engines are called `EngineCore_1`."""
    return index(title, "DP") or index(title, "") or 0


def local_rank(title: str) -> int | None:
    """Older workers are called `VllmWorker rank=1`."""
    found = re.search(r"rank=(\d{1,6})", title)
    return int(found[1]) if found else None


def engine_title(replica: int) -> str:
    return f"EngineCore_DP{replica}"


def worker_title(engine_title: str, rank: str) -> str:
    """For a worker that its engine mentions by its rank within the replica."""
    number = re.search(r"\d+$", engine_title)
    return f"VllmWorker_DP{number[0] if number else 0} rank={rank}"
