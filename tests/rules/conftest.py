import pytest

from stallscope import reports, rules
from tests.support import golden


@pytest.fixture(autouse=True)
def _golden_diagnoses(request, monkeypatch):
    """Holds every assessment that a test makes to the saved one."""
    lines, assess = [], rules.assess

    def assess_and_note(context, *of_a_sidecar):
        assessment = assess(context, *of_a_sidecar)
        if of_a_sidecar:  # how often a sidecar asks depends on its threads
            return assessment
        lines.extend(golden.lines_of(reports.diagnosis([assessment], (), 0, 0)))
        return assessment

    if not request.node.get_closest_marker("hypothesis"):
        monkeypatch.setattr(rules, "assess", assess_and_note)
    yield
    if lines:
        golden.check(request.path.stem.removeprefix("test_"), request.node.name, lines)
