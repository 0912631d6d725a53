"""Runs a healthy vLLM under everything that might make a watchdog cry wolf."""

import collections
import contextlib
import json
import random
import signal
import sys
import threading
import time

import httpx
import psutil

from stallscope.cli import probe_folder
from tests.scorecard import awkward_clients
from tests.support.monitoring import Monitoring
from tests.support.processes import Job, Sidecar, free_port, ranks
from tests.support.receivers import Receiver
from tests.vllm import environments
from tests.vllm.offline_ray import Cluster
from tests.vllm.rescued import DENSE_DP
from tests.vllm.servers import DEV_MODE, DP, PP, RAY_TP, TRAINABLE, BareServer
from tests.vllm.trainer import Trainer

LAYOUTS = {"TP": ("llama", TRAINABLE), "PP": ("llama", PP), "DP": ("moe", DP), "Ray": ("llama", RAY_TP)}
LAYOUTS["replicas"] = ("llama", DENSE_DP)
LAYOUTS["clients"] = ("llama", awkward_clients.FLAGS)
SECONDS = 450
ORDERS_THAT_ACT = ("drains", "fails", "avoid", "leave", "lose", "wrong_since")
# 50,000 steps in half an hour, so that a soak in which vLLM did little cannot pass.
LEAST_STEPS_PER_SECOND = 50_000 / 1800


class Watch:
    """Asks the sidecar five times a second, and adds up the time in each status."""

    def __init__(self, folder, webhook):
        self.folder, self.port, self.vllm_port = folder, free_port(), free_port()
        self.settings = {"on_hang": "rescue", "canary_url": f"http://127.0.0.1:{self.vllm_port}"}
        self.settings |= {"port": self.port, "webhook_url": webhook.url, "bundle_url": (folder / "kept").as_uri()}
        self.sidecar = Sidecar(folder, **self.settings)
        self.seconds, self.findings, self.is_over = collections.Counter(), set(), False
        self.orders = collections.Counter()
        """How often an order was seen at all, and how often with each field that changes what clients get."""
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        last = time.monotonic()
        while not self.is_over:
            status = "sidecar restarting"
            with contextlib.suppress(httpx.TransportError):
                diagnosis = self.sidecar.diagnose()
                status = diagnosis["status"]
                if any(each["phase"] == "serving" and not each["ready"] for each in diagnosis["deployments"]):
                    has_served = any(rank["steps"]["real"] for rank in ranks(diagnosis))
                    status += ", drained" if has_served else ", yet to listen"
                self.findings |= {(f["verdict"], f["confidence"], f["incident"]) for f in diagnosis["findings"]}
            for file in self.folder.glob("journals/*.orders"):
                with contextlib.suppress(FileNotFoundError):
                    order = json.loads(file.read_text())
                    self.orders.update(["seen", *(name for name in ORDERS_THAT_ACT if order[name])])
            self.seconds[status] += time.monotonic() - last
            last = time.monotonic()
            time.sleep(0.2)

    def restart_sidecar(self):
        self.sidecar.kill()
        self.sidecar = Sidecar(self.folder, **self.settings)

    def steps(self):
        return max(sum(rank["steps"].values()) for rank in ranks(self.sidecar.diagnose()))

    def megabytes(self):
        pids = self.sidecar.process.pid, ranks(self.sidecar.diagnose())[0]["pid"]
        return [round(psutil.Process(pid).memory_info().rss / 1e6, 1) for pid in pids]


def burst(server, chance, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        requests = [
            server.complete_in_background(tokens=chance.randint(1, 200)) for _ in range(chance.choice((1, 1, 12)))
        ]
        for request in requests:
            request.text()


def cancel(server, chance, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        request = server.complete_in_background(tokens=900)
        time.sleep(chance.uniform(0, 0.5))
        request.connection.close()


def starve(server, chance, seconds):
    with contextlib.ExitStack() as stack:
        for _ in range(3 * psutil.cpu_count()):
            stack.enter_context(Job([sys.executable, "-c", "while True: pass"], server.folder / "hogs.log"))
        burst(server, chance, seconds)


def overload(server, chance):
    for request in [server.complete_in_background(tokens=chance.randint(20, 60)) for _ in range(200)]:
        request.text()


def train(server, chance):
    with Trainer(server) as trainer:
        for _ in range(10):
            trainer.take_turn()
            burst(server, chance, 1)
    waiting = server.complete_in_background(tokens=200)
    server.rpc("checksum_weights", 70).answer()
    waiting.text()


def soak_layout(watch, name, chance, seconds):
    if name != "Ray":
        return serve(watch, name, chance, seconds, DEV_MODE)
    with Cluster(watch.folder, watch.folder / "probe") as ray:
        return serve(watch, name, chance, seconds, ray.variables)


def be_awkward(server, chance, end):
    """Nobody else asks meanwhile, since any other answer would help the sidecar."""
    while True:
        for behaviour in awkward_clients.ALL:
            began = time.monotonic()
            behaviour(server, chance)
            print(f"{behaviour.__name__} took {time.monotonic() - began:.0f} s", file=sys.stderr)
            time.sleep(6)
        if time.monotonic() > end:
            return


def serve(watch, name, chance, seconds, more):
    folder, (model, flags), port, end = watch.folder, LAYOUTS[name], watch.vllm_port, time.monotonic() + seconds
    path = f"{folder / 'probe'}:{more.get('PYTHONPATH', environments.HERE / 'plugins')}"
    variables = {**more, "PYTHONPATH": path, "STALLSCOPE_DIR": folder / "journals", "FAULT_FOLDER": folder}
    variables |= {"STALLSCOPE_DEPLOYMENT": "soak", "STALLSCOPE_ON_HANG": "rescue"}
    if name == "PP":
        (folder / "order").write_text(json.dumps({"fault": "slow_start", "rank": 1, "after": 0}))
    with BareServer(folder, flags, model, variables=variables, port=port) as server:
        burst(server, chance, 10)
        if name == "clients":
            be_awkward(server, chance, end - 110)
        if name == "TP":
            for fault in ("compile", "torch_compile"):
                server.order(fault, 1, after=7)
                burst(server, chance, 1)
            train(server, chance)
        overload(server, chance)
        before = watch.megabytes()
        while time.monotonic() < end - 110:
            burst(server, chance, 40)
            time.sleep(8)
            cancel(server, chance, 10)
            starve(server, chance, 12)
        after = watch.megabytes()
        server.complete_in_background(tokens=900)
        watch.restart_sidecar()
        burst(server, chance, 10)
        steps = watch.steps()
        server.stop(signal.SIGTERM)
    with BareServer(folder, flags, model, variables=variables, port=port) as server:
        burst(server, chance, max(10, end - time.monotonic()))
        steps += watch.steps()
        server.stop_group(signal.SIGINT)
    print(f"| {name} | {steps} | {before[0]} to {after[0]} | {before[1]} to {after[1]} |", flush=True)
    return steps


def run(folder, seed, layouts, seconds):
    chance, began = random.Random(seed), time.monotonic()
    probe_folder.write(folder / "probe")
    with contextlib.ExitStack() as stack:
        webhook = stack.enter_context(Receiver())
        watch = Watch(folder, webhook)
        stack.callback(lambda: watch.sidecar.kill())  # noqa: PLW0108
        monitoring = Monitoring(stack, folder, watch.port)
        print("| layout | steps | sidecar's MB | rank0's MB, vLLM included |\n|---|---|---|---|", flush=True)
        steps = sum(soak_layout(watch, name, chance, seconds) for name in layouts)
        time.sleep(10)
        watch.is_over = True
    stored = [each["diagnosis"]["findings"][0] for each in watch.sidecar.stored_incidents()]
    proofs = {each for each in watch.findings if each[1] == "proved"} | {
        f["incident"] for f in stored if f["confidence"] == "proved"
    }
    print(f"\n{time.monotonic() - began:.0f} s, {steps} steps, {len(proofs)} proofs, {len(monitoring.pages)} pages.")
    print("Seconds in each status:", {status: round(seconds) for status, seconds in watch.seconds.items()})
    print(*(f"Incident: {each['summary']}" for each in stored), sep="\n")
    endings = watch.sidecar.log.count('"terminating"')
    print(f"{endings} endings, {len(webhook.asked)} posts to the webhook.")
    print("Orders of rescue:", dict(watch.orders))
    outages = [status for status in watch.seconds if status.startswith(("hung", "crashed")) or "drained" in status]
    has_worked = steps >= LEAST_STEPS_PER_SECOND * seconds * len(layouts)
    return (
        has_worked
        and list(watch.orders) == ["seen"]
        and not (stored or proofs or monitoring.pages or outages or endings)
    )
