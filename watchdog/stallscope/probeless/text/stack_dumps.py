"""Stacks in text: py-spy's, also as people trim them, faulthandler's, and vLLM's own."""

import re

from stallscope.model.diagnosis import Quote
from stallscope.model.snapshot import Frame
from stallscope.probeless.observations import Observations, ProcessId, ProcessRecord
from stallscope.probeless.text.wrappers import Line
from stallscope.vllm import config_fields, log_lines, processes
from stallscope.vllm.frames import is_vllm

PYTHON_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9}),? in (\S{1,200})')
_SPY_FRAME = re.compile(r"(?<!\S)(\S{1,200}) +\(?([^\s()]{1,500}\.py|<[\w .]{1,60}>):(\d{1,9})\)? *(?:$|<[-=]|←|#)")
_PROCESS = log_lines.LogPattern(r"Process (\d{1,9}): (.*)")
_MAIN_THREAD = log_lines.LogPattern("MainThread")
_FAULTHANDLER = log_lines.LogPattern("most recent call first")
_THREAD = re.compile(r"\bThread (?:0x[0-9A-Fa-f]+|\d+) \(|Current thread 0x|--- (?:\(Main\))?thread \d+")
_LABEL = re.compile(r"\b(?:rank|tp|worker)[ _=]?(\d{1,5})\b", re.IGNORECASE)
_MAX_FRAMES, _MAX_THREADS, _MAX_DUMPS = 256, 64, 8
_PATIENCE = 200
"""Lines of locals or of native frames that may lie between two Python frames."""


def identify(pid: int | None, command: str) -> ProcessId:
    title = processes.TITLE.match(command)
    return ProcessId(title[1] if title else "", pid)


def _named_by(file_name: str) -> ProcessId:
    if named := log_lines.STACK_DUMP_FILE.search(file_name):
        return ProcessId(named[1], int(named[2]))
    label = _LABEL.search(file_name.rpartition("/")[2])
    return ProcessId(rank=label and int(label[1]))


class StackReader:
    def __init__(self, run: Observations) -> None:
        self._run = run
        self._source, self._of_file = "", ProcessId()
        self._record: ProcessRecord | None = None
        self._threads: list[tuple[bool, list[Frame]]] = []
        self._quotes: list[Quote] = []
        self._order = "py-spy"
        self._label: ProcessId | None = None
        self._unnamed = self._patience = 0
        self._lacks_header = False

    def read(self, line: Line) -> bool:
        """Whether the line was part of a dump."""
        if line.source != self._source:
            self.close()
            self._source, self._of_file = line.source, _named_by(line.source)
        observations = self._run
        text = line.text[:2000]
        if frame := self._frame(text):
            if self._record is None:  # its header was left out
                self._unnamed += self._label is None
                self._open(observations, self._label or self._of_file._replace(host=f"{line.source}#{self._unnamed}"))
                self._lacks_header = True  # so an empty line ends it
            self._add(frame, line.quote)
        elif found := _PROCESS.search(text):
            self._open(observations, identify(int(found[1]), found[2]))
            observations.config = {**config_fields.fields(found[2]), **observations.config}
            observations.name = observations.name or config_fields.model_name(found[2])
        elif found := log_lines.STACK_DUMP.search(text):
            if found[1]:  # it was taken at an ordinary shutdown
                self.close()
                return True
            self._open(observations, self._of_file._replace(host="" if self._of_file.pid else line.source), "outermost")
        elif _THREAD.search(text):
            self._begin_thread(text, line.process, observations)
        else:
            self._other(text)
            return False
        self._patience = _PATIENCE
        return True

    def close(self) -> None:
        record, self._record = self._record, None
        threads = [frames for _, frames in sorted(self._threads, key=lambda thread: not thread[0]) if frames]
        if record is not None and threads:
            stacks = [tuple(frames[::-1] if self._order == "outermost" else frames) for frames in threads]
            if self._order == "fatal" and record.ending:
                record.ending.stack = max(stacks, key=lambda stack: sum(map(is_vllm, stack)))
            else:
                record.samples = [*record.samples[1 - _MAX_DUMPS :], stacks]
            record.quotes = self._quotes[-1:] if self._order == "outermost" else self._quotes[:1]
        self._threads, self._quotes, self._order = [], [], "py-spy"

    def _frame(self, text: str) -> Frame | None:
        if self._order == "py-spy":
            found = _SPY_FRAME.search(text) if ".py:" in text or ">:" in text else None
            return found and Frame(found[1], found[2], int(found[3]))
        found = PYTHON_FRAME.search(text)
        if found is None or (self._order == "fatal" and ", in " in found[0]):  # with a comma, it is a traceback's
            return None
        return Frame(found[3], found[1], int(found[2]))

    def _open(self, observations: Observations, process_id: ProcessId, order: str = "py-spy") -> None:
        self.close()
        self._record, self._order, self._label = observations.record(process_id), order, None
        self._lacks_header = False

    def _add(self, frame: Frame, quote: Quote) -> None:
        if not self._threads:
            self._threads.append((True, []))
        is_main, frames = self._threads[-1]
        if len(frames) < _MAX_FRAMES:
            frames.append(frame)
            if is_vllm(frame) and (is_main or self._order == "fatal"):
                self._quotes = [*self._quotes[:1], quote]

    def _begin_thread(self, text: str, process_id: ProcessId, observations: Observations) -> None:
        if _FAULTHANDLER.search(text):
            if self._order != "fatal" or self._record is not observations.record(process_id):
                self._open(observations, process_id, "fatal")
        elif _MAIN_THREAD.search(text) and any(is_main for is_main, _ in self._threads):
            self.close()
        if len(self._threads) < _MAX_THREADS:
            self._threads.append(
                ("MainThread" in text or "(Main)" in text or (not self._threads and '"' not in text), [])
            )

    def _other(self, text: str) -> None:
        self._patience -= 1
        is_label = len(text) < 80 and self._order == "py-spy" and not re.search(r"\.so\b|\.cpp|: \S|pid=", text)
        title, rank = (processes.TITLE.search(text), _LABEL.search(text)) if is_label else (None, None)
        if title or rank:
            self.close()
            self._label = ProcessId(title[1]) if title and not rank else ProcessId(rank=rank and int(rank[1]))
        elif self._patience < 0 or (self._lacks_header and not text.strip("> ")):
            self.close()
