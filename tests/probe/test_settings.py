"""The probe reads every on/off setting in one way."""

from unittest import mock

import pytest

from stallscope_probe import mistakes, setting
from stallscope_probe.bugs import BUGS
from stallscope_probe.patches import gate
from stallscope_probe.recording import device


@pytest.mark.parametrize("name", ["PROBE", "DEVICE_MARKS", "AUTOSTART", "PATCHES"])
def test_every_spelling_of_on_and_off_means_the_same_in_every_setting(name):
    def values(*spellings):
        return {setting(name, {f"STALLSCOPE_{name}": spelling}) for spelling in spellings}

    assert values("off", "false", "False", "no", "0", " OFF\n") == {"off"}
    assert values("on", "true", "True", "yes", "1", " ON\n") == {"auto" if name == "PATCHES" else "on"}


@pytest.mark.parametrize("probe", ["observe", "obsrve"])
def test_observe_and_a_mistyped_mode_change_nothing_in_vllm(probe):
    variables = {"STALLSCOPE_PROBE": probe, "STALLSCOPE_PATCHES": "medusa-tp", "STALLSCOPE_DEVICE_MARKS": "on"}

    assert [setting(name, variables) for name in ("PROBE", "PATCHES", "DEVICE_MARKS")] == ["observe", "off", "off"]
    assert [bug.id for bug in BUGS if gate.is_chosen(bug, variables)] == []
    assert ["'obsrve'" in mistake for mistake in mistakes(variables)] == [True] * (probe == "obsrve")


@pytest.mark.parametrize(
    ("name", "value", "calls_driver"),
    [("DEVICE_MARKS", "true", True), ("DEVICE_MARKS", "false", False), ("PROBE", "observe", False)],
)
def test_the_cuda_driver_is_called_only_if_marks_are_on(monkeypatch, name, value, calls_driver):
    monkeypatch.setenv(f"STALLSCOPE_{name}", value)
    with mock.patch.object(device, "_cuda"), mock.patch.object(device, "_Marks") as marks:
        device.set_up_marks(mock.Mock())

    assert marks.called == calls_driver
