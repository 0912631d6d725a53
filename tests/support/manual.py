"""Reads the code blocks of the manual, and types them into a real shell."""

import re
import subprocess
from typing import NamedTuple

from tests.support.processes import ROOT, Job, until


def blocks(page, heading=None, language="bash"):
    """The code blocks of one language in a page, or in one of its sections."""
    text = (ROOT / page).read_text()
    if heading:
        text = text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    return [code for found, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", text) if found == language]


def commands(page, heading=None):
    return [line for block in blocks(page, heading) for line in block.splitlines()]


class Result(NamedTuple):
    status: int
    output: str


class Terminal(Job):
    """A bash that keeps its variables, aliases and jobs. `own_values` replace the placeholders in each command."""

    def __init__(self, folder, env, cwd=ROOT, own_values=None):
        folder.mkdir()
        self._folder, self._own_values, self._typed = folder, own_values or {}, 0
        super().__init__(["bash", "-O", "expand_aliases"], folder / "log", env, stdin=subprocess.PIPE)
        self.run(f"cd '{cwd}'")

    def __exit__(self, *error):
        super().__exit__(*error)
        self.process.stdin.close()

    def start(self, command):
        """Types a command without waiting for it. Returns the files that will hold its exit status and its output."""
        self._typed += 1
        status, output = (self._folder / f"{self._typed}.{part}" for part in ("status", "output"))
        line = f"{{ {filled_in(command, self._own_values)}\n}} </dev/null >'{output}' 2>&1; echo $? >'{status}'\n"
        self.process.stdin.write(line.encode())
        self.process.stdin.flush()
        return status, output

    def run(self, command, expects=0, seconds=180):
        """`expects=None` accepts any exit status."""
        status, output = self.start(command)
        until(lambda: status.exists() and status.read_text(), seconds, lambda: f"{command}\n{self.log}")
        result = Result(int(status.read_text()), output.read_text())
        assert expects in (None, result.status), f"{command}\n{result.output}"
        return result


def filled_in(text, own_values):
    for placeholder, value in own_values.items():
        text = re.sub(rf"(?<!\w){re.escape(placeholder)}(?!\w)", str(value), text)
    return text
