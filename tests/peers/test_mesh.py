import json
import time
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stallscope.model.blind_spots import Unseen
from stallscope.model.evidence import Evidence
from stallscope.peers import discovery, mesh
from stallscope.peers.client import Address
from stallscope.peers.evidence import remote_evidence
from stallscope_probe.journal.layout import StepKind
from tests.support.nodes import Node, settle, spread
from tests.support.schedules import ROUNDS, layouts, running
from tests.support.simulation import STEP


def gist(diagnosis):
    return [(each["verdict"], each["culprits"]) for each in diagnosis["findings"][:1]]


def on_three_nodes(a_job):
    job = a_job(tp=3).warm()
    return job, spread(job, *([rank] for rank in job.ranks))


def test_every_sidecar_sees_the_whole_deployment_and_exports_only_its_own_ranks(a_job):
    _, nodes = on_three_nodes(a_job)

    diagnoses = settle(nodes)

    assert {(each["status"], len(each["processes"]), each["deployments"][0]["run"]) for each in diagnoses} == {
        ("healthy", 5, diagnoses[0]["deployments"][0]["run"])
    }
    assert [(p["name"], p["peer"]) for p in diagnoses[1]["processes"][:2]] == [("rank0", "node0:9828"), ("rank1", None)]
    assert 'process="rank0"' not in nodes[1].http.get("/metrics").text


def test_while_all_moves_a_sidecar_follows_one_neighbour_and_fetches_no_operation(a_job):
    job, nodes = on_three_nodes(a_job)
    # The simulated ranks stand still while the sidecars work, which takes long on a busy machine.
    with mock.patch.multiple("stallscope.watch.snapshot_reader", _ALARM_SECONDS=60, _QUIET_SECONDS=60):
        for _ in range(3):
            job.warm()
            settle(nodes, rounds=1)

    assert [[n for n, seconds in node.periods.items() if seconds < 1] for node in nodes] == [[1], [2], [0]]
    assert {route for node in nodes for link in node.links for route in link.requests} == {"snapshot"}


def test_a_difference_long_past_is_traced_to_its_first_operation_on_every_node(a_job):
    job, nodes = on_three_nodes(a_job)
    for rank in job.ranks:
        rank.opens().issue(site="embedding", dtype="float16" if rank is job.ranks[2] else "bfloat16")
    job.warm([1] * 100)

    diagnoses = settle(nodes)

    assert [gist(each) for each in diagnoses] == [[("collective_mismatch", ["rank2"])]] * 3
    assert {each["findings"][0]["divergence"]["number"] for each in diagnoses} == {3 * 6 + 1}


@pytest.mark.parametrize("placement", [[[0, 1], [2, 3]], [[0, 1], [2], [3]]], ids=["on one other", "on two others"])
def test_a_node_without_a_member_of_the_group_names_the_same_first_operation(a_job, placement):
    job = a_job(tp=2, pp=2).warm()
    nodes = spread(job, *([job.ranks[rank] for rank in ranks] for ranks in placement))
    job.ranks[2].opens().forward().gathers()
    job.ranks[3].opens().issue(site="embedding", dtype="float16").forward(STEP[1:-1])

    diagnoses = settle(nodes, rounds=4)

    found = [[each["divergence"] and each["divergence"]["number"] for each in one["findings"]] for one in diagnoses]
    assert found == [[3 * 6 + 1]] * len(nodes)
    assert all("rank3" in each["findings"][0]["culprits"] for each in diagnoses)


def test_a_deadlock_across_nodes_needs_a_reading_from_after_it_began(a_job):
    job = a_job(tp=2, runner="v0").warm()
    nodes = spread(job, [job.ranks[0]], [job.ranks[1]])
    job.ranks[1].awaits("rpc")
    time.sleep(0.25)
    settle(nodes)
    job.engines[0].writes("rpc").awaits("reply0")
    for rank in job.ranks:
        rank.reads("rpc").opens().forward()
    job.ranks[0].gathers().waits()
    time.sleep(0.25)

    # The last that node 0 heard of rank1 is that it waits for the engine.
    nodes[0].links[1].is_cut = True
    assert settle(nodes)[0]["findings"] == []

    job.ranks[1].awaits("rpc")
    nodes[0].links[1].is_cut = False
    time.sleep(0.25)
    assert [gist(each) for each in settle(nodes)] == [[("deadlock", ["rank1"])]] * 2


def test_steps_that_a_peer_ran_after_its_last_reading_prove_nothing(a_job):
    job = a_job(tp=2).warm()
    nodes = spread(job, [job.ranks[0]], [job.ranks[1]])
    for rank in job.ranks:
        rank.opens().forward()
    job.ranks[0].gathers()
    settle(nodes)
    job.ranks[1].gathers().opens()
    nodes[1].read()

    # Node 0 fetches a history from now, while its reading of rank1 is from before the gather.
    with mock.patch("stallscope.watch.loop.is_troubled", lambda _: True):
        nodes[0].read()
        nodes[0].compare()

    assert "operations" in nodes[0].links[1].requests
    assert nodes[0].step()["findings"] == []


def test_a_peers_failed_source_of_evidence_arrives_with_its_code(a_job):
    job = a_job(tp=2).warm()
    nodes = spread(job, [job.ranks[0]], [job.ranks[1]])
    settle(nodes)
    problems = (Unseen.RAS_FAILED.says("rank1: RAS does not answer."), Unseen.EVIDENCE_FAILED.says("rank1: no py-spy."))
    nodes[1].peers._fresh_evidence = lambda deployment, steps: Evidence(problems=problems)
    reader = nodes[0]._reader

    evidence = remote_evidence(reader.snapshot.deployments[0], None, reader.mesh.clients)

    assert evidence.problems == problems


def test_a_stop_on_another_node_is_no_failure(a_job):
    job = a_job(tp=2).warm()
    nodes = spread(job, [job.ranks[0]], [job.ranks[1]])
    settle(nodes)
    job.frontend.marks("signal")
    job.ranks[1].opens(StepKind.REAL).issue().waits().raises("RuntimeError")

    assert nodes[1].step()["findings"] == []
    assert [each["findings"] for each in settle(nodes)] == [[], []]


def test_a_death_on_another_node_is_the_cause_of_the_error_here(a_job):
    job = a_job(tp=2).warm()
    nodes = spread(job, [job.ranks[0]], [job.ranks[1]])
    settle(nodes)
    job.ranks[1].dies()
    time.sleep(0.35)
    job.ranks[0].opens().issue().waits().raises("RuntimeError")

    assert [gist(each) for each in settle(nodes)] == [[("rank_failed", ["rank1"])]] * 2


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b'{"version": 3, "nodes": []}', "run the same release"),
        (b'{"format": 1, "runs": []}', "run the same release"),
        (b'{"version": 2}', "not valid"),
        (b"<html>", "not valid"),
    ],
)
def test_a_peer_that_is_not_understood_is_a_blind_spot(a_job, answer, words):
    _, nodes = on_three_nodes(a_job)
    nodes[0].links[2]._ask = lambda *_: answer

    diagnosis = settle(nodes)[0]

    assert (diagnosis["status"], diagnosis["findings"]) == ("unknown", [])
    assert words in diagnosis["blind_spots"][0]


@pytest.mark.thorough
@pytest.mark.slow
def test_no_snapshot_from_a_peer_hides_the_other_deployments(a_job):
    job = a_job(tp=2).warm()
    nodes = spread(job, [job.ranks[0]], [job.ranks[1]])
    settle(nodes)
    valid, link = nodes[1].http.get("/peer/snapshot").text, nodes[0].links[1]
    ask = link._ask

    @settings(max_examples=150)
    @given(st.data())
    def fuzz(data):
        whole = holder = json.loads(valid)["runs"][0]
        while True:
            key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
            if not (isinstance(holder[key], list | dict) and holder[key]) or data.draw(st.integers(0, 9)) == 9:
                break
            holder = holder[key]
        holder[key] = data.draw(st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.just([]))
        damaged = json.dumps({**json.loads(valid), "runs": [whole]}).encode()
        link._ask = lambda route, *rest: damaged if route == "snapshot" else ask(route, *rest)
        nodes[0].pull()
        nodes[0].compare()

        assert "rank0" in [process["name"] for process in nodes[0].step()["processes"]]
        assert nodes[0].http.get("/metrics").status_code == 200

    fuzz()


def act_at_random(schedule, nodes):
    """Each sidecar reads, pulls and compares whenever it likes. Every wait counts as old.

    Chance, and not this machine's speed, decides when a sidecar is alarmed and when a reading is out of date.
    """
    chance, alarm_rate = schedule.chance, schedule.chance.choice((0, 0.5, 1))
    actions = [(action, node) for node in nodes for action in (Node.read, Node.read, Node.pull, Node.compare)]
    with (
        mock.patch("stallscope.rules.verdicts.deadlock._LEAST_WAIT_SECONDS", 0),
        mock.patch("stallscope.rules.verdicts.left_out.HISTORY_SECONDS", 0),
        mock.patch("stallscope.watch.loop.is_troubled", lambda _: chance.random() < alarm_rate),
        mock.patch.multiple(mesh, calm_seconds=lambda peers: 60, _GRACE_SECONDS=60, _FRESH_SECONDS=60),
    ):
        while schedule.advance(chance.choice((0, 1, 3, 20))):
            action, node = chance.choice(actions)
            with mock.patch.object(mesh, "_FRESH_SECONDS", chance.choice((-1, 60, 60, 60))):
                action(node)
        return settle(nodes)


def halves(job):
    return spread(job, job.ranks[::2], [*job.ranks[1::2], *job.engines[1:]])


@pytest.mark.thorough
@settings(max_examples=15)
@given(layouts, st.integers(0, 1 << 32), st.booleans())
@example({"tp": 1, "dp": 3, "pp": 1, "ep": True}, 171899776, True)  # a history is newer than its reading
def test_a_healthy_schedule_on_two_nodes_never_gives_a_proof(layout, seed, is_async):
    with running(layout, seed, is_async) as schedule:
        nodes = halves(schedule.job)

        assert [each["status"] for each in act_at_random(schedule, nodes)] == ["healthy"] * 2
        assert not any(node.incidents.summaries() for node in nodes)


@pytest.mark.thorough
@settings(max_examples=15)
@given(layouts, st.integers(0, 1 << 32), st.integers(1, ROUNDS))
def test_one_divergence_on_two_nodes_gives_the_right_first_operation(layout, seed, at_round):
    with running(layout, seed, True, (1, at_round, 0)) as schedule:
        heads = [each["findings"][0] for each in act_at_random(schedule, halves(schedule.job))]

    assert all("rank1" in head["culprits"] for head in heads)
    assert {(head["divergence"]["group"], head["divergence"]["number"]) for head in heads} == {schedule.first_bad}


def test_peers_are_parsed_and_names_resolved():
    assert discovery.parse("a, b:1,[::1]:2,::1,") == [("a", 9828), ("b", 1), ("::1", 2), ("::1", 9828)]
    assert discovery.resolve(Address("localhost", 1)) == {("127.0.0.1", 1)}
    for bad in ("http://a:1", "a:b", ":1", "a:70000"):
        with pytest.raises(ValueError, match="HOST:PORT"):
            discovery.parse(bad)
