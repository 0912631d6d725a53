"""The commands of the README and of "Getting started" that need a real vLLM, as typed."""

import contextlib
import re
import shlex
import shutil

import pytest

from tests.support.manual import Terminal, commands
from tests.support.processes import HTTP, ROOT, answers, free_port, until
from tests.vllm import environments
from tests.vllm.environments import CURRENT
from tests.vllm.servers import EAGER, ON_CPU_RUNNER, START_SECONDS

pytestmark = [pytest.mark.release(CURRENT), pytest.mark.thorough]

GUIDE = "docs/getting-started.md"


@pytest.mark.needs("curl")
def test_getting_started_watches_a_real_server_through_a_frozen_rank(tmp_path):
    serve, doctor, top, freeze, request, diagnose, thaw = commands(GUIDE, "Watch your own vLLM")
    assert serve == commands("README.md")[-1]
    sidecar_port, vllm_port = free_port(), free_port()
    flags = [environments.models() / "llama", "--host=127.0.0.1", f"--port={vllm_port}", *EAGER, *ON_CPU_RUNNER]
    own_values = {"MODEL": shlex.join(map(str, flags)), "8000": vllm_port}
    env = environments.variables(CURRENT) | {"STALLSCOPE_PORT": str(sidecar_port), "no_proxy": "*"}
    env |= {"STALLSCOPE_DIR": f"/dev/shm/stallscope-{sidecar_port}", "STALLSCOPE_STATE_DIR": str(tmp_path / "state")}

    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, env["STALLSCOPE_DIR"], ignore_errors=True)
        first, second = (stack.enter_context(Terminal(tmp_path / name, env, ROOT, own_values)) for name in "12")
        for terminal in (first, second):
            terminal.run("\n".join(commands(GUIDE, "Install")))
        _, log = first.start(serve)
        until(lambda: answers(f"http://127.0.0.1:{vllm_port}/health"), START_SECONDS, log.read_text)

        assert answers(f"http://127.0.0.1:{sidecar_port}/")
        second.run(doctor)
        [own_values["PID"]] = re.findall(r"(?m)^rank1 +(\d+)", second.run(top).output)
        second.run(freeze)
        assert "timed out" in second.run(request, expects=28).output
        report = second.run(diagnose, expects=1).output
        assert ("rank_stalled" in report, "Culprits: rank1" in report) == (True, True), report
        second.run(thaw)
        until(lambda: HTTP.get(f"http://127.0.0.1:{sidecar_port}/diagnose").json()["status"] == "healthy")
        assert '"choices"' in second.run(request).output
