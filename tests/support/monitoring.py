"""A real Prometheus and Alertmanager on the configs that Compose mounts, with a webhook as their pager."""

import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml

from tests.support.processes import HTTP, Job, answers, free_port, until

ROOT = Path(__file__).parents[2]
ALERTMANAGER = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")


class Monitoring:
    def __init__(self, stack, folder, sidecar_port):
        self.pages = []
        own, manager = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.url = f"http://{own}"

        routes = yaml.safe_load((ROOT / "docker" / "alertmanager" / "alertmanager.yaml").read_text())
        [pager] = [each for each in routes["receivers"] if each["name"] == "pager"]
        pager["webhook_configs"] = [{"url": f"http://127.0.0.1:{self._listen(stack)}"}]
        (folder / "alertmanager.yaml").write_text(yaml.safe_dump(routes))
        config = (ROOT / "docker" / "prometheus" / "prometheus.yaml").read_text().replace("alertmanager:9093", manager)
        config = config.replace("stallscope:9828", f"127.0.0.1:{sidecar_port}")
        (folder / "prometheus.yaml").write_text(config)
        shutil.copy(ROOT / "dashboards" / "alerts.yaml", folder)

        for name, command, address in (
            ("alertmanager", [ALERTMANAGER, "--storage.path=alertmanager", "--cluster.listen-address="], manager),
            ("prometheus", ["prometheus", "--storage.tsdb.path=prometheus"], own),
        ):
            flags = [f"--config.file={name}.yaml", f"--web.listen-address={address}"]
            job = stack.enter_context(Job([*command, *flags], folder / f"{name}.log"))
            until(lambda address=address: answers(f"http://{address}/-/ready"), explain=lambda job=job: job.log)

    def _listen(self, stack):
        pages = self.pages

        class Pager(BaseHTTPRequestHandler):
            def do_POST(self):
                pages.append({"at": time.time(), **json.loads(self.rfile.read(int(self.headers["Content-Length"])))})
                self.send_response_only(200)
                self.end_headers()

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Pager))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        return server.server_port

    def query(self, expr):
        answer = HTTP.get(f"{self.url}/api/v1/query", params={"query": expr}).json()
        assert answer["status"] == "success", answer
        return answer["data"]["result"]
