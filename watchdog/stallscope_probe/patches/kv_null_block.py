"""Keeps each request within the KV blocks that it can really get, which are all but the reserved one.

The engine shortens answers. A prompt that cannot fit must be refused by the front end, before that has registered the
request: a script would otherwise wait for it for ever, and an HTTP client would get a 500. So a front end asks its
engine once for the longest prompt that fits.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from stallscope_probe.hooks.vllm import identity
from stallscope_probe.patches.shape import Source
from stallscope_probe.recording.state import Function, log
from stallscope_probe.wrapping import argument, wrap, wrap_everywhere

SCRIPT_MODULE = "vllm.v1.engine.llm_engine"
# The HTTP routes call this function before they begin to stream, while they can still answer with a 400.
MAX_TOKENS_MODULES = ("vllm.entrypoints.utils", "vllm.entrypoints.serve.utils.api_utils")
_QUESTION, _HAS_ASKED = "stallscope_longest_prompt", "_stallscope_has_asked"


def check_shape(engine: Any) -> None:
    if hasattr(engine, "process_input_sockets"):  # there, an exception would otherwise end the input thread
        inputs = Source(type(engine), "process_input_sockets")
        inputs.expect(inputs.calls("_handle_request_preproc_error"), "cannot fail one request")
    else:
        add_request = Source(sys.modules[SCRIPT_MODULE].LLMEngine, "add_request")
        add_request.expect(add_request.calls("assign_request_id"), "cannot refuse a request before it registers it")


def apply(engine: Any) -> None:
    scheduler = engine.scheduler
    drafts = scheduler.num_lookahead_tokens + scheduler.num_spec_tokens
    room = (scheduler.kv_cache_config.num_blocks - 1) * scheduler.block_size - drafts

    def decorate(preprocess: Function) -> Function:
        def preprocess_within_the_cache(*args: Any, **kwargs: Any) -> Any:
            request, *_ = result = preprocess(*args, **kwargs)
            _refuse_if_too_long(request.num_prompt_tokens, room)  # for a front end that has not asked
            longest_answer = room - request.num_prompt_tokens + 1  # the last token needs no room
            request.max_tokens = min(request.max_tokens, longest_answer)
            if request.sampling_params is not None:  # vLLM looks at min_tokens first
                request.sampling_params.min_tokens = min(request.sampling_params.min_tokens, longest_answer)
            return result

        return preprocess_within_the_cache

    wrap(engine, "preprocess_add_request", decorate, purpose=__name__)
    setattr(engine, _QUESTION, lambda: room)


def _watch_engine(module: Any) -> None:
    """An engine that is not patched answers None. It would log an error if it did not know the question."""
    setattr(module.EngineCore, _QUESTION, _no_limit)


def _no_limit(engine: Any) -> None:
    return None


def _watch_script(module: Any) -> None:
    def decorate(add_request: Function) -> Function:
        def ask_and_add_request(front_end: Any, *args: Any, **kwargs: Any) -> Any:
            with _guard():
                if _should_ask(front_end):
                    engine = getattr(front_end.engine_core, "engine_core", None)  # if it is in this process
                    room = getattr(engine, _QUESTION)() if engine else front_end.engine_core.call_utility(_QUESTION)
                    if room is not None:
                        _limit_prompts(front_end, room)
            return add_request(front_end, *args, **kwargs)

        return ask_and_add_request

    wrap(module.LLMEngine, "add_request", decorate, purpose=__name__)


def _watch_server(module: Any) -> None:
    """The API server asks for the engine's tasks before it serves."""

    def decorate(get_supported_tasks: Function) -> Function:
        async def ask_and_get_tasks(front_end: Any) -> Any:
            with _guard():
                room = await front_end.engine_core.call_utility_async(_QUESTION) if _should_ask(front_end) else None
                if room is not None:
                    _limit_prompts(front_end, room)
                    _limit_streamed_prompts(room)
            return await get_supported_tasks(front_end)

        return ask_and_get_tasks

    wrap(module.AsyncLLM, "get_supported_tasks", decorate, purpose=__name__)


@contextlib.contextmanager
def _guard() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(
            "stallscope: the patch kv-null-block cannot ask the engine for its longest prompt (%s), so a prompt that "
            "does not fit gets an internal error. Please report this if the engine runs with the probe.",
            type(error).__name__,
        )


def _should_ask(front_end: Any) -> bool:
    """True at the first call, unless the KV cache clearly has room. The front end knows the blocks of all replicas."""
    if _HAS_ASKED in vars(front_end):
        return False
    vars(front_end)[_HAS_ASKED] = True
    cache, config = front_end.vllm_config.cache_config, identity.config_of(front_end.vllm_config)
    usable_tokens = ((cache.num_gpu_blocks or 0) // int(config["dp"]) - 1) * (cache.block_size or 0)
    return bool(usable_tokens < int(config["max_model_len"]))


def _limit_prompts(front_end: Any, room: int) -> None:
    def decorate(assign_request_id: Function) -> Function:
        def assign_id_if_prompt_fits(request: Any) -> Any:
            prompt = request.prompt_token_ids if request.prompt_token_ids is not None else request.prompt_embeds
            _refuse_if_too_long(len(prompt), room)
            return assign_request_id(request)

        return assign_id_if_prompt_fits

    wrap(front_end.input_processor, "assign_request_id", decorate, purpose=__name__)


def _limit_streamed_prompts(room: int) -> None:
    def decorate(get_max_tokens: Function) -> Function:
        def get_max_tokens_if_prompt_fits(*args: Any, **kwargs: Any) -> Any:
            _refuse_if_too_long(argument(args, kwargs, 2, "input_length", 0), room)
            return get_max_tokens(*args, **kwargs)

        return get_max_tokens_if_prompt_fits

    for name in MAX_TOKENS_MODULES:
        if name in sys.modules:
            wrap_everywhere(sys.modules[name], "get_max_tokens", decorate)


def _refuse_if_too_long(prompt: int, room: int) -> None:
    if prompt <= room:
        return
    # vLLM answers its own validation error with a 400. In later releases that is no longer a ValueError.
    invalid = getattr(sys.modules.get("vllm.exceptions"), "VLLMValidationError", ValueError)
    error = invalid if issubclass(invalid, ValueError) else type("PromptTooLong", (invalid, ValueError), {})
    raise error(
        f"The prompt has {prompt} tokens, but the KV cache has room for {room}. Shorten the prompt, or give vLLM a "
        "larger KV cache. stallscope's patch kv-null-block refuses it, because it would block every other request."
    )


HOOKS = {"vllm.v1.engine.core": _watch_engine, SCRIPT_MODULE: _watch_script, "vllm.v1.engine.async_llm": _watch_server}
