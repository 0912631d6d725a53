"""Which orders the probe takes, and when it lets an answer end. Real vLLM carries orders out in tests/vllm."""

import asyncio
import json
import os
import subprocess
import sys
import time
from unittest import mock

import pytest

from stallscope_probe.journal import orders
from stallscope_probe.journal.orders import Order, OrderFile
from stallscope_probe.rescue import agreement
from stallscope_probe.rescue.agreement import TpGroup

FAIL = Order(fails=True)


def given(folder, to="ours", content=None):
    file = folder / "ours.orders"
    file.write_bytes(orders.encode(FAIL, to) if content is None else content)
    file.chmod(0o644)
    return file


def fails(folder):
    order = OrderFile(str(folder), "ours").read()
    return bool(order and order.fails)


def test_an_order_holds_until_it_expires_or_is_withdrawn(tmp_path):
    file, reader = given(tmp_path), OrderFile(str(tmp_path), "ours")
    assert reader.read().fails

    with mock.patch("time.monotonic_ns", return_value=time.monotonic_ns() + orders.LIFE_NS):
        assert reader.read() is None
    assert reader.read().fails
    file.unlink()
    assert reader.read() is None


def test_an_order_for_another_process_does_not_count(tmp_path):
    given(tmp_path, to="an-earlier-run")

    assert not fails(tmp_path)


def test_an_order_cannot_give_itself_a_longer_life(tmp_path):
    given(tmp_path, content=json.dumps({"to": "ours", "until": time.monotonic_ns() + 10**12, "fails": True}).encode())

    assert not fails(tmp_path)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"to": "ours"}', b"\xff"])
def test_a_damaged_order_is_no_order(tmp_path, content):
    given(tmp_path, content=content)

    assert not fails(tmp_path)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")
def test_another_user_cannot_give_an_order(tmp_path):
    os.chown(given(tmp_path), 4242, 4242)

    assert not fails(tmp_path)
    with mock.patch("os.geteuid", return_value=4242):
        assert fails(tmp_path)


@pytest.mark.parametrize("way", ["writable", "symlink", "hard link", "fifo"])
def test_a_file_that_another_user_may_have_shaped_is_no_order(tmp_path, way):
    file, other = given(tmp_path), tmp_path / "other"
    assert fails(tmp_path)

    if way == "writable":
        file.chmod(0o666)
    else:
        file.rename(other)
        {"symlink": file.symlink_to, "hard link": file.hardlink_to, "fifo": lambda _: os.mkfifo(file)}[way](other)

    assert not fails(tmp_path)


@pytest.mark.parametrize(
    ("on_hang", "probe", "is_installed"),
    [("rescue", "on", True), ("rescue", "observe", False), ("terminate-confirmed", "on", False), ("", "on", False)],
)
def test_only_the_setting_rescue_installs_its_hooks(tmp_path, on_hang, probe, is_installed):
    program = "import sys, stallscope_probe as probe; probe.register(); print('stallscope_probe.rescue' in sys.modules)"
    env = {**os.environ, "STALLSCOPE_ON_HANG": on_hang, "STALLSCOPE_PROBE": probe, "STALLSCOPE_DIR": str(tmp_path)}

    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == f"{is_installed}\n"


def waits(job, then=lambda: None):
    """Whether an answer that has just got its last token waits at first, and whether it still does after `then`."""

    async def finish():
        lanes = ((rank.journal.name, rank.groups["tp"].lane) for rank in job.ranks)
        with job.locks():
            job.reader.read()
        facts = [(name, job.reader.journals()[name].facts.groups[lane]) for name, lane in lanes]
        group = TpGroup(str(job.folder), [(name, fact.lane, fact.ring, fact.capacity) for name, fact in facts])
        waiting = asyncio.create_task(group.wait_for_agreement())
        await asyncio.sleep(0)
        at_first = not waiting.done()
        then()
        await asyncio.wait([waiting], timeout=0.1)
        at_last = not waiting.done()
        group.close()
        return at_first, at_last

    return asyncio.run(finish())


def test_an_answer_ends_at_once_if_the_ranks_are_idle_and_agree(a_job):
    job = a_job(tp=2).warm()
    for rank in job.ranks:
        rank.awaits("rpc")

    assert waits(job) == (False, False)


def test_an_answer_ends_at_once_though_the_ranks_are_at_different_places_of_the_next_step(a_job):
    job = a_job(tp=3).warm()
    for count, rank in enumerate(job.ranks):
        rank.opens().forward(["mlp"] * 40 * count).recorder.begin_work()

    assert waits(job) == (False, False)


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_answer_waits_if_the_output_rank_skipped_the_gather(a_job, goes_on):
    job = a_job(tp=2).warm()
    job.ranks[0].opens().forward()
    job.ranks[1].real_step()  # on a GPU, the host does not wait in the gather
    for rank in job.ranks:
        rank.opens().forward().recorder.begin_work() if goes_on else rank.awaits("rpc")

    assert waits(job) == (True, True)


def test_an_answer_waits_for_a_rank_that_has_yet_to_reach_the_gather_that_its_peer_skipped(a_job):
    job = a_job(tp=2).warm()
    job.ranks[0].opens().forward().reads("rpc").awaits("rpc")
    job.ranks[1].opens().forward().awaits("rpc")

    assert waits(job, then=lambda: job.ranks[1].reads("rpc").gathers().awaits("rpc")) == (True, True)


def test_an_answer_ends_once_a_slower_rank_has_finished_the_step_alike(a_job):
    job = a_job(tp=2).warm()
    job.ranks[0].real_step().awaits("rpc")
    outer = job.ranks[1].real_step().recorder.begin_work()

    def catch_up():
        job.ranks[1].recorder.end_work(outer)
        job.ranks[1].awaits("rpc")

    assert waits(job, then=catch_up) == (True, False)


def test_an_answer_does_not_wait_for_long_if_no_order_comes(a_job, monkeypatch):
    monkeypatch.setattr(agreement, "_PATIENCE_SECONDS", 0.01)
    job = a_job(tp=2).warm()
    job.ranks[0].real_step()

    assert waits(job) == (True, False)
