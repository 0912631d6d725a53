"""Starting, asking and ending the real processes that tests use."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

STALLSCOPE = str(Path(sys.executable).with_name("stallscope"))
HTTP = httpx.Client(trust_env=False, timeout=20)
STARTED = []
"""The jobs whose logs are still to be searched for swallowed errors."""


def require(program, **found):
    """Skips the test if a program is not installed, or fails it in CI. `found=` is for one with several names."""
    if not found.get("found", shutil.which(program)):
        leave = pytest.fail if os.environ.get("STALLSCOPE_TEST_EVERYTHING") else pytest.skip
        leave(f"{program} is not installed; .ci/run shows how to get it")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=30, explain=lambda: ""):
    """The condition's first true value. The limit is generous: it ends a failure, and measures nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up after {seconds} s\n{explain()}"
        time.sleep(0.02)
    return value


def stallscope(*arguments, env=None, **kwargs):
    command = [STALLSCOPE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=180, check=False, **kwargs)


class Job:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, command, log, env=None, stdin=subprocess.DEVNULL):
        self._log = log
        with open(log, "ab") as output:
            self._read_up_to = output.tell()
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=env,
                stdin=stdin,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                start_new_session=True,
            )
        STARTED.append(self)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def unread_log(self):
        """What it has written since the last call."""
        with contextlib.suppress(FileNotFoundError), open(self._log, "rb") as file:
            file.seek(self._read_up_to)
            written = file.read()
            self._read_up_to += len(written)
            return written.decode(errors="replace")
        return ""

    def kill(self):
        with contextlib.suppress(psutil.Error):
            # torchrun gives each rank a process group of its own.
            for child in (
                psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else ()
            ):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait(self):
        return self.process.wait(120)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()

    def stop_group(self, number):
        os.killpg(self.process.pid, number)
        return self.wait()


class Sidecar(Job):
    """`stallscope serve`, or `stallscope run` if there is a command, with folders of its own."""

    def __init__(self, folder, command=(), env=None, around=(), host="127.0.0.1", port=None, flags=(), **settings):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port = folder, port or free_port()
        self._headers = {"Authorization": f"Bearer {settings['token']}"} if "token" in settings else {}
        settings = {"dir": folder / "journals", "state_dir": folder / "state", **settings}
        self.env = {**(env or os.environ), **{f"STALLSCOPE_{k.upper()}": str(v) for k, v in settings.items()}}
        flags = ["--host", host, "--port", self.port, *flags]
        arguments = ["run", *flags, "--", *command] if command else ["serve", *flags]
        super().__init__([*around, STALLSCOPE, *arguments], folder / "log", self.env)
        self.url = f"http://{host}:{self.port}"
        self.until(self._answers)

    def _answers(self):
        with contextlib.suppress(httpx.TransportError):
            return self.get("/health").status_code == 200

    def until(self, condition, seconds=30):
        def explain():
            report = self.get("/diagnose?format=text").text if self._answers() else ""
            return f"{self.log[-6000:]}\n{report}"

        return until(condition, seconds, explain)

    def get(self, path, **kwargs):
        return HTTP.get(self.url + path, headers=self._headers, **kwargs)

    def diagnose(self):
        return self.get("/diagnose").json()

    def diagnosis_when(self, condition, seconds=30):
        return self.until(lambda: condition(diagnosis := self.diagnose()) and diagnosis, seconds)

    def status_becomes(self, status, seconds=30):
        return self.diagnosis_when(lambda diagnosis: diagnosis["status"] == status, seconds)

    def first_finding(self, seconds=30):
        return self.diagnosis_when(lambda diagnosis: diagnosis["findings"], seconds)["findings"][0]

    def await_idle(self):
        """DP engines go on with dummy steps for a while after the last request."""

        def has_stood_still():
            steps = self.metric("steps_total")
            time.sleep(0.5)
            return steps == self.metric("steps_total")

        self.until(has_stood_still)

    def incidents(self):
        return self.get("/incidents").json()["incidents"]

    def stored_incidents(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.glob("state/incidents/2*/incident.json"))]

    def from_journals(self):
        """The exit status and diagnosis of `stallscope diagnose`. With a limit of its own, it asks no sidecar."""
        done = stallscope(
            "diagnose", "--json", "--stall-seconds", self.env.get("STALLSCOPE_STALL_SECONDS", 5), env=self.env
        )
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    def from_stacks(self):
        """What `stallscope diagnose --pid` makes of it, which reads no journal: the exit status and the cause."""
        [*_, last] = (process["pid"] for process in ranks(self.diagnose()) if process["pid"])
        done = stallscope("diagnose", "--json", "--pid", last, "--stall-seconds", 2)
        assert done.stdout, done.stderr
        [cause] = json.loads(done.stdout)["findings"] or [{}]
        return done.returncode, cause.get("verdict"), cause.get("culprits"), cause.get("known_bug")

    def metric(self, name, **labels):
        samples = (s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples)
        return [s.value for s in samples if s.name == f"stallscope_{name}" and labels.items() <= s.labels.items()]


def answers(url):
    try:
        return HTTP.get(url).status_code == 200
    except httpx.TransportError:
        return False


def by_name(diagnosis):
    return {process["name"]: process for process in diagnosis["processes"]}


def ranks(diagnosis):
    return [process for process in diagnosis["processes"] if "worker" in process["roles"]]


def has_evidence(diagnosis):
    workers = ranks(diagnosis)
    return diagnosis["findings"] and all(each["stack"] and each["scheduler_output"] for each in workers)


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


ROOT = Path(__file__).parents[2]


def output(*command, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **variables}, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sidecars(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if "--autostarted" in process.cmdline() and process.environ().get("STALLSCOPE_DIR") == str(
                folder / "journals"
            ):
                found += [process] * (process.name() != "sh")
    return found
