"""Runs `stallscope drill` against the test servers, and gives orders to plugins/step_faults.py."""

import json
import time

from tests.support.processes import stallscope
from tests.vllm import environments

# The wait for other traffic would only add ten seconds to each drill after a server's first.
AT_ONCE = ("--quiet-seconds", 0)


def drill(server, *flags):
    """The JSON, with the exit status and the seconds that it took."""
    began = time.monotonic()
    done = stallscope("drill", server.vllm_url, "--json", *flags, env=server.env)
    with open(server.folder / "drills.log", "a") as log:
        log.write(done.stderr + done.stdout)
    assert done.stdout, done.stderr
    return json.loads(done.stdout) | {"exit": done.returncode, "seconds": time.monotonic() - began}


def bundle_of(server, found):
    file = server.folder / f"{found['incident']}.tar.gz"
    server.until(lambda: server.get(f"/incidents/{found['incident']}").json()["processes"][0]["stack"])
    file.write_bytes(server.get(f"/incidents/{found['incident']}/bundle").content)
    return file


class StepFaults:
    """Start vLLM with `variables`."""

    def __init__(self, folder):
        self._folder = folder / "step_faults"
        info = self._folder / "step_faults-0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: step_faults\nVersion: 0\n")
        (info / "entry_points.txt").write_text("[vllm.general_plugins]\nstep_faults = step_faults:install\n")
        self.variables = {
            "STEP_FAULT_FOLDER": self._folder,
            "PYTHONPATH": f"{environments.HERE / 'plugins'}:{self._folder}",
        }

    def arm(self, seed, fault=None):
        (self._folder / "struck").unlink(missing_ok=True)
        draft = self._folder / "draft"
        draft.write_text(json.dumps({"seed": seed, **({"fault": fault, "rank": 1, "after": 0} if fault else {})}))
        draft.rename(self._folder / "order")

    def struck(self):
        """The prompt, computed and scheduled tokens of each request in the step that it struck; None until then."""
        file = self._folder / "struck"
        return sorted(json.loads(file.read_text())) if file.exists() else None

    def release(self):
        (self._folder / "order").unlink(missing_ok=True)


def lengths(found):
    """As `StepFaults.struck` gives them."""
    return sorted([r["prompt_tokens"], r["computed_tokens"], r["scheduled_tokens"]] for r in found["requests"])
