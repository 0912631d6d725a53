"""A stand-in for vLLM's routes and for its sidecar's /diagnose, for what a drill decides apart from any real hang."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stallscope.model.diagnosis import DIAGNOSIS, DeploymentReport, Diagnosis, ProcessReport, StepReport
from stallscope.model.finding import Confidence, Finding, Status, Verdict

CONFIG = {"dp": 1, "max_num_seqs": 2, "max_num_batched_tokens": 32, "block_size": 8, "vocab_size": 256}


def a_finding(confidence=Confidence.PROVED, verdict=Verdict.STEP_SKEW, **more):
    fields = {"incident": "an-incident", "fingerprint": "abc", "since": time.time(), **more}
    return Finding("tiny", verdict, confidence, "The ranks differ.", ("rank1",), (), **fields)


class StandIn(ThreadingHTTPServer):
    """`on_request(body)` may block, or return a status and a message with which to refuse."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.config, self.status, self.findings, self.phase = dict(CONFIG), Status.HEALTHY, (), "serving"
        self.api_key, self.version, self.health, self.is_watched = None, "0.35.0", 200, True
        self.bodies, self.steps, self.finished, self.stepped_at = [], 0, 0, 0.0
        self.on_request, self.closing = lambda body: None, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def step(self):
        self.steps, self.stepped_at = self.steps + self.is_watched, time.time()

    def diagnose(self):
        rank = ProcessReport(
            deployment="tiny",
            name="rank0",
            roles=("worker",),
            host="",
            pid=1,
            phase=self.phase,
            steps={"real": self.steps},
            recent_steps=(StepReport(self.steps, "real", self.stepped_at, 1),),
            scheduler_output={"step": 1} if self.findings else None,
        )
        deployments = (DeploymentReport("tiny", self.status, "serving", config=self.config),)
        found = {"findings": self.findings, "processes": (rank,), "deployments": deployments}
        return Diagnosis(status=self.status, taken=time.time(), **found)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        server = self.server
        answers = {
            "/diagnose": DIAGNOSIS.dump_json(server.diagnose()).decode(),
            "/v1/models": json.dumps({"data": [{"id": "tiny", "max_model_len": 64}]}),
            "/version": json.dumps({"version": server.version}),
            "/metrics": f'vllm:request_success_total{{finished_reason="length"}} {server.finished}.0\n',
        }
        self._answer(server.health if self.path == "/health" else 200, answers.get(self.path, ""))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body | {"replica": self.headers["X-data-parallel-rank"]})
        if refusal := self.server.on_request(self.server.bodies[-1]):
            return self._answer(refusal[0], json.dumps({"error": {"message": refusal[1]}}))
        self.server.step()
        self.server.finished += 1
        return self._answer(200, "data: {}\n\n" * body["max_tokens"] if body.get("stream") else "{}")

    def _answer(self, status, text):
        key = self.server.api_key
        if key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            status, text = 401, "{}"
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())
