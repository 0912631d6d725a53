"""`doctor` says whether rescue and the canary would work, before an outage shows it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from stallscope import settings
from stallscope.cli import doctor
from tests.support.processes import free_port


class ListsModels(BaseHTTPRequestHandler):
    def do_GET(self):
        is_allowed = self.headers["Authorization"] == "Bearer right"
        self.send_response_only(404 if self.path != "/v1/models" else 200 if is_allowed else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "tiny"}]}).encode())


@pytest.fixture
def url():
    with HTTPServer(("127.0.0.1", 0), ListsModels) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def line_of(topic, capsys, **given):
    doctor.run(settings.load(**given))
    return next((line for line in capsys.readouterr().out.splitlines() if line.split()[1] == topic), "")


def test_it_tries_the_canarys_address_and_token(url, tmp_path, capsys):
    def line(address, token):
        return line_of("canary", capsys, dir=tmp_path, canary_url=address, canary_token=token, on_hang="rescue")

    assert line(url, "right").startswith("ok")
    for failure, setting in (
        (line(url, "wrong"), "STALLSCOPE_CANARY_TOKEN"),
        (line(f"{url}/elsewhere", "right"), "STALLSCOPE_CANARY_URL"),
        (line(f"http://127.0.0.1:{free_port()}", "right"), "STALLSCOPE_CANARY_URL"),
        (line(None, None), "STALLSCOPE_CANARY_URL"),
    ):
        assert failure.startswith("FAIL")
        assert setting in failure


@pytest.mark.parametrize(
    ("state", "on_hang", "told"),
    [
        ({"has_order": True, "routes": True}, "report", "ok rescue tiny: rescue is armed. It can move requests"),
        ({"has_order": False}, "rescue", "FAIL rescue tiny: rescue is not armed by any sidecar."),
        (None, "rescue", "FAIL rescue tiny: rescue is not armed in vLLM."),
        (None, "report", ""),
    ],
)
def test_it_says_whether_rescue_is_armed(a_job, capsys, state, on_hang, told):
    job = a_job(tp=2).warm()
    job.frontend.journal.add_fact("identity", rescue=state)

    with job.locks():
        line = " ".join(line_of("rescue", capsys, dir=job.folder, on_hang=on_hang).split())

    assert line.startswith(told)
    assert bool(line) == bool(told)
