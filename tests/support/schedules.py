"""Random schedules of TP, PP, DP and EP steps for a simulated job."""

import collections
import contextlib
import itertools
import random
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import strategies as st

from stallscope.sources.journal import JournalFile
from stallscope_probe.journal.layout import BUSY, StepKind
from stallscope_probe.recording.operation import transfer
from tests.support.simulation import STEP, SimulatedJob

ROUNDS, MEETING_EVERY = 9, 3
sizes = {"tp": st.integers(1, 3), "dp": st.integers(1, 3), "pp": st.integers(1, 2), "ep": st.booleans()}
layouts = st.fixed_dictionaries(sizes).filter(lambda x: x["tp"] * x["dp"] > 1 and x["tp"] * x["dp"] * x["pp"] < 10)


class Schedule:
    """Each process is a generator that yields the condition on which it may go on."""

    def __init__(self, job, tp, chance, is_async, fault=None):
        self.job, self.chance, self.is_async, self.fault = job, chance, is_async, fault
        self.width = len(job.ranks) // len(job.engines)
        self.output = self.width - tp
        self.on_gpu = chance.random() < 0.5
        self.first_bad = None
        self.orders = [[] for _ in job.engines]
        self.held = collections.deque()
        programs = [*map(self.engine, range(len(job.engines))), *map(self.worker, range(len(job.ranks))), self.copier()]
        self.waiting = dict.fromkeys(programs, lambda: True)

    def advance(self, turns):
        """Returns whether anyone could move."""
        for _ in range(turns):
            ready = [program for program, may_go_on in self.waiting.items() if may_go_on()]
            if not ready:
                return False
            program = self.chance.choice(ready)
            self.waiting[program] = next(program, lambda: False)
        return True

    def collective(self, process, members, group, **operation):
        process.issue(group=group, **operation).waits()
        number = process.groups[group].count
        yield lambda: all(member.groups[group].count >= number for member in members)
        process.runs()

    def engine(self, replica):
        engine, output = self.job.engines[replica], self.job.ranks[replica * self.width + self.output].channels["reply"]
        reply = f"reply{self.output}"

        def settle(outstanding):
            while engine.channels["rpc"].passed - engine.channels[reply].passed > outstanding:
                engine.awaits(reply)
                yield lambda: output.passed > engine.channels[reply].passed
                engine.reads(reply)

        for done in range(1, ROUNDS + 1):
            kinds = (
                [["real"], ["dummy"], ["empty", "dummy"]]
                if len(self.job.engines) > 1
                else [["real"], ["empty", "real"]]
            )
            for kind in self.chance.choice(kinds):
                self.orders[replica].append((kind, self.chance.randint(1, 9), done))
                engine.writes("rpc")
                yield from settle(1 if self.is_async and kind == "real" else 0)
            engine.recorder.round += 1
            if len(self.job.engines) > 1 and done % MEETING_EVERY == 0:
                yield from self.collective(engine, self.job.engines, "dp_engines", size=2)
        yield from settle(0)

    def worker(self, rank):
        worker, (replica, local) = self.job.ranks[rank], divmod(rank, self.width)
        orders = self.orders[replica]
        for index in itertools.count():
            worker.awaits("rpc")
            yield lambda index=index: len(orders) > index
            worker.reads("rpc")
            yield lambda: True
            kind, tokens, done = orders[index]
            if kind == "empty":
                worker.recorder.empty_step()
            else:
                yield from self.step(rank, kind, tokens, done)
            if local == self.output:
                worker.channels["reply"].promise()
                self.held.append((worker, self.device_is_done(worker)))

    def device_is_done(self, worker):
        counts = {name: group.count for name, group in worker.groups.items()}
        return lambda: all(peer.groups[name].count >= counts[name] for name in counts for peer in worker.peers[name])

    def transfer(self, worker, *, sends):
        group, stages = worker.groups["pp"], worker.peers["pp"]
        word = transfer(worker.recorder, group, "device", 1 - group.index, 0, sends=sends)
        if not sends:
            worker.waits(word)
            [own] = group.pairs.values()
            yield lambda: any(end.passed >= own.passed for end in stages[0].groups["pp"].pairs.values())
            worker.runs()

    def step(self, rank, kind, tokens, done):
        worker = self.job.ranks[rank]
        worker.opens(StepKind.REAL if kind == "real" else StepKind.DUMMY, tokens).words[BUSY] = 1
        stage = worker.groups["pp"].index if "pp" in worker.groups and kind == "real" else None
        if stage == 1:
            yield from self.transfer(worker, sends=False)
        plan = [{"group": "dp", "site": "sync", "size": 2, "via": "cpu"}]
        for site in STEP:
            plan += [{"group": "tp", "site": site}, {"group": "ep", "kind": "dispatch", "size": 0}][
                : 1 + (site == "mlp")
            ]
        plan += [{"group": "tp", "kind": "all_gather", "site": "logits"}] * (kind == "real")
        plan = [each for each in plan if each["group"] in worker.groups]
        if self.fault and (rank, done) == self.fault[:2]:
            *before, bad = plan[: self.fault[2] % len(plan) + 1]
            bad["dtype"], group = "float16", bad["group"]
            self.first_bad = group, worker.groups[group].count + sum(each["group"] == group for each in before) + 1
        while plan:
            if not self.on_gpu or plan[0]["group"] == "dp":
                yield from self.collective(worker, worker.peers[plan[0]["group"]], **plan.pop(0))
                continue
            # The host runs ahead of its device, eagerly or by graphs of any length.
            if length := self.chance.choice((0, 0, 2, 99)):
                worker.replays(plan[:length])
            else:
                worker.issue(**plan[0])
            del plan[: max(1, length)]
            yield lambda: True
        if stage == 0:
            yield from self.transfer(worker, sends=True)
        if not self.is_async:
            yield self.device_is_done(worker)
        worker.words[BUSY] = 0

    def copier(self):
        """The threads that write replies which their workers have handed over."""
        while True:
            yield lambda: any(is_done() for _, is_done in self.held)
            entry = next(each for each in self.held if each[1]())
            self.held.remove(entry)
            entry[0].channels["reply"].pass_one(foreground=False)


@contextlib.contextmanager
def running(layout, seed, is_async, fault=None):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(SimulatedJob(Path(folder), **layout)) as job:
        schedule, read = Schedule(job, layout["tp"], random.Random(seed), is_async, fault), JournalFile._words

        def read_as_they_go_on(file):
            schedule.advance(schedule.chance.choice((0, 0, 0, 0, 0, 0, 1, 9)))
            return read(file)

        with mock.patch.object(JournalFile, "_words", read_as_they_go_on):
            yield schedule
