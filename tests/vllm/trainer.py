import subprocess

from tests.support.processes import Job, free_port, until
from tests.vllm import environments


class Trainer(Job):
    """A process that is no part of vLLM, and shares a gloo group with a `TRAINABLE` server's workers."""

    def __init__(self, server):
        self._server, program = server, ["python", environments.HERE / "plugins" / "training.py"]
        env = environments.variables(environments.CURRENT)
        super().__init__(program, server.folder / "trainer.log", env, stdin=subprocess.PIPE)
        until(lambda: "trainer is up" in self.log, 120, lambda: self.log)
        self.tell("join", port := free_port())
        server.rpc("join_trainer", port).answer()

    def tell(self, *words):
        self.process.stdin.write(f"{' '.join(map(str, words))}\n".encode())
        self.process.stdin.flush()

    def sync(self):
        self.tell("send")
        assert self._server.rpc("receive_weights").answer() == {"results": ["4096", "4096"]}

    def take_turn(self):
        """As an RL loop does between two rollouts."""
        self._server.post("/sleep?level=1").answer()
        self._server.post("/wake_up?tags=weights").answer()
        self.sync()
        self._server.post("/wake_up?tags=kv_cache").answer()
