"""Reads the sidecar's order on the API server's event loop, carries it out, and notes in the journal what it did."""

import asyncio
import time
from collections import deque
from collections.abc import Collection
from typing import Any

from stallscope_probe.hooks.vllm import hand_overs, identity, releases
from stallscope_probe.journal.layout import RescueAction
from stallscope_probe.journal.orders import Order, OrderFile
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import RESCUE, log
from stallscope_probe.rescue.agreement import TpGroup
from stallscope_probe.rescue.answers import Answer, Answers
from stallscope_probe.rescue.replicas import Router
from stallscope_probe.rescue.requests import Request

_LOOK_SECONDS = 0.1
# These keep the note within its slot, even with ids whose every character needs an escape.
_KEPT_ACTIONS = 6
_MAX_LISTED_BYTES = 32 << 10
_MAX_ID_LENGTH = 200

Done = dict[RescueAction, list[list[Request]]]
"""For each action, the requests of each answer that it was done to."""


class Follower:
    def __init__(self, recorder: Recorder, server: Any, router: Router | None) -> None:
        """`server` is uvicorn's."""
        self._journal, self._server, self._router = recorder.journal, server, router
        self._file = OrderFile(self._journal.folder, self._journal.name)
        self.answers = Answers(self._check, before_status=self._follow_if_engine_is_dead)
        self._order: Order | None = None
        self._groups: list[tuple[int, TpGroup]] = []
        self._actions: deque[dict[str, object]] = deque(maxlen=_KEPT_ACTIONS)
        self._serial = 0
        if router:
            router.on_stray = RESCUE.guard()(self._end_or_move)
        self._acknowledge()

    def look(self) -> None:
        """After an error of ours, no order holds any more."""
        asyncio.get_running_loop().call_later(_LOOK_SECONDS, self.look)
        with RESCUE.guard():
            self._read_order()
            is_ending = self._server.should_exit or _is_engine_dead()
            for answer in self.answers.open if is_ending else ():  # or uvicorn would wait for them
                answer.release()

    def _read_order(self) -> None:
        order = self._file.read() if RESCUE.recorder else None
        if order and _is_engine_dead():
            order = order._replace(fails=True)
        if order != self._order:
            self._follow(order)

    def _follow_if_engine_is_dead(self) -> None:
        """vLLM notices a crash before the sidecar. It gives a stream a 200 with an error, which no router retries."""
        with RESCUE.guard():
            if _is_engine_dead():
                self._read_order()

    def _follow(self, given: Order | None) -> None:
        before, order = self.answers.order, given or Order()
        self._order, self.answers.order = given, order
        if self._router:
            self._router.follow(order)
        if order.tp_groups != before.tp_groups:
            for _, group in self._groups:
                group.close()
            self._groups = [(replica, TpGroup(self._journal.folder, rings)) for replica, rings in order.tp_groups]
        self._end_or_move()

    def _end_or_move(self) -> None:
        order, done = self.answers.order, Done()
        suspects = set(order.leave).difference(order.lose)
        for answer in list(self.answers.open):
            if not answer.has_ended and (action := self._rescue(answer, order)):
                done.setdefault(action, []).append(answer.requests)
            if not order.fails and suspects.isdisjoint(request.replica for request in answer.requests):
                answer.release()
        for action, answers in done.items():
            self._note(action, answers)
        self._acknowledge()

    def _rescue(self, answer: Answer, order: Order) -> RescueAction | None:
        router, wrong_since = self._router, dict(order.wrong_since)
        is_wrong = any(request.may_be_wrong(wrong_since) for request in answer.requests)
        stuck = [request for request in answer.requests if router and router.is_left(request.replica)]
        stuck = [request for request in stuck if request.is_open]
        if not (order.fails or is_wrong) and router and all(map(router.move, stuck)):
            return RescueAction.MOVED if stuck else None
        if not (order.fails or is_wrong or stuck):
            return None
        answer.fail(counts_as_unanswered=order.fails)
        return RescueAction.WRONG if is_wrong else RescueAction.FAILED

    async def _check(self, finished: Collection[Request]) -> None:
        replicas = {replica for request in finished for replica in request.output_at if replica != request.left}
        with RESCUE.guard():
            for group in [group for replica, group in self._groups if replica in replicas]:
                await group.wait_for_agreement()

    def _note(self, action: RescueAction, answers: list[list[Request]]) -> None:
        """An answer that has not reached an engine yet is counted, but has no id."""
        listed, room = [], _MAX_LISTED_BYTES
        for name in (request.id[:_MAX_ID_LENGTH] for requests in answers for request in requests):
            if (room := room - 2 * len(ascii(name))) > 0:
                listed.append(name)
        self._serial += 1
        entry = {"serial": self._serial, "at": time.monotonic_ns(), "action": action, "count": len(answers)}
        self._actions.append({**entry, "requests": listed})
        self._journal.set_note("rescue", {"actions": list(self._actions)})
        log.warning("stallscope: %s: %d, on the sidecar's order.", action.value.replace("_", " "), len(answers))

    def _acknowledge(self) -> None:
        state = {
            "routes": self._router is not None,
            "has_order": self._order is not None,
            "fails": self.answers.order.fails,
            "lost": sorted(self._router.lost) if self._router else [],
            "actions": self._serial,
        }
        self._journal.add_fact("identity", rescue=state)


def _is_engine_dead() -> bool:
    return bool(identity.first_of(hand_overs.client(), [releases.ENGINE_IS_DEAD_IN_CLIENT]))
