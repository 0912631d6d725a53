"""Real vLLM under `stallscope run`."""

import contextlib
import http.client
import json
import subprocess

from tests.support.processes import Job, Sidecar, answers, free_port, until
from tests.vllm import environments
from tests.vllm.environments import CURRENT

START_SECONDS = 240
ON_CPU_RUNNER = ["--kv-cache-memory-bytes", "64M", "--max-model-len", "1024", "--max-num-batched-tokens", "1024"]
EAGER = ["--enforce-eager", "-cc", '{"custom_ops": ["none"]}']

SPAWN = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}

TP = ["-tp", "2", "--no-async-scheduling", *EAGER, *ON_CPU_RUNNER]
TP_ASYNC = ["-tp", "2", "--async-scheduling", *EAGER, *ON_CPU_RUNNER]
PP = ["-pp", "2", *EAGER, *ON_CPU_RUNNER]
DP = ["-dp", "2", "--api-server-count", "1", "--load-format", "dummy", *EAGER, *ON_CPU_RUNNER]
_LOST_KV = {"kv_connector": "LostKV", "kv_connector_module_path": "lost_kv", "kv_role": "kv_consumer"}
LOST_KV = ["--kv-transfer-config", json.dumps(_LOST_KV)]
TRAINABLE = [*TP_ASYNC, "--worker-extension-cls", "training.Extension"]
SMALL_LLM = {"kv_cache_memory_bytes": 64 << 20, "max_model_len": 1024, "max_num_batched_tokens": 1024}
SMALL_LLM |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}
RAY_TP = [*TP_ASYNC, "--distributed-executor-backend", "ray"]
# For the release that can compile, which still has this executor.
RAY_GRAPH = [*TP, "--distributed-executor-backend", "ray", "--dtype", "float32"]
RAY_GRAPH_VARIABLES = {"VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "0", "VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE": "shm"}
RAY_DP = [*DP, "--data-parallel-backend", "ray"]


class Client:
    """Talks to `vllm serve`."""

    def _command(self, model, flags, port=None):
        self._pending = []
        self.vllm_url = f"http://127.0.0.1:{(port := port or free_port())}"
        address = ["--host", "127.0.0.1", "--port", port, "--served-model-name", "tiny", "--max-num-seqs", "8"]
        return ["vllm", "serve", environments.models() / model, *address, *flags]

    def _await_start(self):
        try:
            until(lambda: self.process.poll() is not None or answers(f"{self.vllm_url}/health"), START_SECONDS)
            assert self.process.poll() is None, self.log[-8000:]
        except BaseException:
            self.kill()
            raise

    def _ask(self, prompt, tokens, replica, **more):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, **more}
        headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
        return self._send("/v1/completions", body, headers)

    def _send(self, route, body, headers):
        connection = http.client.HTTPConnection(self.vllm_url.removeprefix("http://"), timeout=120)
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json", **headers})
        return connection

    def complete(self, prompt="w5 w6 w7", tokens=8, replica=None):
        return Request(self._ask(prompt, tokens, replica)).text()

    def complete_in_background(self, prompt="w5 w6 w7", tokens=200, replica=None, **more):
        """For a request that a fault may never let finish."""
        self._pending.append(Request(self._ask(prompt, tokens, replica, **more)))
        return self._pending[-1]

    def post(self, route, **body):
        """To one of the routes of `DEV_MODE`. `.answer()` waits for it."""
        self._pending.append(Request(self._send(route, body, {})))
        return self._pending[-1]

    def rpc(self, method, *arguments):
        return self.post("/collective_rpc", method=method, args=list(map(str, arguments)))

    def order(self, fault, rank, after=0, replica=None):
        draft = self.folder / "draft"
        draft.write_text(json.dumps({"fault": fault, "rank": rank, "after": after, "replica": replica}))
        (self.folder / "struck").unlink(missing_ok=True)
        draft.rename(self.folder / "order")

    def struck(self):
        """When the ordered fault struck."""
        file = self.folder / "struck"
        return float(until(lambda: file.exists() and file.read_text()))

    def wait(self):
        """vLLM does not exit while a client still waits for it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(2)
        self.cancel()
        return super().wait()

    def cancel(self):
        for request in self._pending:
            request.connection.close()


class Request:
    def __init__(self, connection):
        self.connection = connection

    def answer(self):
        with contextlib.closing(self.connection):
            response = self.connection.getresponse()
            body = response.read()
        assert response.status == 200, body
        return json.loads(body or "null")

    def text(self):
        with contextlib.closing(self.connection):
            answer = json.load(self.connection.getresponse())
        assert "choices" in answer, answer
        return answer["choices"][0]["text"]


class Server(Client, Sidecar):
    def __init__(
        self,
        folder,
        flags,
        model="llama",
        release=CURRENT,
        variables=None,
        faults=False,
        under=(),
        waits=True,
        vllm_port=None,
        **settings,
    ):
        env = {**environments.variables(release), **(variables or {}), **({"FAULT_FOLDER": folder} if faults else {})}
        Sidecar.__init__(self, folder, [*under, *self._command(model, flags, vllm_port)], env, **settings)
        if waits:
            self._await_start()


class BareServer(Client, Job):
    """Without stallscope."""

    def __init__(self, folder, flags, model="llama", release=CURRENT, variables=None, port=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, env = folder, {**environments.variables(release), **(variables or {})}
        Job.__init__(self, self._command(model, flags, port), folder / "log", env)
        self._await_start()


class Program(Sidecar):
    """One of the scripts in programs/, as a user would run it: alone, or as several ranks under torchrun."""

    def __init__(self, folder, script, options, release=CURRENT, ranks=None, variables=None, **settings):
        launcher = ["python"]
        if ranks:
            address = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", free_port()]
            launcher = ["torchrun", "--nproc-per-node", ranks, *address]
        options = {"models": str(environments.models()), "results": str(folder), **options}
        command = [*launcher, environments.HERE / "programs" / script, json.dumps(options)]
        super().__init__(folder, command, {**environments.variables(release), **(variables or {})}, **settings)

    def result(self, rank=0):
        """What the script wrote when its work was done. It then waits for `finish`."""
        file = self.folder / f"result{rank}.json"
        self.until(lambda: file.exists() or self.process.poll() is not None, START_SECONDS)
        assert file.exists(), self.log[-8000:]
        return json.loads(file.read_text())

    def finish(self):
        (self.folder / "finish").touch()
        return self.wait()


class Script(Client, Program):
    """programs/scripted.py with TP=2. It takes orders for faults, as a server does."""

    def __init__(self, folder, steps, llm=None, more=None, variables=None, **settings):
        self._pending = []
        options = {"steps": steps, "llm": {"tensor_parallel_size": 2, **SMALL_LLM, **(llm or {})}, **(more or {})}
        variables = {**(variables or {}), "FAULT_FOLDER": folder}
        Program.__init__(self, folder, "scripted.py", options, variables=variables, **settings)

    def reaches(self, name):
        self.until(lambda: (self.folder / f"at-{name}").exists() or self.process.poll() is not None, START_SECONDS)
        assert self.process.poll() is None, self.log[-8000:]

    def passes(self, name):
        (self.folder / f"past-{name}").touch()
