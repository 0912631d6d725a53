"""Simulated processes that write real journals, which the real reader and rules then judge.

Only the hooks, the clock's pace and the journals' locks are stood in for.
"""

import functools
import itertools
import os
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from stallscope import rules
from stallscope.model.snapshot import Vitals
from stallscope.rules import verdicts
from stallscope.sources.folder import JournalFolder
from stallscope.sources.journal import JournalFile
from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import Phase, StepKind, WaitKind
from stallscope_probe.journal.writer import Journal
from stallscope_probe.recording import recorder as recorder_module
from stallscope_probe.recording.lanes import Channel, Group, wait_word
from stallscope_probe.recording.recorder import Recorder

HIDDEN = 64
STEP = ("embedding", "attention", "mlp", "attention", "mlp")


@functools.cache
def _frame(site):
    file, _, function = site.rpartition(":")
    code = SimpleNamespace(co_name=function, co_filename=f"/vllm/{file or 'llama.py'}")
    return SimpleNamespace(f_code=code, f_lasti=0, f_lineno=1)


def findings_of(context):
    return [cause.finding for cause in verdicts.find(context)]


class Process:
    def __init__(self, job, roles, **identity):
        self.job = job
        self.recorder = Recorder(Journal(str(job.folder)))
        self.journal, self.words = self.recorder.journal, self.recorder.words
        os.fchmod(self.journal._fd, 0o644)  # tests damage journals, and hand their locks to other processes
        self.groups, self.channels, self.peers = {}, {}, {}
        self.alive, self.vitals, self.tokens = True, None, 1
        started = {"started": time.monotonic_ns(), "wall_offset": time.time_ns() - time.monotonic_ns()}
        self.journal.add_fact(
            "identity", **{"roles": roles, "deployment": job.name, "launch": job.launch, **started, **identity}
        )
        self.words[layout.HEARTBEAT] = time.monotonic_ns()
        self.recorder.enter_phase(Phase.SERVING)
        self.recorder.marks_openings = True
        job.processes.append(self)
        time.sleep(0.001)  # journals sort by the millisecond in their names

    def join(self, name, members, group_id):
        group = self.groups[name] = Group(self.journal, name, len(members), members.index(self), required=True)
        self.peers[name] = members
        self.journal.add_fact("group_id", lane=group.lane, id=f"{self.job.id}/{group_id}")

    def connect(self, name, key, *, writes):
        self.channels[name] = Channel(self.journal, f"{self.job.id}/{key}", writes=writes)

    def issue(
        self, kind="all_reduce", group="tp", site="mlp", size=None, dtype="bfloat16", op=None, root=-1, via="device"
    ):
        """Issues an operation and leaves it. `waits()` puts the process back in it."""
        size = HIDDEN * self.tokens if size is None else size
        # At a depth of 0 the recorder's frame would refer to itself, and keep the group until the collector runs.
        with mock.patch.object(recorder_module, "locate", lambda: (_frame(site), _frame(site), 1, 1)):
            self._last = self.recorder.operation(self.groups[group], (kind, via, dtype, op, root), size)
        self.words[layout.WAIT] = 0
        return self

    def replays(self, operations):
        """Captures a graph of these operations, and replays it."""
        self.recorder.begin_capture(lambda: True)
        for operation in operations:
            self.issue(**operation)
        for replay in self.recorder.end_capture():
            self.recorder.replay(replay)
        return self

    def waits(self, word=None):
        self.recorder.begin_wait(word or self._last)
        return self

    def runs(self):
        self.words[layout.WAIT] = 0
        return self

    def opens(self, kind=StepKind.REAL, tokens=1):
        self.tokens = tokens
        self.runs().recorder.open_step(kind, tokens, 1)
        return self

    def forward(self, sites=STEP):
        for site in sites:
            self.issue(site=site)
        return self

    def gathers(self):
        return self.issue("all_gather", site="logits", size=256)

    def real_step(self, tokens=1):
        return self.opens(tokens=tokens).forward().gathers()

    def dp_step(self, kind, draft_passes=0):
        self.opens(kind).recorder.forward_pass(draft=False)
        self.issue(group="dp", site="gpu_model_runner.py:execute_model", size=2)
        for _ in range(draft_passes):
            self.recorder.forward_pass(draft=True)
            self.issue(group="dp", site="spec_decode/eagle.py:propose", size=2)
        return self

    def writes(self, name):
        self.recorder.sent = self.channels[name].pass_one(foreground=True)
        self.recorder.touch()
        return self.runs()

    def reads(self, name):
        self.recorder.received = self.channels[name].pass_one(foreground=True)
        self.recorder.touch()
        return self.runs()

    def awaits(self, name):
        channel = self.channels[name]
        return self.waits(wait_word(WaitKind.READ, channel.lane) + channel.passed + 1)

    def marks(self, cause, **details):
        alive = [each.journal.name for each in self.job.processes if each.alive and each is not self]
        self.journal.set_note(cause, {"at": time.monotonic_ns(), "alive": alive, **details})
        return self

    def raises(self, error="ValueError"):
        self.recorder.break_wait()
        in_wait = bool(self.words[layout.BROKEN_WAIT])
        return self.runs().marks("raise", error=error, site=[["forward", "/vllm/llama.py", 7]], in_wait=in_wait)

    def dies(self):
        self.alive = False
        return self

    def is_seen(self, state="sleeping", last_work=0.0):
        self.vitals = Vitals(state, last_work)
        return self


class SimulatedJob:
    """A front end, and for each replica an engine with its workers."""

    def __init__(
        self, folder, tp=1, dp=1, pp=1, ep=False, has_groups=True, name="tiny", version=None, launch=None, **config
    ):
        self.folder, self.name, self.id, self.processes = folder, name, os.urandom(4).hex(), []
        self.launch = launch or self.id
        self.frontend = Process(self, ["frontend"], root=True)
        self.engines, self.ranks, self._has_groups = [], [], has_groups
        for replica in range(dp):
            shared = {"config": {"tp": tp, "dp": dp, "dp_rank": replica, **config}}
            shared["versions"] = {"vllm": version} if version else {}
            engine = Process(self, ["engine"], has_loop=True, **shared)
            engine.connect("rpc", f"rpc{replica}", writes=True)
            self.engines.append(engine)
            for local in range(tp * pp):
                worker = Process(self, ["worker"], rank=len(self.ranks), **shared)
                worker.connect("rpc", f"rpc{replica}", writes=False)
                worker.connect("reply", f"reply{len(self.ranks)}", writes=True)
                engine.connect(f"reply{local}", f"reply{len(self.ranks)}", writes=False)
                self.ranks.append(worker)
        for start in range(0, len(self.ranks), tp):
            self._group("tp", self.ranks[start : start + tp], f"tp{start}")
        for local in range(tp * pp):
            self._group("dp", self.ranks[local :: tp * pp], f"dp{local}")
        for replica, local in itertools.product(range(dp), range(tp)):
            self._group("pp", self.ranks[replica * tp * pp + local :: tp][:pp], f"pp{replica}.{local}")
        for stage in range(pp if ep else 0):
            self._group("ep", [rank for n, rank in enumerate(self.ranks) if n // tp % pp == stage], f"ep{stage}")
        self._group("dp_engines", self.engines, "engines")
        self.reader = JournalFolder(folder)
        self._before = None

    def _group(self, name, members, group_id):
        for member in members if len(members) > 1 and self._has_groups else ():
            member.join(name, members, group_id)

    def warm(self, steps=(5, 1, 1)):
        for tokens in steps:
            for rank in self.ranks:
                rank.real_step(tokens)
        return self

    def locks(self, *others):
        """In place of the locks, which one process cannot see on its own files."""
        processes = [process for job in (self, *others) for process in job.processes]

        def holder(file):
            return next((0 for p in processes if p.journal.name == file.facts.identity.key and p.alive), None)

        return mock.patch.object(JournalFile, "holder", holder)

    def scene(self, after=0.0, **more):
        """The next reading, as if `after` seconds had gone by."""
        with self.locks():
            [deployment] = self.reader.read().deployments
        vitals = {process.journal.name: process.vitals for process in self.processes}
        processes = tuple(each._replace(vitals=vitals[each.identity.key]) for each in deployment.processes)
        deployment = replace(deployment, processes=processes, taken=deployment.taken + after)
        scene, self._before = rules.RuleContext(deployment, self._before, **more), deployment
        return scene

    def diagnose(self, after=0.5):
        self.scene()
        scene = self.scene(after)
        judged = rules.assess(scene)
        return judged.status, list(judged.findings)

    def cause(self, after=0.5):
        finding = self.diagnose(after)[1][0]
        return finding.verdict, list(finding.culprits)

    def close(self):
        for process in self.processes:
            os.close(process.journal._fd)
