"""Sends a drill's traffic to an `LLM` in this process. Under torchrun, every rank runs this in step with the others."""

import itertools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from stallscope.drill.traffic import Request, Sent, Wave
from stallscope.model.errors import InputError

_MAX_MESSAGE = 200
_SECONDS_FOR_A_STEP = 0.02  # ranks cannot abort by their own clocks, so they count steps


class Engine:
    def __init__(self, llm: Any, record_thread: Callable[[], None]) -> None:
        """`record_thread` has the probe record the thread that calls it as it does the main thread."""
        if not hasattr(llm, "llm_engine"):
            raise InputError("drill() takes an instance of vLLM's class LLM. For a server, run `stallscope drill URL`.")
        self.progress_at = time.monotonic()
        self._engine, self._record_thread = llm.llm_engine, record_thread
        self._torch: Any = sys.modules["torch"]
        self._params: Any = sys.modules["vllm"].SamplingParams
        self._ids = itertools.count()
        self._failure: str | None = None
        self._gpu = self._torch.cuda.current_device() if self._torch.cuda.is_initialized() else None
        try:
            config = self._engine.vllm_config
        except AttributeError:  # up to 0.6.3, the engine itself has the config's fields
            config = self._engine
        self._limit: int = config.model_config.max_model_len
        parallel, distributed = config.parallel_config, self._torch.distributed
        self._replica = getattr(parallel, "data_parallel_index", getattr(parallel, "data_parallel_rank", 0))
        is_launched = parallel.distributed_executor_backend == "external_launcher"
        self._ranks = distributed.new_group(backend="gloo") if is_launched else None
        self.is_first_rank = not is_launched or distributed.get_rank() == 0

    def max_model_len(self) -> int | None:
        return self._limit

    def send(self, wave: Wave, cancelled: threading.Event) -> Sent:
        """A request's delay and its abort count in steps here, which are the same on every rank."""
        self._adopt_thread()
        self.progress_at = time.monotonic()
        errors: list[str] = []
        own = [request for request in wave if (request.replica or 0) == self._replica]
        last_delay, aborts = max(request.delay for request in wave), dict[int, list[str]]()
        try:
            for step in itertools.count():
                for request in (request for request in own if request.delay == step):
                    added = self._add(request, errors)
                    if (steps := _steps_until_abort(request)) is not None:
                        aborts.setdefault(step + steps, []).extend(added)
                if step in aborts:
                    self._engine.abort_request(aborts.pop(step))
                if self._engine.has_unfinished_requests():  # of any replica
                    if self._engine.step():
                        self.progress_at = time.monotonic()
                elif step >= last_delay:
                    break
        except Exception as error:
            self._failure = f"vLLM's engine raised {type(error).__name__}"
            return Sent(0, [self._failure])
        return Sent(len(wave) - len(errors), errors)

    def failure(self) -> str | None:
        return self._failure

    def has_other_requests(self) -> bool:
        return bool(self._engine.get_num_unfinished_requests())

    def largest(self, value: int) -> int:
        if self._ranks is None or self._failure:
            return value
        values, distributed = self._torch.tensor([value], device="cpu"), self._torch.distributed
        distributed.all_reduce(values, distributed.ReduceOp.MAX, group=self._ranks)
        return int(values[0])

    def _adopt_thread(self) -> None:
        """The engine runs on the drill's thread, so that the caller's can return from a hang."""
        self._record_thread()
        if self._gpu is not None:
            self._torch.cuda.set_device(self._gpu)

    def _add(self, request: Request, errors: list[str]) -> list[str]:
        added: list[str] = []
        if request.is_chat:
            errors.append("only a server has a route for chat")
            return added
        given = request.prompts
        try:
            for prompt in [given] if isinstance(given, str) else [{"prompt_token_ids": list(ids)} for ids in given]:
                self._engine.add_request(name := f"drill-{next(self._ids)}", prompt, self._sampling_params(request))
                added.append(name)
        except Exception as error:
            errors.append(f"vLLM raised {type(error).__name__}: {' '.join(str(error).split())[:_MAX_MESSAGE]}")
        return added

    def _sampling_params(self, request: Request) -> Any:
        params, module = dict(request.params), sys.modules[self._params.__module__]
        if grammar := params.pop("structured_outputs", None):
            if hasattr(module, "StructuredOutputsParams"):
                params["structured_outputs"] = module.StructuredOutputsParams(**grammar)
            else:
                params["guided_decoding"] = module.GuidedDecodingParams(**grammar)
        return self._params(max_tokens=request.max_tokens, **params)


def _steps_until_abort(request: Request) -> int | None:
    if request.abort_after_seconds is not None:
        return int(request.abort_after_seconds / _SECONDS_FOR_A_STEP)
    return request.abort_after_tokens
