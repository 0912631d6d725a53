"""A vLLM under STALLSCOPE_ON_HANG=rescue, and requests to it whose every part a test can see."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import HTTP, by_name, free_port, until
from tests.vllm.environments import CURRENT
from tests.vllm.servers import EAGER, ON_CPU_RUNNER, Server

DENSE_DP = ["-dp", "2", "--dtype", "float32", *EAGER, *ON_CPU_RUNNER]
CHAT_TEMPLATE = ["--chat-template", "{{ messages[0].content }}"]
KUBELET = {"User-Agent": "kube-probe/1.34"}


class Rescued(Server):
    def __init__(self, folder, flags, release=CURRENT, **settings):
        port, self._clients = free_port(), ThreadPoolExecutor(16)
        rescue = {"on_hang": "rescue", "canary_url": f"http://127.0.0.1:{port}", "stall_seconds": 2, "hang_seconds": 8}
        super().__init__(folder, flags, release=release, vllm_port=port, **({"faults": True} | rescue | settings))
        self.until(lambda: any(folder.glob("journals/*.orders")))
        self.status_becomes("healthy")

    def ask(self, tokens=8, replica=None, **more):
        return Answer(self._clients, self.vllm_url, tokens, replica, more)

    def health(self, query="", **headers):
        return HTTP.get(f"{self.vllm_url}/health{query}", headers=headers).status_code

    def processes(self):
        return by_name(self.diagnose())

    def events(self, incident=0):
        """Those of rescue, by name, with the number of requests that they list."""
        found = {}
        for event in self.stored_incidents()[incident]["events"]:
            found[event["event"]] = found.get(event["event"], 0) + len(event["requests"])
        return found


class Answer:
    def __init__(self, clients, url, tokens, replica, more):
        body = {"model": "tiny", "prompt": "w5 w6 w7", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
        self.status = self.headers = self.error = self.finish_reason = self.usage = None
        self.text, self.is_done = "", False
        route = "/v1/chat/completions" if "messages" in more else "/v1/completions"
        self._reading = clients.submit(self._read, url + route, body | more, headers)

    def _read(self, url, body, headers):
        with HTTP.stream("POST", url, json=body, headers=headers, timeout=90) as response:
            self.status, self.headers = response.status_code, response.headers
            for line in (line.removeprefix("data: ") for line in response.iter_lines()):
                self.is_done |= line == "[DONE]"
                part = json.loads(line) if line.startswith("{") else {}
                self.error, self.usage = part.get("error", self.error), part.get("usage") or self.usage
                for choice in part.get("choices", ()):
                    self.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                    self.finish_reason = choice.get("finish_reason")

    def begun(self):
        until(lambda: self.text)
        return self

    def ended(self):
        self._reading.result()
        return self

    def whole(self):
        assert (self.ended().status, self.error, self.finish_reason) == (200, None, "length")
        return self.text

    def assert_refused(self):
        assert (self.ended().status, self.headers.get("retry-after"), self.error["code"]) == (503, "1", 503)

    def assert_cut_short(self):
        assert (self.ended().status, self.error["code"], self.finish_reason, self.is_done) == (200, 503, None, False)
