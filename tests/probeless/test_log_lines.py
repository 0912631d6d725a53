"""Each wording that `explain` relies on stands in the source of every minor release that should have it."""

import ast
import re

import pytest

from stallscope.vllm import log_lines
from tests.vllm import sources

PATTERNS = {name: value for name, value in vars(log_lines).items() if isinstance(value, log_lines.LogPattern)}
LATEST = sources.version(sources.MINORS[-1])[1]

# For each wording of a pattern, the first and the last minor release whose Python has it as a string. None stands for
# a wording of another program (uvicorn, torch, Ray, the Rust front end), or for one that PARTS covers.
RELEASES = {
    "SERVER_START": [(5, 24), (9, LATEST)],
    "ENGINE_START": [(5, LATEST)],
    "V0_DRAFTER": [(5, 9)],
    "JOINS_WORLD": [(5, LATEST)],
    "NCCL_START": [(5, LATEST)],
    "GROUPS_READY": [(8, LATEST), (5, 33), (9, LATEST)],
    "MODEL_LOADED": [(5, 7), (8, LATEST), (7, LATEST)],
    "KV_CACHE_SIZE": [(8, LATEST)],
    "CONCURRENCY": [(6, LATEST)],
    "ENGINE_READY": [(7, LATEST)],
    "ROUTES": [(5, LATEST), (5, LATEST)],
    "AWAITS_PLACEMENT": [(5, LATEST), (5, LATEST)],
    "AWAITS_OTHER_NODE": [(9, LATEST), (9, LATEST)],
    "AWAITS_ENGINES": [(8, LATEST)],
    "REQUEST_TEXT": [(5, LATEST), (12, LATEST), (10, LATEST)],
    "REQUEST_ADDED": [(5, LATEST)],
    "REQUEST_FINISHED": [(5, 10)],
    "STATISTICS": [(5, LATEST), None],
    "PAUSES": [(7, LATEST), None],
    "RESUMES": [(7, LATEST), None],
    "QUEUE_NOTICE": [(5, LATEST)],
    "FAILED_STEP_CONFIG": [(5, LATEST)],
    "STACK_DUMP": [(33, LATEST)],
    "SIGNAL_STOP": [(23, LATEST), (6, 22), (9, LATEST), (14, LATEST), None],
    "OTHER_STOP": [(9, LATEST), None],
    "ENGINE_STOP": [(23, LATEST), (18, 22)],
    "PARENT_EXITED": [(10, LATEST)],
    "FAILED_START": [(7, LATEST), (8, LATEST)],
    "FAILED_STEP": [(7, LATEST), (7, LATEST), (8, LATEST), (7, 7), (5, 10), (5, 32)],
    "ENGINE_IS_DEAD": [None, (8, LATEST), (5, 7)],
    "EXIT": [None, (8, LATEST), None],
    "ENGINE_DEATH": [(10, LATEST), (23, LATEST), (7, 10), (9, LATEST)],
    "WORKER_DEATH": [(8, LATEST), (5, 10), (20, LATEST), None],
    "RPC_TIMEOUT": [(7, LATEST), None],
    "TIMEOUT": [(5, 10), (9, LATEST), None],
}
NOT_STRINGS_OF_VLLM = {
    "SERVER_READY",
    "ANSWER",
    "HEALTH_ANSWER",
    "OFFLINE_PROGRESS",
    "METRIC",
    "SCHEDULER_DUMP",
    "TRACEBACK",
    "NATIVE_CRASH",
    "LOST_PEER",
    "SIZES_DIFFER",
    "ERROR_LEVEL",
    "OTHER_TROUBLE",
    "MERGED_BY_RAY",
}

# Lines that a library puts together from a name in vLLM's source.
PARTS = {
    "Processed prompts": (5, LATEST),
    "Adding requests": (9, 16),
    "Rendering prompts": (17, LATEST),
    '"/pause"': (12, LATEST),
    '"/resume"': (12, LATEST),
    "class SchedulerOutput:": (7, LATEST),
    "class EngineDeadError": (8, LATEST),
    "feed timeout": (33, LATEST),
    log_lines.NOTICE_OF_A_REAL_WAIT: (11, LATEST),
    "KV cache usage: ": (5, LATEST),
    "vllm:num_requests_running": (5, LATEST),
    "vllm:num_requests_waiting": (5, LATEST),
    "vllm:prompt_tokens": (5, LATEST),
    "vllm:generation_tokens": (5, LATEST),
    "vllm:gpu_cache_usage_perc": (5, 11),
    "vllm:kv_cache_usage_perc": (9, LATEST),
}


def rendered(node):
    """What a string, an f-string or a list of strings that is joined looks like in a log, with 1 for each value."""
    match node:
        case ast.Constant(value=str(text)):
            return re.sub(r"%[\d.]*[sdrf]", lambda found: "1.00" if found[0].endswith("f") else "1", text)
        case ast.JoinedStr(values=parts):
            return "".join(part.value if isinstance(part, ast.Constant) else "1" for part in parts)
        case ast.List(elts=parts):
            return ", ".join(map(rendered, parts))
    return ""


def has_wording(texts, keyword, wording):
    """The source may break a string at any space, so a file is parsed if it has each word of the keyword."""
    for text in sorted(texts, key=lambda text: keyword not in text):
        if all(word in text for word in keyword.split()) and "logger" in text:
            nodes = list(ast.walk(ast.parse(text)))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            if any(wording.search(rendered(node)) for node in nodes if node not in docstrings):
                return True
    return False


def test_each_wording_is_listed_and_has_a_keyword():
    assert RELEASES.keys() | NOT_STRINGS_OF_VLLM == PATTERNS.keys()
    assert [name for name, spans in RELEASES.items() if len(spans) != len(PATTERNS[name].wordings)] == []
    assert [word for pattern in log_lines.PATTERNS for word, _ in pattern.wordings if len(word) < 5] == []


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize("release", sources.MINORS)
def test_the_source_has_each_wording(release):
    source = sources.Source(release)
    minor, files = source.version[1], source.folder.rglob("*.py")
    texts = [file.read_text() for file in files if "model_executor/models" not in str(file)]

    missing = [
        wording.pattern
        for name, spans in RELEASES.items()
        for span, (keyword, wording) in zip(spans, PATTERNS[name].wordings, strict=True)
        if span and span[0] <= minor <= span[1] and not has_wording(texts, keyword, wording)
    ]
    missing += [
        part
        for part, (first, last) in PARTS.items()
        if first <= minor <= last and not any(part in text for text in texts)
    ]

    assert missing == []
