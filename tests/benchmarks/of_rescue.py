"""What clients get under STALLSCOPE_ON_HANG=rescue, at four requests a second through the official OpenAI client.

STALLSCOPE_TEST_TRIALS sets how often each fault strikes. An answer is compared with that of the healthy server.
"""

import contextlib
import http.server
import json
import os
import random
import signal
import threading
import time

from stallscope.cli import probe_folder
from tests.benchmarks.rows import Row
from tests.support.processes import Job, Sidecar, answers, by_name, free_port, until
from tests.vllm import environments
from tests.vllm.rescued import DENSE_DP, Rescued
from tests.vllm.servers import START_SECONDS, TP_ASYNC, Client

TRIALS = int(os.environ.get("STALLSCOPE_TEST_TRIALS") or 20)
PROGRAMS = environments.HERE / "programs"
# The short answers are the ones that can end between a divergence and its proof.
REQUESTS = [(f"w{3 + n} w{40 + n} w{90 + n}", tokens) for n, tokens in enumerate((2, 40, 5, 60, 1, 10, 25))]
HANG_SECONDS = 8

HAPROXY = """
defaults
    mode http
    timeout connect 2s
    timeout client 120s
    timeout server 120s
    option http-buffer-request
    retries 3
    retry-on all-retryable-errors
    option redispatch 1
listen vllm
    bind 127.0.0.1:{port}
    option httpchk GET /health
    default-server check inter 250ms fall 1 rise 1
    server victim 127.0.0.1:{victim} weight 9
    server other 127.0.0.1:{other} weight 1
"""


class Load(Job):
    def __init__(self, folder, url):
        (folder / "requests.json").write_text(json.dumps(REQUESTS))
        python = environments.folder(environments.CURRENT) / "bin" / "python"
        command = [python, "-u", PROGRAMS / "openai_load.py", url, folder / "requests.json"]
        super().__init__(command, folder / "load.log", {"PATH": os.environ["PATH"]})
        until(lambda: len(self.outcomes()) > len(REQUESTS), 60)

    def outcomes(self):
        return [json.loads(line) for line in self.log.splitlines(keepends=True) if line.endswith("}\n")]

    def since(self, struck):
        """The outcomes of the requests that were under way then or came later, once none of those is missing."""
        now = time.time()

        def are_all_in():
            sent = sorted(outcome["sent"] for outcome in self.outcomes())
            return sent[-1] > now and sum(at <= now for at in sent) >= int((now - sent[0]) * 4) + 1

        until(are_all_in, 130)
        return [outcome for outcome in self.outcomes() if outcome["ended"] > struck and outcome["sent"] <= now]


def _rows(title, trials, references, target):
    """`trials` has the outcomes of each trial."""
    outcomes = [outcome for trial in trials for outcome in trial]
    waits = sorted(max(outcome["wait"] for outcome in trial) for trial in trials)
    goal = (f"{target} s", waits[-1] <= target) if target else ()
    yield Row(
        f"{title}, {len(trials)} trials: longest wait (median)",
        f"{waits[-1]:.1f} s ({waits[len(waits) // 2]:.1f} s)",
        *goal,
    )
    wrong = sum(not found["error"] and found["text"] != references[found["prompt"]] for found in outcomes)
    yield Row(f"{title}: answers without an error that differ", f"{wrong} of {len(outcomes)}", "none", not wrong)
    failed = [outcome for outcome in outcomes if outcome["error"]]
    begun = [outcome for outcome in failed if outcome["text"]]
    lost, astray = len(failed) - len(begun), sum(not references[o["prompt"]].startswith(o["text"]) for o in begun)
    cut = f"{lost}; {len(begun)} streams had begun, {astray} with wrong tokens"
    cut += "".join(sorted({f"; {outcome['error'][:100]}" for outcome in failed if not outcome["text"]}))
    yield Row(f"{title}: requests lost", cut, "none, but for begun streams", not lost)


def replicas(folder):
    """One of two dense replicas is stopped or wedged, and is let go once it has been routed around."""
    chance = random.Random(0)
    with Rescued(folder, [*DENSE_DP, "--api-server-count", 1], stall_seconds=5, hang_seconds=60) as server:
        references = {prompt: server.complete(prompt, tokens) for prompt, tokens in REQUESTS}
        pids = [by_name(server.diagnose())[f"rank{replica}"]["pid"] for replica in (0, 1)]
        with Load(folder, server.vllm_url) as load:
            for fault in ("stopped", "wedged"):
                trials = []
                for replica in (trial % 2 for trial in range(TRIALS)):
                    server.order("stuck_in_sampling", 0, after=chance.randrange(40), replica=replica)
                    struck = server.struck()
                    if fault == "stopped":
                        os.kill(pids[replica], signal.SIGSTOP)
                    server.status_becomes("degraded")
                    trials.append(load.since(struck))
                    (folder / "struck").unlink()
                    os.kill(pids[replica], signal.SIGCONT)
                    server.status_becomes("healthy")
                yield from _rows(f"one of two replicas {fault}", trials, references, 10)


class Restarted(Client):
    """A vLLM with TP=2 that is started again whenever it ends, beside `stallscope serve`."""

    def __init__(self, stack, folder):
        self.folder, self.port = folder, free_port()
        rescue = {"on_hang": "rescue", "canary_url": f"http://127.0.0.1:{self.port}", "kills_per_hour": 100}
        self.sidecar = stack.enter_context(Sidecar(folder / "sidecar", hang_seconds=HANG_SECONDS, **rescue))
        probe_folder.write(folder / "probe")
        env = environments.variables(environments.CURRENT) | {"FAULT_FOLDER": str(folder)}
        env |= {name: self.sidecar.env[name] for name in ("STALLSCOPE_DIR", "STALLSCOPE_ON_HANG")}
        env["PYTHONPATH"] += f":{folder / 'probe'}"
        _, *arguments = self._command("llama", TP_ASYNC, self.port)
        stack.enter_context(Job(["python", PROGRAMS / "fork_server.py", *arguments], folder / "log", env))

    def await_service(self):
        until(
            lambda: answers(f"{self.vllm_url}/health") and self.sidecar.diagnose()["status"] == "healthy", START_SECONDS
        )


def _stand_in(references):
    """The second server. It gives the reference answers, so that the benchmark needs only one vLLM."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = json.dumps({"choices": [{"text": references[asked["prompt"]]}]})
            self._send(
                *(("text/event-stream", f"data: {answer}\n\n") if asked["stream"] else ("application/json", answer))
            )

        def _send(self, kind, body):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *args):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def _behind_haproxy(folder, faults):
    """`faults` gives each title the fault, its rank, the range of chances to let pass, and the target."""
    chance = random.Random(0)
    with contextlib.ExitStack() as stack:
        victim, port = Restarted(stack, folder), free_port()
        victim.await_service()
        references = {prompt: victim.complete(prompt, tokens) for prompt, tokens in REQUESTS}
        other = _stand_in(references)
        stack.callback(other.shutdown)
        (folder / "haproxy.cfg").write_text(HAPROXY.format(port=port, victim=victim.port, other=other.server_port))
        stack.enter_context(Job(["haproxy", "-db", "-f", "haproxy.cfg"], folder / "haproxy.log"))
        load = stack.enter_context(Load(folder, f"http://127.0.0.1:{port}"))
        for title, (fault, rank, chances, target) in faults.items():
            trials = []
            for _ in range(TRIALS):
                victim.await_service()
                run = victim.sidecar.diagnose()["deployments"][0]["run"]
                victim.order(fault, rank, after=10 + chance.randrange(chances))
                struck = victim.struck()
                victim.sidecar.diagnosis_when(lambda now, run=run: now["deployments"][0]["run"] != run, 120)
                trials.append(load.since(struck))
            yield from _rows(title, trials, references, target)


def skew(folder):
    return _behind_haproxy(folder, {"the output rank skips a gather": ("skip_gather", 0, 60, 3)})


def death(folder):
    return _behind_haproxy(folder, {"a rank is killed": ("sigkill", 1, 300, 3)})


def stall(folder):
    """A stall is confirmed only after STALLSCOPE_HANG_SECONDS, so its wait has no target."""
    faults = {"a rank is stopped": ("sigstop", 1, 300, None), "a rank is wedged": ("stuck_in_step", 1, 300, None)}
    return _behind_haproxy(folder, faults)
