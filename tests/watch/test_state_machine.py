"""The real loop over real journals, locks and signals, through whatever may happen to a node, in any order.

The clocks are moved by hand, a full disk is a failing fsync, and py-spy is stood in for, as the ranks are simulated.
`STALLSCOPE_TEST_EXAMPLES=500` makes the search longer.
"""

import contextlib
import errno
import functools
import itertools
import json
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stallscope.evidence.py_spy import Dump
from stallscope.model.snapshot import Frame
from stallscope.watch import signals
from stallscope_probe.hooks.vllm import stops
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import Phase
from tests.support.lock_holders import LockHolders
from tests.support.processes import until
from tests.support.sidecars import SteppedSidecar
from tests.support.simulation import SimulatedJob

pytestmark = pytest.mark.slow


ANY = st.integers(0, 11)
NAMES = st.sampled_from(["llama-8000", "llama-8001"])


def and_await_death(kill, file):
    kill(file)
    until(lambda: file.holder() is None)


class Clocks:
    def __init__(self, stack):
        self.passed = self.stepped = 0
        monotonic, wall = time.monotonic_ns, time.time_ns
        for name, clock in {
            "time.monotonic_ns": lambda: monotonic() + self.passed,
            "stallscope_probe.recording.recorder.monotonic_ns": lambda: time.monotonic_ns(),  # noqa: PLW0108
            "time.monotonic": lambda: time.monotonic_ns() / 1e9,
            "time.time_ns": lambda: wall() + self.passed + self.stepped,
            "time.time": lambda: time.time_ns() / 1e9,
        }.items():
            stack.enter_context(mock.patch(name, clock))


class Server:
    """One start of a vLLM, and the truth about it."""

    def __init__(self, folder, name, launch):
        self.job = SimulatedJob(folder, tp=2, name=name, launch=launch)
        self.holders = LockHolders(self.job)
        self.keys = {process.journal.name for process in self.job.processes}
        self.state, self.killed = "loading", set()
        self.has_fault = self.has_hung = self.owes_incident = False
        for rank in self.job.ranks:
            rank.recorder.enter_phase(Phase.LOADING)

    def kill(self, *processes):
        self.killed.update(processes)
        self.holders.kill(*processes)


class Node(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.journals, self.servers, self.causes = self.root / "journals", [], {}
        self.clocks, self.disk_is_full, numbers = Clocks(self.stack), False, itertools.count()
        for name, stand_in in {
            "os.fsync": self._fsync,
            "stallscope.watch.signals._kill_holder": functools.partial(and_await_death, signals._kill_holder),
            "stallscope.evidence.py_spy.dump": lambda pid, native=False: Dump((Frame("f", "f.py", next(numbers)),), ()),
            "stallscope.evidence.gather._OUTPUT_WAIT_SECONDS": 0,
            "stallscope.watch.recovery._FRONT_END_SECONDS": 0,
        }.items():
            self.stack.enter_context(mock.patch(name, stand_in))
        self.sidecar = SteppedSidecar(folder=self.journals, on_hang="terminate")

    def teardown(self):
        self.stack.close()

    def _fsync(self, fd):
        if self.disk_is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def living(self, *states):
        return [each for each in self.servers if each.holders.living() and each.state in (states or [each.state])]

    def pick(self, number, *states):
        found = self.living(*states)
        return found[number % len(found)]

    def tick(self, seconds=1.5):
        """Time passes, all that can serve does, and the sidecar has its turns."""
        self.clocks.passed += int(seconds * 1e9)
        for _ in range(4):
            self._beat()
            while self.sidecar and self._poll():
                self._beat()

    def _beat(self):
        for server in self.living():
            if server.state == "serving":
                server.job.warm(steps=(1,))
            for process in server.holders.living():
                process.words[layout.HEARTBEAT] = time.monotonic_ns()

    def _poll(self):
        """Whether it set anything going."""
        with mock.patch.object(threading.Thread, "start", autospec=True) as held_back:
            self.sidecar.poll()
        for call in held_back.call_args_list:
            call.args[0].start()
            call.args[0].join()
        self.sidecar.incidents.flush()
        return held_back.called

    def stored(self):
        return [json.loads(file.read_text()) for file in self.root.glob("state/2*/incident.json")]

    @initialize(name=NAMES)
    def first_start(self, name):
        self.start(name, inherits_launch=False, loads=False)

    @precondition(lambda self: len(self.living()) < 3)
    @rule(name=NAMES, inherits_launch=st.booleans(), loads=st.booleans())
    def start(self, name, inherits_launch, loads):
        server = Server(self.journals, name, self.servers[-1].job.launch if inherits_launch else None)
        self.stack.callback(server.job.close)
        self.stack.callback(server.holders.close)
        self.servers.append(server)
        if not loads:
            self._serve(server)
        self.tick()

    def _serve(self, server):
        server.state = "serving"
        for rank in server.job.ranks:
            rank.recorder.enter_phase(Phase.SERVING)
        server.job.warm()

    @precondition(lambda self: self.living("loading"))
    @rule(which=ANY)
    def finish_loading(self, which):
        self._serve(self.pick(which, "loading"))
        self.tick()

    @precondition(lambda self: self.living("serving"))
    @rule(which=ANY)
    def mismatch_that_does_not_hang(self, which):
        server = self.pick(which, "serving")
        server.has_fault = True
        for rank, dtype in zip(server.job.ranks, ("bfloat16", "float16"), strict=True):
            rank.opens().issue(site="embedding", dtype=dtype).forward(("attention", "mlp") * 2).gathers()
        self.tick()

    @precondition(lambda self: self.living("serving"))
    @rule(which=ANY, seconds=st.sampled_from([2, 8, 70]))
    def pause(self, which, seconds):
        server = self.pick(which, "serving")
        server.state = "paused"
        server.job.ranks[0].opens().issue(site="embedding").waits()
        self.tick(seconds)

    @precondition(lambda self: self.living("paused"))
    @rule(which=ANY)
    def go_on(self, which):
        server = self.pick(which, "paused")
        server.state = "serving"
        server.job.ranks[1].opens().issue(site="embedding")
        for rank in server.job.ranks:
            rank.forward(("attention", "mlp") * 2).gathers()
        server.job.warm(steps=(1,) * 4)
        self.tick()

    @precondition(lambda self: self.living("serving"))
    @rule(which=ANY, loses_a_rank=st.booleans())
    def hang(self, which, loses_a_rank):
        server = self.pick(which, "serving")
        server.state, server.has_fault, server.has_hung, server.owes_incident = "hung", True, True, True
        server.job.ranks[0].opens().forward().gathers().waits()
        server.job.ranks[1].opens().forward().opens().issue(site="embedding").waits()
        if loses_a_rank:
            server.kill(server.job.ranks[1])
        self.tick()

    @precondition(lambda self: self.living("serving"))
    @rule(which=ANY)
    def hang_and_start_again_with_no_sidecar(self, which):
        server, self.sidecar = self.pick(which, "serving"), None
        self.hang(which, loses_a_rank=False)
        server.kill(*server.job.processes)
        self.start(server.job.name, inherits_launch=False, loads=False)
        self.restart_sidecar(stays_down=False)

    @precondition(lambda self: self.living())
    @rule(which=ANY)
    def stop(self, which):
        server = self.pick(which)
        front, engine = server.job.frontend, server.job.engines[0]
        stops.mark(front.recorder, "signal")
        stops.mark(engine.recorder, "teardown")
        server.kill(*server.job.processes)
        self.tick()

    @precondition(lambda self: self.living())
    @rule(which=ANY, one_by_one=st.booleans())
    def kill(self, which, one_by_one):
        server = self.pick(which)
        server.state, server.has_fault = "dying", True
        if one_by_one:
            server.kill(server.job.ranks[0])
            self.tick(0.3)
        server.kill(*server.job.processes)
        self.tick()

    @rule(which=ANY, size=st.sampled_from([100, layout.FACTS_OFFSET + 300, layout.RINGS_OFFSET + 500, layout.SIZE]))
    def copy(self, which, size):
        if originals := self._journals():
            copy = self.journals / f"copy{which}.journal"
            copy.unlink(missing_ok=True)
            shutil.copy(originals[which % len(originals)], copy)
            os.truncate(copy, size)
        self.tick()

    @rule(chosen=st.sets(ANY, min_size=1, max_size=6))
    def sweep(self, chosen):
        ended = [server for server in self.servers if not server.holders.living()]
        dead = [(server, file) for server in ended for file in self._journals() if file.stem in server.keys]
        for server, file in (dead[number % len(dead)] for number in chosen if dead):
            file.unlink(missing_ok=True)
            server.owes_incident &= any(each["run"] in server.keys for each in self.stored())
        self.tick()

    def _journals(self):
        return [
            path
            for s in self.servers
            for p in s.job.processes
            if (path := self.journals / f"{p.journal.name}.journal").exists()
        ]

    @rule(stays_down=st.booleans())
    def restart_sidecar(self, stays_down):
        self.sidecar = (
            None if stays_down and self.sidecar else SteppedSidecar(folder=self.journals, on_hang="terminate")
        )
        self.tick()

    @rule()
    def fill_or_free_the_disk(self):
        self.disk_is_full = not self.disk_is_full
        self.tick()

    @rule(seconds=st.sampled_from([-86400, -30, 30, 86400]))
    def step_the_clock(self, seconds):
        self.clocks.stepped += seconds * 10**9
        self.tick()

    @rule()
    def wait_a_quarter_of_an_hour(self):
        self.tick(900)

    @invariant()
    def nothing_outside_a_hung_run_is_signalled(self):
        for server in self.servers:
            assert server.has_hung or {*server.holders.living(), *server.killed} == set(server.job.processes)

    @invariant()
    def nothing_is_proved_without_a_fault(self):
        faulty = {key for server in self.servers if server.has_fault for key in server.keys}
        known = self.sidecar.incidents if self.sidecar else None
        for incident in (known.get(each.id) for each in known.summaries()) if known else ():
            assert incident.run in faulty or all(f.confidence == "suspected" for f in incident.diagnosis.findings)

    @invariant()
    def the_only_living_deployment_gets_no_503_while_it_serves(self):
        if self.sidecar and [server.state for server in self.living()] == ["serving"]:
            assert self.sidecar.diagnosis().status not in ("hung", "crashed")

    @invariant()
    def every_hang_has_an_incident(self):
        if self.sidecar and not self.disk_is_full:
            recorded = {
                each["run"]
                for each in self.stored()
                if any(
                    f["verdict"] == "collective_mismatch" and not f.get("outlived")
                    for f in each["diagnosis"]["findings"]
                )
            }
            # A start that hangs before a sidecar has seen it serve is a failed restart of the outage before it.
            restarts = (start for incident in self.stored() for start in incident["restarts"] if start["cause"])
            recorded |= {start["run"] for start in restarts if start["cause"]["verdict"] == "collective_mismatch"}
            assert all(server.keys & recorded for server in self.servers if server.owes_incident)

    @invariant()
    def a_hang_is_ended_unless_three_were(self):
        if self.sidecar and not self.disk_is_full and sum(bool(each["terminated"]) for each in self.stored()) < 3:
            assert not self.living("hung")

    @invariant()
    def a_stored_cause_never_changes(self):
        for incident in self.stored():
            cause, stacks = (
                incident["diagnosis"]["findings"][0],
                [p["stack"] for p in incident["diagnosis"]["processes"]],
            )
            if any(stacks):
                assert self.causes.setdefault(incident["id"], (cause, stacks)) == (cause, stacks)


@pytest.mark.parametrize("clock_step", [0, -86400])
def test_a_restart_that_served_gets_an_incident_for_a_hang_that_no_sidecar_saw(clock_step):
    node = Node()
    with node.stack:
        node.first_start("llama-8000")
        for _ in range(2):
            node.hang_and_start_again_with_no_sidecar(0)
            node.step_the_clock(clock_step)

        assert [incident["verdict"] for incident in node.stored()] == ["collective_mismatch"] * 2


TestNode = Node.TestCase
TestNode.settings = settings(
    max_examples=int(os.environ.get("STALLSCOPE_TEST_EXAMPLES", "40")),
    stateful_step_count=20,
    suppress_health_check=list(HealthCheck),
)
