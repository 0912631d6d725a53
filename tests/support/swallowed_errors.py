"""A pytest plugin that fails a test during which the probe or the sidecar swallowed an error.

Both catch their own errors, so that vLLM runs on, and a test could pass beside a broken hook. They log each such error.
This plugin reads those logs: of this process, of every `Job`, and the standard error of every other child.
A test that causes such an error on purpose says so with `@pytest.mark.swallows("words of its log message")`.
"""

import logging
import re
import subprocess
from pathlib import Path

import pytest

import stallscope
from stallscope_probe import LOGGER
from tests.support import processes

_PARTS = "|".join(path.name for path in Path(stallscope.__file__).parent.iterdir())
_OF_SIDECAR = rf"/stallscope_exporters/|/stallscope/(?:{_PARTS})\b"
_SIGNS = (
    r"[Pp]lease report this",
    # A logged traceback begins in the function that caught the error. vLLM's own errors only pass through our hooks.
    rf"Traceback \(most recent call last\):\n.*(?:/stallscope_probe/|{_OF_SIDECAR})",
    r"Exception in thread stallscope",
    rf"Exception in thread .*\n(?:.*\n){{1,7}}?.*(?:{_OF_SIDECAR})",
    rf"Exception in ASGI application\n(?:.*\n){{1,200}}?.*(?:{_OF_SIDECAR})",
    r"stallscope: the patch \S+ is refused: .* it raised \w+",
)
# This patch logs the error of vLLM's for which it ends a worker.
_NOT_OURS = "the patch worker-error-unreported makes this worker exit"


def found_in(text, expected=()):
    """Each swallowed error in a log, from the line before its sign on, unless it has one of the expected texts."""
    errors = []
    for sign in re.finditer("|".join(_SIGNS), text):
        start = text.rfind("\n", 0, max(0, text.rfind("\n", 0, sign.start()))) + 1
        message = text[start : sign.end()] + text[sign.end() :].partition("\n")[0]
        if not any(words in message for words in (*expected, _NOT_OURS)):
            errors.append(text[start : sign.end() + 3000])
    return errors


class SwallowedErrors(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self._texts = []

    def emit(self, record):
        self._texts.append(self.format(record))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self):
        communicate = subprocess.Popen.communicate

        def communicate_and_listen(process, *args, **kwargs):
            output, errors = communicate(process, *args, **kwargs)
            self._texts.append(errors.decode(errors="replace") if isinstance(errors, bytes) else errors or "")
            return output, errors

        for name in ("stallscope", LOGGER):
            logging.getLogger(name).addHandler(self)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(subprocess.Popen, "communicate", communicate_and_listen)
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        texts, self._texts = self._texts, []
        texts += [text for title, text in report.sections if title == f"Captured stderr {call.when}"]
        texts += [job.unread_log() for job in processes.STARTED]
        processes.STARTED[:] = [job for job in processes.STARTED if job.process.returncode is None]
        expected = [words for mark in item.iter_markers("swallows") for words in mark.args]
        if errors := [error for text in texts for error in found_in(text, expected)]:
            told = f"The probe or the sidecar swallowed an error:\n\n{errors[0]}"
            if report.failed:
                report.sections.append(("Swallowed error", told))
            else:
                report.outcome, report.longrepr = "failed", told
        return report
