"""A front end's journal opens before vLLM has a config, and says when the Rust front end listens."""

import os
import socket
import subprocess
import sys
import types

import pytest

from stallscope.sources.folder import JournalFolder
from stallscope_probe.hooks.vllm import hand_overs
from stallscope_probe.recording.state import STOPS
from tests.support.processes import until

# As `vllm serve` does, it loads the plugins first. It waits for a line, which says whether its config can be made.
PROGRAM = """
import sys, types
import stallscope_probe

class EngineArgs:
    def create_engine_config(self):
        return types.SimpleNamespace(model_config=types.SimpleNamespace(model="/models/llama"))

sys.modules["vllm.engine.arg_utils"] = types.ModuleType("vllm.engine.arg_utils")
sys.modules["vllm.engine.arg_utils"].EngineArgs = EngineArgs
stallscope_probe.register()
print("loaded", flush=True)
if input() == "valid":
    EngineArgs().create_engine_config()
"""


def serve(folder, arguments, config):
    """The deployments' names once the plugin has loaded, and after the program has ended."""

    def names():
        return [deployment.name for deployment in JournalFolder(folder / "journals").read().deployments]

    (folder / "vllm").write_text(PROGRAM)
    env = {**os.environ, "STALLSCOPE_DIR": str(folder / "journals")}
    command = [sys.executable, folder / "vllm", *arguments.split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True) as program:
        assert program.stdout.readline() == "loaded\n"
        at_first = names()
        program.communicate(f"{config}\n")
    return at_first, names()


@pytest.mark.parametrize(
    ("arguments", "early_names"),
    [
        ("serve /models/llama", ["llama-8000"]),
        ("serve /models/other --port 8001 --served_model_name llama alias", ["llama-8001"]),
        ("serve --model /models/llama", ["llama-8000"]),
        ("serve --help=all", []),
        ("bench serve", []),
    ],
)
def test_vllm_serve_has_its_name_at_once_and_leaves_no_journal_without_a_config(tmp_path, arguments, early_names):
    assert serve(tmp_path, arguments, "mistyped") == (early_names, [])


def test_the_journal_stays_once_there_is_a_config(tmp_path):
    assert serve(tmp_path, "serve /models/llama", "valid") == (["llama-8000"], ["llama-8000"])


def test_a_release_without_the_rust_front_end_is_left_alone():
    module = types.SimpleNamespace()

    hand_overs.watch_rust_front_end(module)

    assert vars(module) == {}


def test_the_rust_front_end_has_listened_once_its_socket_does(a_job, monkeypatch):
    class RustFrontendProcessManager:
        def __init__(self, binary_path, sock):
            self.socket_of_child = sock.dup()
            sock.close()

    def has_listened():
        return job.scene().now.by_name["frontend0"].identity.has_listened

    job = a_job()
    monkeypatch.setattr(STOPS, "recorder", job.frontend.recorder)
    hand_overs.watch_rust_front_end(types.SimpleNamespace(RustFrontendProcessManager=RustFrontendProcessManager))
    made = socket.socket()
    made.bind(("127.0.0.1", 0))
    with RustFrontendProcessManager("vllm-rs", sock=made).socket_of_child as listener:
        assert not has_listened()

        listener.listen()
        assert until(has_listened)
