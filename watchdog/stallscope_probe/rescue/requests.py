"""Follows each request of an HTTP answer through the engines: where it runs, and which tokens it has had."""

import contextvars
import time
from typing import Any

from stallscope_probe.hooks.vllm import releases
from stallscope_probe.recording.recorder import Recorder
from stallscope_probe.recording.state import RESCUE, Function
from stallscope_probe.wrapping import argument, before, wrap


class Request:
    replica: int | None = None
    """Where it was last sent. This is only known where the API server chooses among replicas."""
    left: int | None = None
    """The replica that it was moved away from, whose outputs for it no longer count."""
    has_finished = False

    def __init__(self, original: Any, processor: Any, news: set["Request"], *, has_siblings: bool) -> None:
        """`original` is vLLM's EngineCoreRequest. It adds itself to `news` with each output."""
        self.news = news
        self.id: str = original.request_id
        self.original, self._processor, self.has_siblings = original, processor, has_siblings
        self.tokens: list[int] = []
        self.output_at: dict[int, int] = {}
        """When each replica last gave it an output."""

    @property
    def is_open(self) -> bool:
        """The API server may also end it by itself, at a stop string or when its client leaves."""
        return not self.has_finished and self.id in self._processor.request_states

    def may_be_wrong(self, wrong_since: dict[int, int]) -> bool:
        return any(at >= wrong_since[replica] for replica, at in self.output_at.items() if replica in wrong_since)


class Requests(list[Request]):
    """The requests of one HTTP answer."""

    def __init__(self) -> None:
        self.has_ended, self.news = False, set[Request]()

    def take_finished(self) -> list[Request]:
        """Those that have finished since the last call. vLLM may have yet to look at the latest outputs."""
        finished = [request for request in self.news if not request.is_open]
        self.news.difference_update(finished) if _Process.is_handling_outputs else self.news.clear()
        return finished

    def end(self) -> None:
        """A background response outlives its HTTP answer, and is not followed from here on."""
        self.has_ended = True
        self.news.clear()
        for request in self:
            if tracked.get(request.id) is request:
                del tracked[request.id]


of_this_task: contextvars.ContextVar[Requests | None] = contextvars.ContextVar("stallscope-rescue", default=None)
tracked: dict[str, Request] = {}


class _Process:
    hooks = 0
    is_handling_outputs = False
    processor: Any = None


def watch_output_processor(module: Any) -> None:
    _Process.hooks += wrap(module.OutputProcessor, "add_request", before(RESCUE, _track), purpose="rescue")


def watch_client(module: Any) -> None:
    client = getattr(module, releases.ASYNC_CLIENT, None)
    _Process.hooks += wrap(client, "get_output_async", _noting_outputs, purpose="rescue")


def can_track() -> bool:
    return _Process.hooks == 2


def raise_in(request_id: str, error: Exception) -> None:
    """Has vLLM itself end a request with an error, for one that no HTTP answer waits for."""
    if _Process.processor and (state := _Process.processor.request_states.get(request_id)):
        state.queue.put(error)


def _track(recorder: Recorder, processor: Any, *args: Any, **kwargs: Any) -> None:
    _Process.processor = processor
    if (own := of_this_task.get()) is not None and not own.has_ended:
        has_siblings = argument(args, kwargs, 2, "parent_req") is not None
        request = Request(argument(args, kwargs, 0, "request"), processor, own.news, has_siblings=has_siblings)
        own.append(request)
        tracked[request.id] = request


def _noting_outputs(original: Function) -> Function:
    async def hooked(client: Any) -> Any:
        _Process.is_handling_outputs = False
        outputs = await original(client)
        _Process.is_handling_outputs = True
        try:
            _note(outputs)
        except Exception as error:
            RESCUE.fail(error)
        return outputs

    return hooked


def _note(outputs: Any) -> None:
    """What passes here reaches the client, so a moved request goes on from exactly these tokens."""
    replica, now, kept = outputs.engine_index, time.monotonic_ns(), []
    for output in outputs.outputs:
        if request := tracked.get(output.request_id):
            if request.left == replica:
                continue
            request.news.add(request)
            request.tokens += output.new_token_ids
            request.output_at[replica], request.has_finished = now, output.finish_reason is not None
        kept.append(output)
    outputs.outputs = kept
