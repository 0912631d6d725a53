"""`scripts/on-loopback .venv/bin/python -m tests.recordings.record [NAME...]` records faults of real vLLM anew."""

import io
import json
import random
import socket
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from stallscope.sources.facts import unframe
from stallscope.sources.journal import JournalFile
from stallscope_probe.journal import layout, writer
from tests.scorecard.faults import strike
from tests.vllm import environments
from tests.vllm.servers import DP, PP, TP, TP_ASYNC, Server

HERE = Path(__file__).parent

# The fault, its rank, vLLM's flags, and for how many seconds it is left before the journals are copied.
RECORDINGS = {
    "skip_gather-rank0-async": ("skip_gather", 0, TP_ASYNC, 2),
    "skip_all_reduce-rank0": ("skip_all_reduce", 0, TP, 2),
    "wrong_dtype-rank0": ("wrong_dtype", 0, TP, 2),
    "raise-rank1": ("raise", 1, TP, 2),
    "sigkill-rank0": ("sigkill", 0, TP, 3),
    "hold_gil-rank1-async": ("hold_gil", 1, TP_ASYNC, 7),
    "skip_dummy_step-rank1": ("skip_dummy_step", 1, [*DP, "--no-async-scheduling"], 4),
    "healthy-pp": (None, 0, PP, 2),
}


def without_this_machine(journal, probe):
    """With the paths and the host's name of any other machine in its facts and notes."""
    venv = environments.folder(environments.CURRENT)
    names = {venv: "/opt/vllm", (venv / "bin" / "python").resolve().parents[1]: "/usr", probe: "/opt/probe"}
    names |= {HERE.parent: "/opt/tests", f'"{socket.gethostname()}"': '"node1"'}

    def reframed(content):
        text = json.dumps(content)
        for name, other in names.items():
            text = text.replace(str(name), other)
        return writer._frame(json.loads(text))

    words, facts, at = memoryview(journal).cast("Q"), b"", layout.FACTS_OFFSET
    while at < layout.FACTS_OFFSET + words[layout.FACT_BYTES]:
        content, size = unframe(memoryview(journal)[at:])
        facts, at = facts + reframed(content), at + size
    journal[layout.FACTS_OFFSET : layout.FACTS_OFFSET + layout.FACTS_SIZE] = facts.ljust(layout.FACTS_SIZE, b"\0")
    words[layout.FACT_BYTES] = len(facts)
    for offset, size in layout.NOTES.values():
        note = unframe(journal[offset : offset + size])
        journal[offset : offset + size] = (reframed(note[0]) if note else b"").ljust(size, b"\0")
    return journal


def record(folder, name):
    fault, rank, flags, seconds = RECORDINGS[name]
    with Server(
        folder, flags, "moe" if "-dp" in flags else "llama", variables={"TMPDIR": str(folder)}, faults=True
    ) as server:
        [probe] = folder.glob("stallscope-probe-*")
        strike(server, fault, rank, random.Random(0)) if fault else server.complete(tokens=40)
        time.sleep(seconds)
        paths = sorted(folder.glob("journals/*.journal"))
        about = {"taken": time.monotonic(), "alive": [path.stem for path in paths if JournalFile(path).holder()]}
        files = {path.name: bytearray(path.read_bytes()) for path in paths}
    files = {name: without_this_machine(journal, probe) for name, journal in files.items()}
    with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
        for member, content in {**files, "about.json": json.dumps(about).encode()}.items():
            entry = tarfile.TarInfo(member)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    environments.build(environments.CURRENT)
    for each in sys.argv[1:] or RECORDINGS:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            record(Path(scratch), each)
