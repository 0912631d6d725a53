"""As in every Kubernetes set-up that we ship, vLLM is its container's first process, and autostarts a sidecar."""

import contextlib
import socket

import pytest

from stallscope_probe.from_sidecar import EXIT_SIGNAL
from tests.support.namespaces import NEEDS_ROOT
from tests.support.processes import HTTP, Job, answers, free_port, stallscope, until
from tests.support.receivers import Receiver
from tests.vllm import environments
from tests.vllm.environments import CURRENT, HERE
from tests.vllm.servers import TP, Client

pytestmark = [pytest.mark.release(CURRENT), pytest.mark.thorough, NEEDS_ROOT]


class FirstProcess(Client, Job):
    def __init__(self, folder, port, variables):
        folder.mkdir()
        self.folder, env = folder, {**environments.variables(CURRENT), **variables, "FAULT_FOLDER": str(folder)}
        container = ["unshare", "--fork", "--pid", "--mount-proc"]
        Job.__init__(self, [*container, *self._command("llama", TP, port)], folder / "log", env)
        self._await_start()


def test_the_container_ends_while_clients_wait_and_its_next_start_tells_the_rest(tmp_path):
    assert stallscope("install-probe", "--with-sidecar", tmp_path / "probe").returncode == 0
    with contextlib.ExitStack() as stack:
        receiver, port, sidecar_port = stack.enter_context(Receiver()), free_port(), free_port()
        chosen = {"autostart": "on", "on_hang": "terminate", "port": sidecar_port, "webhook_url": receiver.url}
        chosen |= {"dir": tmp_path / "journals", "state_dir": tmp_path / "state"}
        variables = {f"STALLSCOPE_{name.upper()}": str(value) for name, value in chosen.items()}
        variables["PYTHONPATH"] = f"{tmp_path / 'probe'}:{HERE / 'plugins'}"
        sidecar = f"http://127.0.0.1:{sidecar_port}"

        first = stack.enter_context(FirstProcess(tmp_path / "first", port, variables))
        until(lambda: answers(f"{sidecar}/ready"))
        # uvicorn does not exit while a request is open, and this one's body never arrives in full.
        upload = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        upload.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n")
        upload.sendall(b"Content-Type: application/json\r\n\r\n{")
        first.order("skip_gather", 1, after=7)
        for _ in range(3):
            first.complete_in_background()
        first.struck()
        until(lambda: first.process.poll() is not None, 60, lambda: first.log[-8000:])

        assert first.process.returncode == EXIT_SIGNAL
        [line] = (line for line in first.log.splitlines() if f"{sidecar}/?incident=" in line)
        assert "ERROR" in line
        assert "collective_mismatch (proved), culprit rank1" in line
        assert "stallscope: Stack of rank0" in first.log
        assert "terminating" in [body["event"] for body in receiver.bodies]

        second = stack.enter_context(
            FirstProcess(tmp_path / "second", port, {**variables, "STALLSCOPE_PROBE": "observe"})
        )
        assert second.complete()
        until(lambda: receiver.bodies[-1]["event"] == "incident_closed", explain=lambda: receiver.bodies)

        posted = [body["event"] for body in receiver.bodies if body["event"] != "status_changed"]
        assert posted == ["incident_opened", "terminating", "process_ended", "restarted", "incident_closed"]
        assert "/?incident=" not in second.log
        diagnosis = HTTP.get(f"{sidecar}/diagnose").json()
        assert diagnosis["status"] == "healthy"
        assert "with STALLSCOPE_PATCHES=off" in second.log
        assert "applied" not in {patch["state"] for patch in diagnosis["patches"]}
