"""When the alert rules page, on promtool. Each story is a line for each sidecar, with a character for each minute.

    S  serves              .  is starting         0 to 9  has an outage that began in the run with that number
    -  does not answer     ?  sees no vLLM        space   is no target of Prometheus

An alert's line has ! for each minute in which it fires.
"""

import collections
import re

import pytest
import yaml

from tests.support.processes import ROOT, output

pytestmark = [pytest.mark.slow, pytest.mark.needs("promtool")]


def samples(state, minute, began):
    """What Prometheus has of a sidecar in this state, as {(metric, labels): value}."""
    if state in " -":
        return {("up", ""): 0} if state == "-" else {}
    if state == "?":
        return {("up", ""): 1, ("stallscope_status", 'status="unknown"'): 1}
    named, is_out = 'deployment="m"', state.isdigit()
    status = {"S": "healthy", ".": "starting"}.get(state, "hung")
    found = {
        ("up", ""): 1,
        ("stallscope_status", f'{named},status="{status}"'): 1,
        ("stallscope_ready", named): int(state == "S"),
        ("stallscope_outage", named): int(is_out),
    }
    if is_out:
        began.setdefault(state, minute * 60 + 1)
        found["stallscope_incident_info", f'{named},run="{state}",verdict="deadlock",confidence="proved"'] = 1
    for run, time in began.items():
        if minute * 60 < time + 3600:
            found["stallscope_outage_timestamp_seconds", f'{named},run="{run}"'] = time
    return found


def series(name, story, is_pod):
    began = {}
    minutes = [samples(state, minute, began) for minute, state in enumerate(story + " ")]
    for key in {key for minute in minutes for key in minute}:
        target = f'job="stallscope",instance="{name}:9828"' + f',namespace="ml",pod="{name}"' * is_pod
        values = " ".join(str(minute.get(key, "stale")) for minute in minutes)
        yield {"series": f"{key[0]}{{{target},{key[1]}}}", "values": values}


@pytest.fixture
def check(tmp_path):
    def check(sidecars, alerts, *, in_pods=True):
        """`alerts` has a line for each alert, by its name and run. No other may fire."""
        minutes = max(map(len, sidecars.values()))
        firing = collections.defaultdict(list)
        for name, line in alerts.items():
            alert, _, run = name.partition(" ")
            labels = f'{{alertname="Stallscope{alert}",run="{run}"}}'.replace(',run=""', "")
            for found in re.finditer("!", line):
                firing[found.start()].append({"labels": labels, "value": 1})
        count = 'count by (alertname, run) (ALERTS{alertstate="firing"})'
        test = {
            "interval": "1m",
            "input_series": [found for name, story in sidecars.items() for found in series(name, story, in_pods)],
            "promql_expr_test": [
                {"expr": count, "eval_time": f"{minute}m", "exp_samples": firing[minute]} for minute in range(minutes)
            ],
        }
        # Any change of an alert's labels would reach the pager as a new alert.
        ever = f'count(count_over_time(ALERTS{{alertstate="firing"}}[{minutes}m])) or vector(0)'
        total = {"expr": ever, "eval_time": f"{minutes - 1}m", "exp_samples": [{"labels": "{}", "value": len(alerts)}]}
        test["promql_expr_test"].append(total)
        file = {"rule_files": [str(ROOT / "dashboards/alerts.yaml")], "evaluation_interval": "1m", "tests": [test]}
        (tmp_path / "test.yaml").write_text(yaml.safe_dump(file))
        assert "SUCCESS" in output("promtool", "test", "rules", tmp_path / "test.yaml")

    return check


@pytest.mark.parametrize("in_pods", [True, False])
@pytest.mark.parametrize(
    "story",
    [
        "SS11111111111111SS",
        "SS11-----1111111SS",  # the sidecar is away for a while
        "SS1---------?...SS",  # it ends with vLLM, and the next one has no incidents
        "SS11--..222--...SS",  # and the first restart hangs
    ],
)
def test_an_outage_is_one_alert_until_the_deployment_serves_again(check, story, in_pods):
    check({"a": story}, {"Hang 1": "  !!!!!!!!!!!!!!  "}, in_pods=in_pods)


@pytest.mark.thorough
def test_a_server_that_stays_dead_all_night_keeps_its_alert(check):
    check({"a": "S1" + "-" * 500 + ".S"}, {"Hang 1": " " + "!" * 502}, in_pods=False)


def test_a_hang_after_a_recovery_is_a_new_alert(check):
    check({"a": "S11S22S"}, {"Hang 1": " !!", "Hang 2": "    !!"})


@pytest.mark.parametrize("neighbour", ["", "SSSSSSSSSSSSSSSSS", "SSSSSS-SSSSSSSSSS"])
def test_an_outage_outlasts_its_pod_and_a_replacement_that_hangs(check, neighbour):
    pods = {
        "a": "SS11-",
        "b": "       -..22",
        "c": "             ?.SS",
        "n": neighbour,
    }
    check(pods, {"Hang 1": "  !!!!!!!!!!!!!"})


def test_an_outage_ends_with_its_pod_if_the_replacement_serves_already(check):
    check({"a": "S111111", "b": "   ..SSSS"}, {"Hang 1": " !!!!!!"})


def test_a_replacement_that_waits_hours_for_a_gpu_is_the_same_outage(check):
    check({"a": "S1", "b": " " * 200 + ".SS"}, {"Hang 1": " " + "!" * 200})


@pytest.mark.thorough
def test_the_outage_of_a_pod_that_nothing_replaces_ends_in_time(check):
    check({"a": "S1", "b": "S" * 40}, {"Hang 1": " " + "!" * 31})
    check({"a": "S1" + " " * 370}, {"Hang 1": " " + "!" * 361})


def test_an_outage_ends_at_once_when_its_host_is_taken_out_of_prometheus(check):
    check({"a": "S11  "}, {"Hang 1": " !!"}, in_pods=False)


def test_another_replica_that_hangs_meanwhile_has_an_alert_of_its_own(check):
    pods = {
        "a": "S11",
        "b": "SSSSS22SSSS",
    }
    check(pods, {"Hang 1": " !!!!!!", "Hang 2": "     !!"})


def test_the_nodes_of_one_run_share_one_alert_though_they_are_scraped_apart(check):
    nodes = {
        "a": "S111-..22-.SSSS",
        "b": "SS11-..22-..SSS",
    }
    check(nodes, {"Hang 1": " !!!!!!!!!!"})
    check({"a": "S111SSS", "b": "SS111SS"}, {"Hang 1": " !!!!"})


def test_three_starts_that_hang_are_a_restart_loop_though_each_has_a_new_pod(check):
    pods = {
        "a": "S1",
        "b": "   .2",
        "c": "      .3",
        "d": "         .SS",
    }
    check(pods, {"Hang 1": " !!!!!!!!!", "RestartLoop": "       !!!!!"})


def test_three_replicas_that_hang_together_are_no_restart_loop(check):
    check({"a": "S11S", "b": "S22S", "c": "S33S"}, {"Hang 1": " !!", "Hang 2": " !!", "Hang 3": " !!"})


@pytest.mark.parametrize("story", ["." * 360, pytest.param("...-" * 90, marks=pytest.mark.thorough)])
def test_six_hours_without_being_ready_warn(check, story):
    check({"a": story + "S"}, {"NotReady": " " * 60 + "!" * 300})


def test_a_slow_start_and_a_rollout_are_no_alert(check):
    check({"a": "." * 50 + "S" * 20 + ".", "b": " " * 60 + "?....." + "S" * 100}, {})
