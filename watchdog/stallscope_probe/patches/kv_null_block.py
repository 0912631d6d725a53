"""Keeps each request within the blocks that it can really get: all but the reserved one."""

from typing import Any

from stallscope_probe.patches.shape import Source, Unfamiliar
from stallscope_probe.recording.state import Function
from stallscope_probe.wrapping import wrap

_FULL_ATTENTION = (["FullAttentionSpec"], ["MLAAttentionSpec"])


def check_shape(engine: Any) -> None:
    groups = engine.scheduler.kv_cache_config.kv_cache_groups
    if [type(group.kv_cache_spec).__name__ for group in groups] not in _FULL_ATTENTION:
        raise Unfamiliar("its KV cache is not one group of full attention")
    if hasattr(engine, "process_input_sockets"):  # there, an exception would otherwise end the input thread
        inputs = Source(type(engine), "process_input_sockets")
        inputs.expect(inputs.calls("_handle_request_preproc_error"), "cannot fail one request")


def apply(engine: Any) -> None:
    scheduler = engine.scheduler
    drafts = scheduler.num_lookahead_tokens + scheduler.num_spec_tokens
    room = (scheduler.kv_cache_config.num_blocks - 1) * scheduler.block_size - drafts

    def decorate(preprocess: Function) -> Function:
        def preprocess_within_the_cache(*args: Any, **kwargs: Any) -> Any:
            request, *_ = result = preprocess(*args, **kwargs)
            if (prompt := request.num_prompt_tokens) > room:
                raise ValueError(
                    f"The prompt has {prompt} tokens, and the KV cache has room for {room}. stallscope's patch "
                    "kv-null-block fails it, since it would hold up every other request."
                )
            request.max_tokens = min(request.max_tokens, room - prompt + 1)  # the last token needs no room
            return result

        return preprocess_within_the_cache

    wrap(engine, "preprocess_add_request", decorate, purpose=__name__)
