"""Routes requests around data-parallel replicas, and moves requests from one replica to another."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any

from stallscope_probe.hooks.vllm import exchanges, hand_overs, identity, releases
from stallscope_probe.journal.orders import Order
from stallscope_probe.recording.state import RESCUE, Function
from stallscope_probe.rescue import continuation, requests, survival
from stallscope_probe.rescue.requests import Request
from stallscope_probe.wrapping import wrap

_OVERLOADED = 1 << 40
_LEFTOVER_SECONDS = 1.0
_LATE_NEWS_SECONDS = 10.0
"""For this long after a replica was given up, an engine's last message is taken to be that replica's."""


class _Process:
    fits = False
    router: "Router | None" = None


def watch_client(module: Any) -> None:
    client, resources = getattr(module, releases.BALANCING_CLIENT, None), getattr(module, "BackgroundResources", None)
    hooks = [
        wrap(client, "get_core_engine_for_request", _routing, purpose="rescue"),
        wrap(client, "process_engine_outputs", _without_moved_requests, purpose="rescue"),
        wrap(resources, "validate_alive", _outliving_an_engine, purpose="rescue"),
        wrap(client, "call_utility_all_async", _calling_the_living(all_results=True), purpose="rescue")
        or wrap(client, "call_utility_async", _calling_the_living(all_results=False), purpose="rescue"),
    ]
    wrap(client, "get_engine_ranks", _listing_the_living, purpose="rescue")
    _Process.fits = all(hooks)


def router() -> tuple["Router | None", str]:
    """The router of this API server if it can have one. Otherwise the reason, if it has several replicas."""
    client = hand_overs.client()
    if len(getattr(client, "core_engines", ())) < 2:
        return None, ""
    if identity.first_of(client, [releases.DP_BACKEND_IN_CLIENT]) == "ray":
        return None, "Ray runs them"
    if not (_Process.fits and survival.fits() and all(hasattr(client, name) for name in releases.BALANCING_NAMES)):
        return None, "this release's code does not fit its hooks"
    _Process.router = Router(client)
    return _Process.router, ""


def _number(engine: bytes) -> int:
    return int.from_bytes(engine, "little")


class Router:
    """Only the API server's event loop calls it."""

    def __init__(self, client: Any) -> None:
        self.client, self.order = client, Order()
        self.lost: set[int] = set()
        """This outlasts the orders, since a replica that was killed never comes back."""
        self.on_stray: Callable[[], None] = lambda: None
        """Called when vLLM has sent a request to a replica that is being left, as it does for some kinds."""
        self._lost_at = -math.inf
        self._left_behind: dict[bytes, list[str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def living(self) -> list[bytes]:
        return [engine for engine in self.client.core_engines if _number(engine) not in self.lost]

    def is_left(self, replica: int | None) -> bool:
        return replica in self.order.leave or replica in self.lost

    def follow(self, order: Order) -> None:
        self.order = order
        if not self.lost.issuperset(order.lose):
            self.lost.update(order.lose)
            self._lost_at = time.monotonic()
            asyncio.get_running_loop().call_later(_LEFTOVER_SECONDS, self._end_leftovers)
            # A call such as a LoRA load waits for every replica, and the lost one will never answer.
            for call in [call for call in self.client.utility_results.values() if not call.done()]:
                call.set_exception(RuntimeError("stallscope killed a replica that this call waited for. Try again."))
        # Moved requests stay on the old replica until it is taken back, since they are the evidence of its stall.
        for engine in [engine for engine in self._left_behind if not self.is_left(_number(engine))]:
            self._start(self.client._abort_requests(self._left_behind.pop(engine), engine))

    def move(self, request: Request) -> bool:
        """Returns false if it cannot be continued exactly, or has been moved before."""
        if (rest := continuation.of(request, self.client.vllm_config)) is None:
            return False
        request.left, request.replica = request.replica, None
        if (engine := self.client.reqs_in_flight.pop(request.id, None)) is not None:
            self._left_behind.setdefault(engine, []).append(request.id)
            if (counts := getattr(self.client, "engine_inflight", None)) is not None:
                counts[engine] -= 1
        self._start(self._send(request, rest))
        return True

    def choose(self, original: Function, request: Any) -> bytes:
        """vLLM still makes the choice, but sees the replicas to avoid as overloaded."""
        engines, pinned, exchange = self.client.core_engines, request.data_parallel_rank, exchanges.current()
        avoided = [i for i, engine in enumerate(engines) if _number(engine) in (*self.order.avoid, *self.lost)]
        if pinned in avoided and not (exchange and exchange.is_canary):  # a canary is meant for the suspect
            request.data_parallel_rank = None
        loads = [self.client.lb_engines[index] for index in avoided]
        for load in loads:
            load[1] += _OVERLOADED
        try:
            chosen: bytes = original(self.client, request)
        finally:
            for load in loads:
                load[1] -= _OVERLOADED
        if tracked := requests.tracked.get(request.request_id):
            tracked.replica = _number(chosen)
            if self.is_left(tracked.replica):
                asyncio.get_running_loop().call_soon(self.on_stray)
        return chosen

    def excuses_a_death(self, otherwise: Callable[[], None]) -> bool:
        """An engine's last message does not say whose it is. `otherwise` is called if no replica is given up for it."""
        since = time.monotonic() - _LATE_NEWS_SECONDS
        if self._lost_at < since and not self.order.has_spare:
            return False

        def decide() -> None:
            if self._lost_at < since:
                otherwise()

        asyncio.get_running_loop().call_later(survival.GRACE_SECONDS, decide)
        return True

    async def _send(self, request: Request, rest: Any) -> None:
        try:
            if request.is_open:
                await self.client.add_request_async(rest)
        except Exception as error:  # vLLM is shutting down
            requests.raise_in(request.id, error)

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    def _end_leftovers(self) -> None:
        """These came by a WebSocket, or run in the background."""
        with RESCUE.guard():
            for request_id, engine in list(self.client.reqs_in_flight.items()):
                if _number(engine) in self.lost:
                    requests.raise_in(request_id, RuntimeError("stallscope killed this request's replica."))


def _router_of(client: Any) -> Router | None:
    return found if (found := _Process.router) and found.client is client else None


def _routing(original: Function) -> Function:
    def hooked(client: Any, request: Any) -> Any:
        return found.choose(original, request) if (found := _router_of(client)) else original(client, request)

    return hooked


def _without_moved_requests(original: Function) -> Function:
    """A replica that wakes up reports a moved request as finished, and vLLM would forget where that request runs."""

    def hooked(client: Any, outputs: Any) -> Any:
        if finished := outputs.finished_requests:
            known = filter(None, map(requests.tracked.get, finished))
            finished.difference_update([request.id for request in known if request.left == outputs.engine_index])
        return original(client, outputs)

    return hooked


def _outliving_an_engine(original: Function) -> Function:
    """An engine that fails sends a last message, on which vLLM ends every request and then itself."""

    def hooked(resources: Any, frames: list[Any]) -> None:
        try:
            original(resources, frames)
        except Exception as error:
            if not (found := _Process.router) or found.client.resources is not resources:
                raise
            client, death = found.client, error

            def believe_it() -> None:
                resources.engine_dead = True
                client.outputs_queue.put_nowait(death)

            if not found.excuses_a_death(believe_it):
                raise
            resources.engine_dead = False
            frames[:] = client.encoder.encode([])  # this decodes as outputs with every field at its default

    return hooked


def _calling_the_living(*, all_results: bool) -> Callable[[Function], Function]:
    """Loading a LoRA adapter, for one, waits for the answer of every engine."""

    def decorate(original: Function) -> Function:
        async def hooked(client: Any, method: str, *args: Any) -> Any:
            if not (found := _router_of(client)) or not found.lost:
                return await original(client, method, *args)
            calls = (client._call_utility_async(method, *args, engine=engine) for engine in found.living)
            results = await asyncio.gather(*calls)
            return results if all_results else results[0]

        return hooked

    return decorate


def _listing_the_living(original: Function) -> Function:
    def hooked(client: Any) -> Any:
        return list(map(_number, found.living)) if (found := _router_of(client)) else original(client)

    return hooked
