"""Each case as it is, and as people really have such files."""

import gzip
import json
import re
from unittest import mock

import pytest

from stallscope.probeless.text import files
from tests.probeless.explaining import CASES, explain, files_of, gist, unwrapped

EACH_CASE = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
STAMP = "2026-01-02T03:04:05.123456789Z"
EARLIER_START = """(EngineCore_DP0 pid=9) INFO 01-01 00:00:01 [core.py:77] Initializing a V1 LLM engine (v0.10.2) with \
config: model='/old', speculative_config=None, tensor_parallel_size=8, data_parallel_size=1
INFO:     Application startup complete.
INFO:     Shutting down
(EngineCore_DP0 pid=9) ERROR 01-01 00:10:01 [executor.py:1] Worker proc VllmWorker-5 died unexpectedly
(APIServer pid=1) INFO 01-01 00:11:00 [api_server.py:1] vLLM API server version 0.11.0
"""


@EACH_CASE
def test_it_gives_the_expected_answer_and_quotes_its_lines(case):
    expected = json.loads((case / "expect.json").read_text())

    status, diagnosis = explain(*files_of(case))

    finding = diagnosis["findings"][0] if status == 1 else {"verdict": {0: "healthy", 3: "inconclusive"}[status]}
    assert finding["verdict"] in (expected["verdict"], *expected["also_ok"])
    assert finding.get("known_bug") in (expected["known_bug"], *expected.get("known_bug_also_ok", ()))
    assert set(finding.get("culprits", ())).isdisjoint(expected.get("not_culprits", ()))
    assert diagnosis["status"] == expected["status"]
    assert finding.get("culprits", []) == expected["culprits"]
    assert status != 3 or re.search("`py-spy dump|`kubectl logs", diagnosis["next_steps"][0])
    assert diagnosis["quotes"]
    for quote in diagnosis["quotes"]:
        lines = [file.read_text().split("\n") for file in files_of(case) if str(file) == quote["source"]]
        assert re.findall(r"\w+\.\w+|\w{4,}", quote["text"])[1] in lines[0][quote["line"] - 1]


def each_line(template):
    return lambda text: "".join(template.format(line) + "\n" for line in text.splitlines()).encode()


def in_parts(text, size, part):
    lines = ([line[i : i + size] for i in range(0, len(line), size)] or [""] for line in text.splitlines())
    return "".join(part(each, n == len(parts)) for parts in lines for n, each in enumerate(parts, 1)).encode()


def docker(part, is_last):
    return json.dumps({"log": part + "\n" * is_last, "stream": "stdout", "time": STAMP}, separators=(",", ":")) + "\n"


def cri(part, is_last):
    return f"{STAMP} stdout {'F' if is_last else 'P'} {part}\n" + f"{STAMP} stderr F noise\n" * (not is_last)


WRAPPINGS = {
    "compose": each_line("vllm-1  | {}"),
    "kubectl": each_line(f"[pod/vllm-0/vllm] {STAMP} {{}}"),
    "journald": each_line("déc. 19 02:07:16 host bash[221]: {}"),
    "ray": each_line("\x1b[36m(MapWorker(MapBatches(X)) pid=77, ip=10.0.0.2)\x1b[0m {}"),
    "ci": each_line("[2025-12-13T19:54:35Z] {}"),
    "quoted": each_line("> {}   "),
    "markdown": lambda text: f"It hangs (rank 3?):\n\n<details>\n\n```text\n{text}\n```\n</details>\nThanks!".encode(),
    "docker": lambda text: in_parts(text, 70, docker),
    "cri": lambda text: in_parts(text, 70, cri),
    "cri with trailing spaces": lambda text: in_parts(text + "\n" * 9, 70, cri).replace(b"\n", b"  \n"),
    "hard wraps": lambda text: in_parts(text, 120, lambda part, _: part + "\n"),
    "k9s": lambda text: in_parts(text, 150, lambda part, _: f"│ {part:150} │\n"),
    "lost escapes": lambda text: text.replace("\x1b", "\ufffd").encode(),
    "collapsed spaces": lambda text: re.sub(" +", " ", text).encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "invalid bytes": lambda text: b"\xe9\xff caf\xe9\n" + text.encode() + b"\xc3",
    "gzip": lambda text: gzip.compress(text.encode()),
    "cut gzip": lambda text: gzip.compress(text.encode())[:-8],
    "an earlier start": lambda text: (EARLIER_START + text).encode(),
    "other paths and lines": lambda text: re.sub(
        r"(\.py:|line )(\d+)", lambda found: f"{found[1]}{int(found[2]) + 7}", text.replace("/usr/", "/opt/env/")
    ).encode(),
}


IN_CI = ("captured-skipped-all-reduce", "written-zero-tokens-then-silence", "written-metrics-stand-still")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[] if case.name in IN_CI else [pytest.mark.thorough, pytest.mark.slow])
        for case in CASES
    ],
)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_wrapper_changes_nothing(tmp_path, case, wrapping):
    for file in files_of(case):
        (tmp_path / file.name).write_bytes(WRAPPINGS[wrapping](unwrapped(file)))

    assert gist(*files_of(tmp_path)) == gist(*files_of(case))


@EACH_CASE
def test_neither_the_pieces_nor_the_order_of_the_files_matter(case):
    expected = gist(*files_of(case))

    with mock.patch.object(files, "PIECE_SIZE", 97):
        assert gist(*reversed(files_of(case))) == expected


@EACH_CASE
def test_a_later_start_does_not_hide_a_finding(tmp_path, case):
    restart = EARLIER_START.partition("INFO:     Shutting")[0].replace("01-01", "12-31")
    (tmp_path / "all").write_text("".join(map(unwrapped, files_of(case))) + restart)

    expected = gist(*files_of(case))

    assert isinstance(expected, int) or gist(tmp_path / "all") == expected
