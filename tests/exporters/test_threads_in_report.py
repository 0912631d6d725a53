"""The text report shows where a culprit's threads and tasks are."""

import pytest

from stallscope.evidence import stacks
from stallscope.model.diagnosis import Diagnosis, NamedStack, ProcessReport
from stallscope.model.finding import Confidence, Finding, Status, Verdict
from stallscope.model.snapshot import Frame
from stallscope_exporters import report


@pytest.mark.parametrize("is_culprit", [True, False])
def test_an_api_servers_stacks_are_shown_once_and_only_if_it_is_the_culprit(is_culprit):
    main, pool, task = ((Frame(name, "f.py", 1),) for name in ("in_the_loop", "in_a_pool", "in_a_task"))
    threads = NamedStack("MainThread", main), NamedStack("pool", pool, 4)
    server = ProcessReport(
        deployment="d",
        name="frontend0",
        roles=("frontend",),
        host="h",
        pid=1,
        stack=main,
        threads=threads,
        tasks=(NamedStack("t", task),),
    )
    finding = Finding("d", Verdict.FRONTEND_STALLED, Confidence.SUSPECTED, "", ("frontend0",) * is_culprit, ())
    diagnosis = Diagnosis(
        status=Status.DEGRADED, findings=(finding,), processes=(server,), stack_groups=stacks.grouped([server])
    )

    text = report.text(diagnosis)

    assert [text.count(stack[0].function) for stack in (main, pool, task)] == [is_culprit] * 3
