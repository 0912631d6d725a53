"""What a hang costs users: two vLLMs behind HAProxy under steady load, of which one hangs and is restarted."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx

from stallscope.cli import probe_folder
from tests.benchmarks.rows import Row
from tests.support.processes import HTTP, Job, Sidecar, answers, free_port, until
from tests.vllm import environments
from tests.vllm.servers import EAGER, ON_CPU_RUNNER, START_SECONDS, TP_ASYNC, Client

REQUESTS_PER_SECOND, WATCHED_SECONDS = 4, 75
PATIENCE_SECONDS = 15
"""From the start of a stall to the restart, for STALLSCOPE_HANG_SECONDS and for a liveness check alike."""
FAULTS = {"skip_gather": ("a proved hang", 3), "sigstop": ("a stopped rank", 8)}
CHECKS = ("/ready", "/health_generate?timeout_s=5", "/health")

HAPROXY = """
global
    log stdout format raw local0
defaults
    mode http
    log global
    log-format "request %Ts.%ms %s %ST"
    timeout connect 2s
    timeout client 30s
    timeout server 10s
    timeout check 6s
listen vllm
    bind 127.0.0.1:{port}
    option httpchk GET {check}
    default-server check inter 250ms fall 1 rise 1
"""


class Served(NamedTuple):
    at: float
    server: str
    is_ok: bool


class Supervised(Client):
    """A vLLM that is started again when it exits, and ended when its liveness check has failed for too long."""

    def __init__(self, stack, folder, flags):
        self.folder, self.port, self.liveness, self._is_over = folder, free_port(), None, False
        url = f"http://127.0.0.1:{self.port}"
        acts = {"on_hang": "terminate-confirmed", "canary_url": url, "kills_per_hour": 100}
        self.sidecar = stack.enter_context(Sidecar(folder / "sidecar", hang_seconds=PATIENCE_SECONDS, **acts))
        probe_folder.write(folder / "probe")
        self._env = environments.variables(environments.CURRENT) | {"FAULT_FOLDER": str(folder)}
        self._env["PYTHONPATH"] += f":{folder / 'probe'}"
        self._env["STALLSCOPE_DIR"] = self.sidecar.env["STALLSCOPE_DIR"]
        self._launch = self._command("llama", flags, self.port)
        self.job = Job(self._launch, folder / "log", self._env)
        thread = threading.Thread(target=self._supervise)
        thread.start()
        stack.callback(lambda: (setattr(self, "_is_over", True), thread.join(), self.job.kill()))

    def restart_without_the_probe(self):
        self._env["STALLSCOPE_PROBE"] = "off"
        self.sidecar.kill()
        self.restart()

    def restart(self):
        job = self.job
        job.kill()
        until(lambda: self.job is not job)

    def _supervise(self):
        failing_since, has_started = None, False
        while not self._is_over:
            asked = time.monotonic()
            if self.liveness and answers(self.vllm_url + self.liveness):
                failing_since, has_started = None, True
            elif self.liveness and has_started:
                failing_since = failing_since or asked
            if self.job.process.poll() is not None or time.monotonic() - (failing_since or asked) > PATIENCE_SECONDS:
                self.job.kill()
                self.job, failing_since, has_started = Job(self._launch, self.folder / "log", self._env), None, False
            time.sleep(0.5)


def _ask(port):
    with contextlib.suppress(httpx.TransportError):
        body = {"model": "tiny", "prompt": "w5", "max_tokens": 2, "ignore_eos": True}
        # HAProxy dates a request on a kept connection from the end of the one before.
        HTTP.post(f"http://127.0.0.1:{port}/v1/completions", json=body, headers={"Connection": "close"})


def _served(haproxy):
    lines = (line.split() for line in haproxy.log.splitlines() if line.startswith("request "))
    return [Served(float(at), server, status == "200") for _, at, server, status in lines]


def _trial(folder, servers, check, fault):
    """The failed requests; the seconds to the last request that the hung server got, and to its first new answer."""
    for server in servers.values():
        until(lambda server=server: answers(f"{server.vllm_url}/health"), START_SECONDS)
        server.complete()
    port, victim = free_port(), servers["hung"]
    victim.liveness = None if check == "/ready" else check
    lines = [
        f"    server {name} 127.0.0.1:{each.port} port {each.sidecar.port if check == '/ready' else each.port}\n"
        for name, each in servers.items()
    ]
    (folder / "haproxy.cfg").write_text(HAPROXY.format(port=port, check=check) + "".join(lines))
    with Job(["haproxy", "-db", "-f", "haproxy.cfg"], folder / f"{port}.log") as haproxy:
        with ThreadPoolExecutor(64) as clients:

            def load(seconds, is_enough=lambda: False):
                end = time.monotonic() + seconds
                while time.monotonic() < end and not is_enough():
                    time.sleep(1 / REQUESTS_PER_SECOND)
                    clients.submit(_ask, port)

            def answered_again():
                own = (each for each in _served(haproxy) if each.server == "hung" and each.is_ok)
                return next((each.at - struck for each in own if each.at > struck), None)

            load(5)
            victim.order(fault, 1, after=1)
            load(30, (victim.folder / "struck").exists)
            struck = victim.struck()
            load(WATCHED_SECONDS, answered_again)
        failed, back = [each for each in _served(haproxy) if not each.is_ok], answered_again()
    if back is None:
        victim.restart()
    return len(failed), max((each.at - struck for each in failed if each.server == "hung"), default=0), back


def recovery(folder):
    results = {}
    with contextlib.ExitStack() as stack:
        servers = {"hung": Supervised(stack, folder / "hung", TP_ASYNC)}
        servers["other"] = Supervised(stack, folder / "other", [*EAGER, *ON_CPU_RUNNER])
        for check in CHECKS:
            if check == CHECKS[1]:
                servers["hung"].restart_without_the_probe()
            for fault, (title, target) in FAULTS.items():
                failed, last, back = results[check, fault] = _trial(folder, servers, check, fault)
                name, is_ours = f"{title}, by {check.partition('?')[0]}", check == "/ready"
                goal = (f"{target} s", last <= target) if is_ours else ()
                yield Row(f"{name}: last request sent to it", f"{last:.1f} s", *goal)
                service = f"{back:.0f} s" if back else f"not within {WATCHED_SECONDS} s"
                yield Row(f"{name}: failed requests; full service", f"{failed}; {service}")
    for fault, (title, _) in FAULTS.items():
        ours, *others = (results[check, fault][0] for check in CHECKS)
        yield Row(f"{title}: failed requests", f"{ours} against {min(others)}", "the fewest", ours < min(others))
