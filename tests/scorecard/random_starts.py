"""Blocks functions that a start passes through, chosen by seed, and sees whether each is found with its process."""

import collections
import random

from tests.vllm.blocked_starts import HANG_SECONDS, SERVES, BlockedStart
from tests.vllm.places import Places
from tests.vllm.servers import START_SECONDS, TP_ASYNC, Server


def record(folder):
    """The functions of a healthy start with TP=2, and the findings that it gave, of which there should be none."""
    places = Places(folder)
    options = {"variables": places.variables, "waits": False, "hang_seconds": HANG_SECONDS}
    with places.recording(), Server(folder, TP_ASYNC, **options) as server:
        server.until(lambda: SERVES in server.log, START_SECONDS)
        false_findings = [incident["summary"] for incident in server.incidents()]
    return places.recorded(), false_findings


def place_for(recorded, seed):
    """Seeds take the processes in turn, and give no place twice before they have given all of that process."""
    processes = sorted({place.process for place in recorded})
    turn, process = divmod(seed, len(processes))
    places = [place for place in recorded if place.process == processes[process]]
    places.sort(key=lambda place: random.Random(str(place)).random())
    return places[turn % len(places)]


def run(folder, first_seed, count):
    """A block that does not hold up the start, as in a background thread, is no trial. Further seeds make up for it."""
    recorded, false_findings = record(folder / "healthy")
    print(dict(collections.Counter(place.process for place in recorded)), "functions", flush=True)
    trials, seed = [], first_seed
    while len(trials) < count:
        # A few more than are needed, since that is cheaper than another start.
        seeds = range(seed, seed := seed + count - len(trials) + 4)
        start = BlockedStart(folder / f"seed{seeds[0]}", TP_ASYNC, [place_for(recorded, number) for number in seeds])
        with start.server:
            for trial in start.trials():
                trials.append(trial)
                print(trial.place, trial.finding["summary"] if trial.finding else "NOT FOUND", sep=" | ", flush=True)
        false_findings += start.false_findings
    found = [trial for trial in trials if trial.finding]
    print(f"\n{len(found)} of {len(trials)} were found with their process, from {seed - first_seed} seeds.")
    print(f"The blocked function was in the culprit's stacks in {sum(trial.has_frame for trial in found)}.")
    print(f"STALLSCOPE_HANG_SECONDS was {HANG_SECONDS}. False findings: {sorted(set(false_findings))}.")
    print(dict(collections.Counter(trial.finding["verdict"] for trial in found)))
    return len(found) == len(trials) and not false_findings
