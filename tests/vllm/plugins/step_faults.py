"""A bug that strikes only in steps with some property, which a seed chooses. $STEP_FAULT_FOLDER/order arms it.

The order is JSON with the seed. The last rank is then held in such a step until the order is removed. If the order
names one of the faults of faults.py, that is committed in the step instead.
"""

import functools
import json
import os
import random
import time
from pathlib import Path
from typing import NamedTuple


class Scheduled(NamedTuple):
    prompt: int
    computed: int
    tokens: int
    is_new: bool
    params: object

    @property
    def decodes(self):
        return self.computed >= self.prompt


class Step(NamedTuple):
    requests: list
    finished: int
    config: object

    @property
    def tokens(self):
        return sum(request.tokens for request in self.requests)


_PARAMS = {
    "logprobs": lambda params: params.logprobs is not None,
    "prompt logprobs": lambda params: params.prompt_logprobs is not None,
    "top-k": lambda params: params.top_k > 0,
    "top-p": lambda params: params.top_p < 1,
    "min-p": lambda params: params.min_p > 0,
    "a seed": lambda params: params.seed is not None,
    "a penalty": lambda params: params.frequency_penalty or params.presence_penalty,
    "a repetition penalty": lambda params: params.repetition_penalty != 1,
    "a logit bias": lambda params: params.logit_bias,
    "min_tokens": lambda params: params.min_tokens,
    "stop strings": lambda params: params.stop,
    "a grammar": lambda params: params.structured_outputs,
}


def _some(condition):
    return lambda step: any(condition(request, step.config) for request in step.requests)


def _properties(chance):
    """Each with its numbers drawn anew."""
    size, new, near, outputs = chance.randint(2, 8), chance.randint(2, 5), chance.randint(1, 6), chance.randint(8, 96)
    least, modulus, length = chance.randint(20, 900), chance.randint(5, 40), chance.randint(100, 1000)
    rest, first, second = chance.randrange(modulus), *chance.sample(list(_PARAMS), 2)
    return {
        f"has exactly {size} requests": lambda step: len(step.requests) == size,
        f"starts at least {new} requests": lambda step: sum(request.is_new for request in step.requests) >= new,
        f"has {least} to {least * 5 // 4} tokens": lambda step: least <= step.tokens <= least * 5 // 4,
        f"has {rest} tokens more than a multiple of {modulus}": (
            lambda step: step.tokens >= modulus and step.tokens % modulus == rest
        ),
        "has as many tokens as a step may": (
            lambda step: step.tokens == step.config.scheduler_config.max_num_batched_tokens
        ),
        f"takes a request to within {near} of the length limit": _some(
            lambda request, config: request.computed + request.tokens >= config.model_config.max_model_len - near
        ),
        "decodes the first token of a block": _some(
            lambda request, config: request.decodes and request.computed % config.cache_config.block_size == 0
        ),
        "starts a prompt of whole blocks": _some(
            lambda request, config: request.is_new and request.prompt % config.cache_config.block_size == 0
        ),
        f"has a prompt of more than {length} tokens": _some(lambda request, _: request.prompt > length),
        "starts a request from the prefix cache": _some(lambda request, _: request.is_new and request.computed),
        "has a later chunk of a prompt": _some(lambda request, _: not request.is_new and not request.decodes),
        f"has a request with {outputs} tokens of output": _some(
            lambda request, _: request.computed - request.prompt + 1 == outputs
        ),
        "starts a request as another has finished": (
            lambda step: step.finished and any(request.is_new for request in step.requests)
        ),
        f"has a request with {first}": _some(lambda request, _: _PARAMS[first](request.params)),
        f"decodes a request with {second}": _some(
            lambda request, _: request.decodes and _PARAMS[second](request.params)
        ),
    }


_CONTEXTS = {
    "": lambda step: True,
    ", and has several requests": lambda step: len(step.requests) > 1,
    ", and mixes prefill with decode": lambda step: len({request.decodes for request in step.requests}) == 2,
}


@functools.cache
def chosen(seed):
    """The property in words, and its test."""
    chance = random.Random(f"step fault {seed}")
    (name, has_property), context = chance.choice(list(_properties(chance).items())), chance.choice(["", *_CONTEXTS])
    return name + context, lambda step: has_property(step) and _CONTEXTS[context](step)


_started = {}


def _step_of(output, config):
    new, cached = output.scheduled_new_reqs, output.scheduled_cached_reqs
    _started.update({request.req_id: (len(request.prompt_token_ids), request.sampling_params) for request in new})
    computed = {request.req_id: request.num_computed_tokens for request in new}
    new_ids = set(computed)
    computed.update(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    requests = [
        Scheduled(_started[name][0], computed[name], tokens, name in new_ids, _started[name][1])
        for name, tokens in output.num_scheduled_tokens.items()
    ]
    return Step(requests, len(output.finished_req_ids), config)


def _strike_if_due(step):
    file = Path(os.environ["STEP_FAULT_FOLDER"], "order")
    try:
        order = json.loads(file.read_text())
    except FileNotFoundError:
        return
    if not (step.requests and chosen(order["seed"])[1](step)):
        return
    file.with_name("struck").write_text(json.dumps([request[:3] for request in step.requests]))
    if "fault" in order:
        file.rename(Path(os.environ["FAULT_FOLDER"], "order"))
    while os.access(file, os.F_OK):
        time.sleep(0.05)


@functools.cache
def install():
    from vllm.v1.worker.gpu_worker import Worker

    execute_model = Worker.execute_model

    @functools.wraps(execute_model)
    def faulty(worker, output, *args, **kwargs):
        if worker.rank == worker.parallel_config.world_size - 1:
            _strike_if_due(_step_of(output, worker.vllm_config))
        return execute_model(worker, output, *args, **kwargs)

    Worker.execute_model = faulty
