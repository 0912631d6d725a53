"""Blocks functions that a request passes through, chosen by seed, and holds the sidecar against what a client gets."""

import collections
import contextlib
import itertools
import json
import random
import statistics
import subprocess
import threading
import time
from typing import NamedTuple

import httpx

from stallscope.rules import Limits
from tests.support.processes import until
from tests.vllm import environments
from tests.vllm.places import Places
from tests.vllm.servers import EAGER, ON_CPU_RUNNER, TP_ASYNC, Server

LAYOUTS = {"tp2": TP_ASYNC, "tp1": [*EAGER, *ON_CPU_RUNNER]}
DEFAULT_STALL_SECONDS = Limits().stall_seconds
PARTS = ("API server's coroutines", "API server", "engine", "workers")
CLIENT_TIMEOUT, TARGET_SECONDS, LEAST_SHARE_IN_STACKS = 10, 15, 0.95
# A block is released as soon as its incident has stacks. One in so many is held until the client has given up.
HELD_ONE_IN = 11

_CHAT = {"messages": [{"role": "user", "content": "Say something."}]}
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
REQUESTS = {
    "completion": lambda number: ("/v1/completions", {"prompt": f"Number {number} is"}),
    "chat": lambda number: ("/v1/chat/completions", _CHAT),
    "stream": lambda number: ("/v1/chat/completions", {**_CHAT, "stream": True}),
    # A new schema each time, so that a grammar is compiled.
    "grammar": lambda number: (
        "/v1/chat/completions",
        {**_CHAT, "structured_outputs": {"json": {**_SCHEMA, "title": f"t{number}"}}},
    ),
}


class Client:
    """Keeps asking in each of the four ways, one request at a time in each."""

    def __init__(self, url):
        self._url, self._is_over = url, threading.Event()
        self.answered = dict.fromkeys(REQUESTS, 0.0)
        """When the last request was sent that got its whole answer."""
        self.failed = 0.0
        """When a request last ended without one."""
        self.failure = ""
        self._waiting = {}
        self._threads = [threading.Thread(target=self._ask, args=(way,), daemon=True) for way in REQUESTS]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        self._is_over.set()

    def longest_wait(self):
        return time.time() - min(self._waiting.copy().values(), default=time.time())

    def is_answered_since(self, moment):
        return min(self.answered.values()) > moment

    def _ask(self, way):
        with httpx.Client(base_url=self._url, timeout=CLIENT_TIMEOUT, trust_env=False) as http:
            for number in itertools.count():
                route, body = REQUESTS[way](number)
                self._waiting[way] = sent = time.time()
                try:
                    response = http.post(route, json={"model": "tiny", "max_tokens": 4, **body}).raise_for_status()
                    if '"error"' in response.text:
                        raise httpx.HTTPError(response.text)
                    self.answered[way] = sent
                except httpx.HTTPError as error:
                    self.failed, self.failure = time.time(), f"{way}: {error!r}"
                del self._waiting[way]
                if self._is_over.wait(0.2):
                    return


class Trial(NamedTuple):
    layout: str
    seed: int
    place: str
    is_unanswered: bool
    """The truth: a request waited until the block was released, or until its client gave up."""
    found_after: float | None
    verdict: str | None
    is_in_stacks: bool
    ready_after: float | None
    incidents: int
    was_held: bool
    was_drained: bool
    serves_others: bool
    """Requests of some way were still answered when the block was released."""

    stall_seconds: float = DEFAULT_STALL_SECONDS

    @property
    def misses(self):
        """A shorter stall time makes a trial quicker, and must not make the target easier."""
        limit = TARGET_SECONDS - (DEFAULT_STALL_SECONDS - self.stall_seconds)
        checks = {
            "not found in time": self.is_unanswered and (self.found_after is None or self.found_after > limit),
            "drained while it served others": self.was_drained and self.serves_others,
            "not ready in time": self.ready_after is None or self.ready_after > TARGET_SECONDS,
            f"{self.incidents} incidents": self.incidents > 1 or (self.is_unanswered and not self.incidents),
        }
        return [miss for miss, applies in checks.items() if applies]


def tokenizer_flags(folder):
    python = environments.folder(environments.CURRENT) / "bin" / "python"
    subprocess.run([python, environments.HERE / "programs" / "make_tokenizer.py", folder / "tokenizer"], check=True)
    return ["--tokenizer", folder / "tokenizer"]


class Bench:
    """One server and its client, for any number of trials."""

    def __init__(self, stack, folder, layout, server_type=Server, stall_seconds=DEFAULT_STALL_SECONDS):
        self._layout, self._stall_seconds, self.places = layout, stall_seconds, Places(folder)
        flags = [*LAYOUTS[layout], *tokenizer_flags(folder)]
        self.server = stack.enter_context(
            server_type(folder, flags, variables=self.places.variables, stall_seconds=stall_seconds)
        )
        self.client = stack.enter_context(Client(self.server.vllm_url))
        self._await_answers()  # so that what runs only for the first request is not recorded
        with self.places.recording():
            self._await_answers()
            self._await_answers()
        self.recorded = self.places.recorded()
        self.server.status_becomes("healthy", 90)

    def _await_answers(self):
        began = time.time()
        until(lambda: self.client.is_answered_since(began), 60, lambda: self.client.failure + self.server.log[-6000:])

    def place_named(self, function):
        return next(place for place in self.recorded if place.function.endswith(function))

    def place_for(self, seed):
        """Seeds take the parts in turn, and give no place twice before they have given all of that part."""
        turn, part = divmod(seed, len(PARTS))
        places = [place for place in self.recorded if _part(place) == PARTS[part]]
        places.sort(key=lambda place: random.Random(str(place)).random())
        return places[turn % len(places)]

    def try_place(self, place, seed=0, *, holds=False):
        server, client = self.server, self.client
        earlier = {incident["id"] for incident in server.incidents()}

        def incidents():
            return [incident for incident in server.incidents() if incident["id"] not in earlier]

        self.places.block(place)
        ordered, found = time.time(), None
        while (now := time.time()) < (struck := self.places.struck() or ordered) + TARGET_SECONDS + 1:
            if found is None and server.get("/health/vllm").json()["status"] != "healthy":
                found = now - struck
            if found is None and client.is_answered_since(struck + 2):
                break
            if found is not None and (client.failed > struck or not holds) and self._has_evidence(incidents()):
                break
            time.sleep(0.1)
        is_unanswered = client.failed > struck or not client.is_answered_since(struck + 1)
        was_drained, serves_others = server.get("/ready").status_code == 503, max(client.answered.values()) > now - 2
        self.places.release()
        released, ready = time.time(), None
        with contextlib.suppress(AssertionError):
            until(lambda: client.is_answered_since(released - CLIENT_TIMEOUT) and client.longest_wait() < 1, 30)
            until(lambda: server.get("/ready").status_code == 200 and self._is_healthy(), 90)
            ready = time.time() - released
        opened = incidents()
        stacks = [server.get(f"/incidents/{incident['id']}").json() for incident in opened]
        is_in_stacks = any(place.is_frame(frame) for frame in _frames(stacks))
        verdict = opened[-1]["verdict"] if opened else None
        return Trial(
            self._layout,
            seed,
            str(place),
            is_unanswered,
            found,
            verdict,
            is_in_stacks,
            ready,
            len(opened),
            holds,
            was_drained,
            serves_others,
            self._stall_seconds,
        )

    def _is_healthy(self):
        return self.server.get("/health/vllm").json()["status"] == "healthy"

    def _has_evidence(self, incidents):
        stored = (self.server.get(f"/incidents/{incident['id']}").json() for incident in incidents)
        return any(process["stack"] for incident in stored for process in incident["processes"])


def _part(place):
    """Some executors run the worker in the engine's process."""
    if place.process == "MainProcess":
        return "API server's coroutines" if place.awaits else "API server"
    is_worker = place.process != "EngineCore" or place.file.startswith(("v1/worker/", "v1/sample/", "model_executor/"))
    return "workers" if is_worker else "engine"


def _frames(value):
    """Every frame anywhere in a diagnosis."""
    if isinstance(value, dict) and "function" in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _frames(item)


def run(folder, layout, seeds, results, stall_seconds):
    """Appends each trial to the file `results`, and skips the seeds that it holds already."""
    done = {trial.seed for trial in _read(results)}
    waiting, starts = collections.deque(seed for seed in seeds if seed not in done), itertools.count()
    while waiting:
        with contextlib.ExitStack() as stack:
            bench = Bench(stack, folder / f"start{next(starts)}", layout, stall_seconds=stall_seconds)
            print(dict(collections.Counter(map(_part, bench.recorded))), "functions", flush=True)
            while waiting:
                seed = waiting.popleft()
                trial = bench.try_place(bench.place_for(seed), seed, holds=seed % HELD_ONE_IN == 0)
                with results.open("a") as file:
                    file.write(json.dumps(trial._asdict()) + "\n")
                print(seed, trial.place, trial.verdict, *trial.misses, sep=" | ", flush=True)
                if trial.ready_after is None:
                    break
    return summarise(_read(results))


def _read(results):
    return [Trial(**json.loads(line)) for line in results.read_text().splitlines()] if results.exists() else []


def summarise(trials):
    unanswered = [trial for trial in trials if trial.is_unanswered]
    found = [trial.found_after for trial in unanswered if trial.found_after is not None]
    ready = [trial.ready_after for trial in trials if trial.ready_after is not None]
    in_stacks = sum(trial.is_in_stacks for trial in unanswered)
    print(f"\n{len(trials)} places; the client got no answer at {len(unanswered)}.")
    for name, seconds in (("Not healthy", found), ("Ready and healthy again", ready)):
        if seconds:
            print(f"{name}: {len(seconds)}, after {statistics.median(seconds):.1f} s, at worst {max(seconds):.1f} s.")
    print(f"In the incident's stacks: {in_stacks}.", dict(collections.Counter(trial.verdict for trial in trials)))
    for trial in trials:
        if misses := trial.misses + ["not in the stacks"] * (trial.is_unanswered and not trial.is_in_stacks):
            print(f"{trial.layout}, seed {trial.seed}: {trial.place}: {', '.join(misses)}")
    return not any(trial.misses for trial in trials) and in_stacks >= LEAST_SHARE_IN_STACKS * len(unanswered)
