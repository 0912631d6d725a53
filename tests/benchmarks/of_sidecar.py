"""What the sidecar costs, on simulated ranks that write real journals."""

import contextlib
import resource
import statistics
import tempfile
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import psutil

from stallscope import rules
from stallscope.peers import protocol
from stallscope.peers.answers import PeerAnswers
from stallscope.peers.client import Address, PeerClient
from stallscope.peers.discovery import PeerPoller, calm_seconds
from stallscope.peers.mesh import neighbour_seconds
from stallscope.sources.folder import JournalFolder
from stallscope.watch.snapshot_reader import SnapshotReader
from stallscope_probe.journal import layout
from tests.benchmarks.rows import Row
from tests.support.processes import Sidecar
from tests.support.simulation import SimulatedJob, findings_of

SECONDS = 20


@contextlib.contextmanager
def _job(**layout):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with (
        mock.patch("stallscope_probe.journal.folder._is_locked"),  # to one process, its own journals look dead
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        contextlib.closing(SimulatedJob(Path(folder), **layout)) as job,
    ):
        yield job


def _serve(job, sidecar, rate):
    """Steps of 160 replayed collectives, with a scrape every 3 s. Returns the sidecar's share of a core and its MB."""
    graphs = []
    for rank in job.ranks:
        rank.recorder.begin_capture(lambda: True)
        rank.forward(["attention", "mlp"] * 80)
        graphs += rank.recorder.end_capture()

    def run(seconds):
        began = time.monotonic()
        for number in range(int(seconds * rate)):
            for rank, graph in zip(job.ranks, graphs, strict=True):
                rank.opens().recorder.replay(graph)
            for process in job.processes:
                process.words[layout.HEARTBEAT] = time.monotonic_ns()
            if number % (3 * rate) == 0:
                sidecar.get("/metrics")
            time.sleep(max(0, began + number / rate - time.monotonic()))
        return time.monotonic() - began

    run(7)
    process = psutil.Process(sidecar.process.pid)
    before = sum(process.cpu_times()[:2])
    seconds = run(SECONDS)
    cost = (sum(process.cpu_times()[:2]) - before) / seconds, process.memory_info().rss / 1e6
    diagnosis = sidecar.diagnose()
    assert diagnosis["status"] == "healthy", (diagnosis["status"], diagnosis["findings"], diagnosis["blind_spots"])
    return cost


def sidecar(folder):
    with _job(tp=8) as job, Sidecar(folder, dir=job.folder) as watching:
        share, megabytes = _serve(job, watching, 200)
    yield Row(
        "sidecar with 8 ranks at 200 steps/s",
        f"{share:.1%} of a core, {megabytes:.0f} MB",
        "2 %, 100 MB",
        share <= 0.02 and megabytes <= 100,
    )


def _peer(stack, job, node, ranks):
    """Reads its journals when it is asked, in the benchmark's process."""
    (folder := job.folder / f"node{node}").mkdir()
    for rank in ranks:
        (job.folder / f"{rank.journal.name}.journal").rename(folder / f"{rank.journal.name}.journal")
    readings = SnapshotReader(JournalFolder(folder), rules.Limits())
    answers = PeerAnswers(readings.mesh, None, lambda: readings.latest)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with job.turn:
                readings.next()
                self.answer(answers.snapshot())

        def do_POST(self):
            self.answer(answers.operations(self.rfile.read(int(self.headers["Content-Length"]))))

        def answer(self, body):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(body)

    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    stack.callback(server.shutdown)
    return f"127.0.0.1:{server.server_port}"


def _seconds_to_a_proof(job, sidecar, culprit):
    def has_finding():
        for process in job.processes:
            process.words[layout.HEARTBEAT] = time.monotonic_ns()
        time.sleep(0.1)
        return sidecar.incidents()

    began = time.time()
    for rank in job.ranks:
        rank.opens().issue(site="attention", dtype="float16" if rank is culprit else "bfloat16").waits()
    [incident] = sidecar.until(has_finding)
    assert incident["verdict"] == "collective_mismatch"
    return incident["opened"] - began


def _ask_as_peers(stack, sidecar, count):
    """With the real client, and as often as a sidecar asks: one is its neighbour."""
    for number in range(count):
        poller = PeerPoller(PeerClient(Address("127.0.0.1", sidecar.port), None))
        poller.follow_every(calm_seconds(count) if number else neighbour_seconds(count))
        stack.callback(setattr, poller, "has_left", True)


def peers(folder):
    for count in (4, 32):
        with contextlib.ExitStack() as stack:
            job = stack.enter_context(_job(tp=8 * (count + 1)))
            stack.enter_context(job.locks())
            job.turn = threading.Lock()
            addresses = [_peer(stack, job, node, job.ranks[8 * node :][:8]) for node in range(1, count + 1)]
            watching = stack.enter_context(Sidecar(folder / str(count), dir=job.folder, peers=",".join(addresses)))
            _ask_as_peers(stack, watching, count)
            share, megabytes = _serve(job, watching, 20)
            seconds = _seconds_to_a_proof(job, watching, job.ranks[8 * (count // 2 + 1)])
        title = f"sidecar with {count} peers of 8 ranks, one group over all, answering them too"
        target = ("5 %", share <= 0.05) if count == 32 else ()
        yield Row(title, f"{share:.1%} of a core, {megabytes:.0f} MB", *target)
        yield Row("from a mismatch on its farthest peer to its proof", f"{seconds:.1f} s")


def _widened(scene, ranks):
    """One rank many times over, then the last, which may be at fault. As with peers, only some have a history."""
    *_, first, last = workers = [each for each in scene.now.processes if each.is_worker]
    clones = [
        each._replace(name=f"rank{n}", groups=tuple(side._replace(position=n, size=ranks) for side in each.groups))
        for n, each in enumerate([workers[0]] + [first] * 6 + [protocol.in_brief(first, {})] * (ranks - 8) + [last])
    ]
    whole = replace(scene.now, processes=(*clones, *(each for each in scene.now.processes if each not in workers)))
    return rules.RuleContext(whole, replace(whole))


def _milliseconds(scene, ranks):
    times = []
    for _ in range(5):
        wide = _widened(scene, ranks)
        began = time.process_time()
        rules.assess(wide)
        times.append(1000 * (time.process_time() - began))
    return statistics.median(times)


def the_rules(folder):
    for state in ("idle", "healthy", "mismatch", "deadlock"):
        with _job(tp=3) as job:
            *others, last = job.warm([1] * 170).ranks
            if state == "idle":
                for rank in job.ranks:
                    rank.awaits("rpc")
            else:
                job.engines[0].writes("rpc").awaits("reply0")
                for rank in others:
                    rank.reads("rpc").real_step().waits()
                last.reads("rpc").opens().forward()
                if state == "deadlock":
                    last.awaits("rpc")
                else:
                    (last.gathers() if state == "healthy" else last.issue()).waits()
            job.scene()
            scene = job.scene(after=1)
        assert bool(findings_of(_widened(scene, 8))) == (state in ("mismatch", "deadlock"))
        quarter, whole = _milliseconds(scene, 256), _milliseconds(scene, 1024)
        yield Row(
            f"rules over 256 and 1,024 ranks, {state}",
            f"{quarter:.0f} and {whole:.0f} ms",
            "100 ms, linear",
            whole <= min(100, 6 * quarter),
        )
