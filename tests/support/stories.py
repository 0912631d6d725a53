"""What happens to a simulated job, for the stories that several tests share."""

import time

from stallscope_probe.journal import layout
from stallscope_probe.journal.layout import HandOver, StepKind
from stallscope_probe.recording import gauges


def hung(job):
    job.ranks[0].opens().forward().gathers().waits()
    job.ranks[1].opens().forward().opens().issue(site="embedding").waits()
    return job


def stalled(job):
    job.warm().ranks[0].opens().issue(site="embedding").waits()
    job.ranks[1].opens()
    return job


def out_of_step(job):
    """Two replicas in lockstep get one step out of line, and serve on."""
    job.ranks[0].dp_step(StepKind.REAL, draft_passes=1)
    job.ranks[1].dp_step(StepKind.DUMMY).dp_step(StepKind.DUMMY)
    for rank in job.ranks * 6:
        rank.dp_step(StepKind.REAL)
    return job


def stopped(job):
    job.frontend.marks("signal")
    for process in job.processes:
        process.dies()
    return job


def watches(process, *hand_overs, held=False):
    for hand_over in hand_overs:
        process.words[layout.FIRST_HAND_OVER + hand_over] = time.monotonic_ns() if held else layout.HAND_OVER_MOVES
    return process.is_seen()


def at_rest(job):
    watches(job.frontend, HandOver.ACCEPT, HandOver.DELIVER)
    for engine in job.engines:
        watches(engine, HandOver.RECEIVE, HandOver.ADMIT, HandOver.SEND)
    for rank in job.warm().ranks:
        rank.awaits("rpc")
    return job


def beats(job, after, but=()):
    for process in job.processes:
        if process not in but:
            process.words[layout.HEARTBEAT] = time.monotonic_ns() + int(after * 1e9)


def gist(job, after, silent=()):
    beats(job, after, silent)
    status, findings = job.diagnose(after)
    return status, [(str(each.verdict), *each.culprits) for each in findings]


def independent(a_job):
    job = a_job(dp=2, has_groups=False)
    for rank in job.ranks:
        rank.opens().awaits("rpc")
    watches(job.frontend, HandOver.ACCEPT)
    return job


def loses(engine, *, requests, lost, seconds=70, last_token=0, last_alone=None):
    request = {"state": "WAITING_FOR_REMOTE_KVS", "age_seconds": seconds, "still_seconds": seconds}
    gauges.set_backlog(engine.recorder, requests, time.monotonic_ns() + last_token * 10**9, seconds, lost)
    # As a probe of 0.2.0 lists them. tests/rules/test_unanswered.py has the present form.
    engine.recorder.journal.set_note("requests", [{"id": f"r{n}", **request} for n in range(lost)])
    engine.words[layout.STALLED_REQUESTS] = lost
    if (last_alone := seconds if requests == lost else last_alone) is not None:
        engine.words[layout.NOTHING_TO_RUN_AT] = time.monotonic_ns() + last_alone * 10**9
