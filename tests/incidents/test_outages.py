"""An outage is one incident until the deployment serves again, and a later, different fault is another."""

import shutil
import time

import pytest

from stallscope_probe.journal.layout import Phase, StepKind
from tests.support.sidecars import SteppedSidecar, later, with_wrong_dtype
from tests.support.stories import beats, hung, out_of_step, stalled, stopped


def outage(sidecar, after=2):
    """The value of the outage's metric, and the incidents that the alerts would name."""
    with later(after):
        sidecar.step_until_stored()
        lines = sidecar.http.get("/metrics").text.splitlines()
    [value] = (line[-3:] for line in lines if line.startswith('stallscope_outage{deployment="tiny"}'))
    return float(value), [
        line.split('incident="')[1][:23] for line in lines if line.startswith("stallscope_incident_info")
    ]


def in_phase(job, phase):
    for rank in job.ranks:
        rank.recorder.enter_phase(phase)
    return job


def killed(job):
    for process in job.processes:
        process.dies()
    return job


@pytest.mark.parametrize("ending", [stopped, killed])
@pytest.mark.parametrize("sidecar_ends_too", [False, True])
def test_a_hang_and_the_restarts_after_it_are_one_incident(a_job, ending, sidecar_ends_too):
    jobs = [hung(a_job(tp=2).warm())]
    sidecar = SteppedSidecar(*jobs)
    _, [incident] = outage(sidecar)

    def start_again():
        nonlocal sidecar
        ending(jobs[-1])
        assert outage(sidecar) == (1, [incident])
        if sidecar_ends_too:
            shutil.rmtree(jobs[0].folder)
            sidecar = SteppedSidecar(*jobs)
            assert outage(sidecar) == (1, [incident])
        jobs.append(in_phase(a_job(tp=2), Phase.LOADING))
        sidecar.jobs.append(jobs[-1])
        assert outage(sidecar) == (1, [incident])
        return jobs[-1]

    hung(start_again())
    assert outage(sidecar) == (1, [incident])
    in_phase(start_again(), Phase.SERVING)
    assert outage(sidecar) == (0, [])

    [stored] = sidecar.incidents.summaries()
    assert (len(stored.restarts), len(stored.failed_starts)) == (2, 2)
    assert (stored.events[-1].event, stored.events[-1].detail) == ("incident_closed", "the deployment serves again")


def test_a_new_sidecar_does_not_report_the_failed_starts_again(a_job):
    first = hung(a_job(tp=2).warm())
    _, [incident] = outage(SteppedSidecar(first))
    killed(first)
    jobs = [first, killed(in_phase(a_job(tp=2), Phase.LOADING)), in_phase(a_job(tp=2), Phase.LOADING)]

    assert [outage(SteppedSidecar(*jobs)) for _ in range(2)] == [(1, [incident])] * 2
    assert len(SteppedSidecar(*jobs).incidents.summaries()) == 1


@pytest.mark.parametrize(("steps", "expected"), [((), 1), ((1,), 0)])
def test_a_restart_that_is_first_seen_stopped_ends_the_outage_only_if_it_served(a_job, steps, expected):
    sidecar = SteppedSidecar(job := hung(a_job(tp=2).warm()))
    outage(sidecar)
    killed(job)

    sidecar.jobs.append(stopped(a_job(tp=2).warm(steps)))

    assert outage(sidecar)[0] == expected


def test_a_short_stall_is_no_outage_and_a_long_drain_is_one(a_job):
    assert outage(SteppedSidecar(stalled(a_job(tp=2))), 6)[0] == 0
    assert (
        outage(SteppedSidecar(stalled(a_job(tp=2)), hang_seconds=0, state=a_job().folder.with_name("other")), 6)[0] == 1
    )


def test_a_hang_after_an_outlived_proof_is_a_new_incident_with_its_own_culprit_and_stacks(a_job):
    job = with_wrong_dtype(a_job(tp=2)).warm()
    sidecar = SteppedSidecar(job)
    [old] = sidecar.step_until_stored()["findings"]
    job.ranks[0].opens().issue("broadcast", site="elsewhere").waits()
    job.ranks[1].opens().issue(site="embedding").waits()

    with later(2):
        new, beneath = sidecar.step_until_stored()["findings"]
        metrics = sidecar.http.get("/metrics").text

    assert (old["culprits"], new["culprits"], beneath["incident"]) == (["rank1"], ["rank0"], old["incident"])
    assert new["incident"] != old["incident"] and f'incident="{new["incident"]}"' in metrics
    assert 'stallscope_culprit{deployment="tiny",process="rank0"}' in metrics
    assert 'stallscope_culprit{deployment="tiny",process="rank1"}' not in metrics
    stacks = sidecar.incidents.get(new["incident"]).diagnosis.stack_groups
    assert {group.stack[0].function for group in stacks} == {"embedding", "elsewhere"}


def test_a_mismatch_of_ranks_that_an_exception_put_one_step_apart_is_the_same_incident(a_job):
    job = a_job(tp=2).warm()
    job.ranks[0].opens().raises()
    sidecar = SteppedSidecar(job.warm(steps=(1,) * 12))
    sidecar.step_until_stored()
    job.ranks[0].opens(tokens=5).issue(site="embedding").waits()
    job.ranks[1].opens().issue(site="embedding").waits()

    with later(2):
        findings = sidecar.step_until_stored()["findings"]

    assert [finding["verdict"] for finding in findings] == ["rank_failed", "collective_mismatch"]
    assert len(sidecar.incidents.summaries()) == 1


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_stall_after_an_outlived_proof_has_its_own_incident_which_closes_alone(a_job, is_restarted):
    job = out_of_step(a_job(dp=2))
    sidecar = SteppedSidecar(job)
    [proof] = sidecar.step_until_stored()["findings"]
    job.ranks[0].dp_step(StepKind.REAL).dp_step(StepKind.REAL).waits()
    job.ranks[1].opens()
    with later(6):
        stall = sidecar.step_until_stored()["findings"][0]
    assert stall["verdict"] == "rank_stalled"

    sidecar = SteppedSidecar(job) if is_restarted else sidecar
    for rank in job.ranks:
        rank.awaits("rpc")

    assert [finding["incident"] for finding in sidecar.step_until_stored()["findings"]] == [proof["incident"]]
    assert {incident.id: incident.closed is None for incident in sidecar.incidents.summaries()} == {
        proof["incident"]: True,
        stall["incident"]: False,
    }


@pytest.mark.parametrize("is_seen_halfway", [False, True])
def test_processes_that_die_together_have_no_culprit(a_job, is_seen_halfway):
    sidecar = SteppedSidecar(job := a_job(tp=2).warm())
    beats(job, 0)
    killed_at = time.monotonic_ns()
    job.ranks[1].dies()
    if is_seen_halfway:
        sidecar.step_until_stored()
    job.engines[0].marks("teardown", at=killed_at)
    killed(job)

    [finding] = sidecar.step_until_stored()["findings"]

    assert (finding["culprits"], finding["summary"][:29]) == ([], "All 4 processes died together")
    assert sidecar.incidents.get(finding["incident"]).diagnosis.findings[0].culprits == ()
