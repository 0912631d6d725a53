"""kv-null-block between a front end and an engine, on fakes. tests/vllm/test_recent_bugs.py runs it on vLLM."""

import asyncio
import sys
from types import ModuleType, SimpleNamespace

import pytest

from stallscope_probe.patches import kv_null_block

BLOCK, LIMIT, ROOM = 128, 1024, 896


@pytest.fixture
def vllm(monkeypatch):
    """Builds a front end of the given class over an engine in another process."""

    class EngineCore:
        def preprocess_add_request(self, request):
            return request, 0

    class FrontEnd:
        def add_request(self, request):
            self.input_processor.assign_request_id(request)
            self.registered.append(request)
            self.engine.preprocess_add_request(request)

        async def get_supported_tasks(self):
            return ("generate",)

    classes = SimpleNamespace(EngineCore=EngineCore, LLMEngine=FrontEnd, AsyncLLM=type("AsyncLLM", (FrontEnd,), {}))
    for hook in kv_null_block.HOOKS.values():
        hook(classes)
    routes = ModuleType(kv_null_block.MAX_TOKENS_MODULES[0])
    routes.get_max_tokens = lambda limit, max_tokens, input_length: limit - input_length
    monkeypatch.setitem(sys.modules, routes.__name__, routes)

    def start(kind="LLMEngine", blocks=8, is_patched=True):
        engine, front_end = EngineCore(), getattr(classes, kind)()
        cache = SimpleNamespace(num_blocks=blocks, num_gpu_blocks=blocks, block_size=BLOCK)
        drafts = {"num_lookahead_tokens": 0, "num_spec_tokens": 0}
        engine.scheduler = SimpleNamespace(kv_cache_config=cache, block_size=BLOCK, **drafts)
        if is_patched:
            kv_null_block.apply(engine)

        def call(name):
            front_end.questions += 1
            return getattr(engine, name)()

        async def call_async(name):
            return call(name)

        model, parallel = SimpleNamespace(max_model_len=LIMIT), SimpleNamespace(data_parallel_size=1)
        front_end.vllm_config = SimpleNamespace(cache_config=cache, model_config=model, parallel_config=parallel)
        front_end.engine_core = SimpleNamespace(call_utility=call, call_utility_async=call_async)
        front_end.input_processor = SimpleNamespace(assign_request_id=lambda request: None)
        vars(front_end).update(engine=engine, routes=routes, registered=[], questions=0)
        return front_end

    return start


def a_request(prompt, tokens=100):
    sampling = SimpleNamespace(min_tokens=tokens)
    return SimpleNamespace(
        prompt_token_ids=[9] * prompt, num_prompt_tokens=prompt, max_tokens=tokens, sampling_params=sampling
    )


def test_a_prompt_that_cannot_fit_is_refused_before_it_is_registered(vllm):
    script = vllm()

    with pytest.raises(ValueError, match=f"has room for {ROOM}"):
        script.add_request(a_request(ROOM + 1))
    script.add_request(longest := a_request(ROOM))

    assert script.registered == [longest]
    assert script.questions == 1


def test_an_answer_ends_with_the_cache_even_before_min_tokens(vllm):
    vllm().add_request(request := a_request(880))

    assert request.max_tokens == request.sampling_params.min_tokens == 17


def test_a_server_refuses_before_it_begins_to_stream(vllm):
    server = vllm("AsyncLLM")

    assert asyncio.run(server.get_supported_tasks()) == ("generate",)
    assert server.routes.get_max_tokens(LIMIT, None, ROOM) == LIMIT - ROOM
    with pytest.raises(ValueError, match="The prompt has 1000 tokens"):
        server.routes.get_max_tokens(LIMIT, None, 1000)


@pytest.mark.parametrize(("blocks", "questions"), [(8, 1), (9, 0)])
def test_nothing_is_refused_if_the_engine_is_not_patched(vllm, blocks, questions):
    script = vllm(blocks=blocks, is_patched=False)

    script.add_request(a_request(1000))

    assert len(script.registered) == 1
    assert script.questions == questions


@pytest.mark.swallows("cannot ask the engine")
def test_a_front_end_serves_on_if_its_engine_cannot_be_asked(vllm, caplog):
    script = vllm()
    del script.engine_core.call_utility

    script.add_request(a_request(5))

    assert len(script.registered) == 1
    assert "cannot ask the engine" in caplog.text
