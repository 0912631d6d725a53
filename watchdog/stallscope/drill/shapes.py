"""The shapes of traffic. Each takes a server to the edges of one part of its scheduler or its model runner."""

import itertools
import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from stallscope.drill.traffic import GRAMMARS, CannotSend, Idle, Request, Shape, Traffic, Wave

MIXES_PER_ROUND = 9
_MIX = re.compile(r"mix-[1-9]\d{0,8}")
_IDLE_SECONDS = 2.0  # vLLM's processes stop spinning after one second
_MAX_CONNECTIONS = 48
_LONG = 4096  # only the shapes at the length limit go further, since a prompt may take many seconds
_TEXT = "The quick brown fox jumps over the lazy dog."

Waves = Iterator[Wave | Idle]


def _one_request(traffic: Traffic) -> Waves:
    yield [traffic.request(max_tokens=8, replica=None)]
    yield [traffic.request(max_tokens=4, replica=None, streams=False)]


def _one_replica_busy(traffic: Traffic) -> Waves:
    for replica in _replicas(traffic):
        yield [traffic.request(max_tokens=10, replica=replica)]


def _unequal_batches(traffic: Traffic) -> Waves:
    """One replica goes through its batch sizes, while each of the others has one request."""
    for busy in _replicas(traffic)[:2]:
        batch = _shrinking_batch(traffic, busy)
        others = (replica for replica in range(traffic.layout.dp) if replica != busy)
        yield [*batch, *(traffic.request(max_tokens=batch[0].max_tokens, replica=replica) for replica in others)]
    lengths = [_long(traffic) // 2, *(traffic.short() for _ in range(traffic.layout.dp - 1))]
    yield [traffic.request(length, 3, replica=replica) for replica, length in enumerate(lengths)]


def _batch_sizes(traffic: Traffic) -> Waves:
    yield _shrinking_batch(traffic, traffic.replica)


def _more_requests_than_slots(traffic: Traffic) -> Waves:
    slots = traffic.layout.max_num_seqs
    groups = _groups(slots + 2 + min(slots, 64))
    yield [traffic.request([traffic.short() for _ in range(size)], traffic.random.randint(4, 10)) for size in groups]


def _short_prompts(traffic: Traffic) -> Waves:
    """Kernels and CUDA graphs are chosen by a step's number of tokens, and change at powers of two."""
    powers = [2**exponent for exponent in range(2, 10) if 2**exponent < traffic.layout.max_model_len - 1]
    for length in sorted({1, 2, *(power + offset for power in powers for offset in (-1, 0, 1))}):
        yield [traffic.request(length, 1 + length % 2)]


def _block_boundaries(traffic: Traffic) -> Waves:
    block = traffic.layout.block_size
    edges = [edge for edge in (block, 2 * block, 3 * block) if edge + 1 < traffic.layout.max_model_len]
    if not edges:
        raise CannotSend("one block holds a whole request")
    for edge in edges:
        for offset in (-1, 0, 1) if edge == block else (0,):
            yield [traffic.request(edge + offset, 2)]
    yield [traffic.request(block - 3, tokens) for tokens in (6, 4, 3, 2)]  # outputs that end around the boundary


def _chunk_boundaries(traffic: Traffic) -> Waves:
    """Prompts that fill a step, nearly fill it, and spill into the next."""
    step = traffic.layout.max_num_batched_tokens
    for total in (step - 1, step, step + 1, 2 * step + traffic.short()):
        fits = total < traffic.layout.max_model_len - 1
        yield [traffic.request(total if fits else traffic.filling(total), 2)]
    yield [traffic.request(max_tokens=10), traffic.request(traffic.filling(2 * step), 2, delay=1)]


def _prefill_during_decode(traffic: Traffic) -> Waves:
    running = [traffic.request(max_tokens=14) for _ in range(2)]
    lengths = ([1], [traffic.short() for _ in range(3)], [_long(traffic) // 4])
    yield [*running, *(traffic.request(new, 3, delay=1 + 3 * index) for index, new in enumerate(lengths))]


def _long_output(traffic: Traffic) -> Waves:
    yield [traffic.request(max_tokens=70), traffic.request(max_tokens=40), traffic.request(delay=34)]


def _shared_prefixes(traffic: Traffic) -> Waves:
    block = traffic.layout.block_size
    prefix = traffic.tokens(min(2 * block, (traffic.layout.max_model_len - 8) // block * block) or block // 2)
    yield [traffic.request(prefix, 2)]
    yield [traffic.request(prefix, 2)]
    yield [traffic.request(prefix + traffic.tokens(1), 2)]
    yield [traffic.request(prefix[:-1] + traffic.tokens(4), 2), traffic.request(prefix + traffic.tokens(5), 4)]
    fresh = traffic.tokens(len(prefix) + 1)
    yield [traffic.request(fresh, tokens) for tokens in (4, 3, 2)]


def _aborts(traffic: Traffic) -> Waves:
    """The request after each shows whether the server still answers."""
    slots, long = traffic.layout.max_num_seqs, _long(traffic)
    waves = [
        [traffic.request(long, 16, abort_after_seconds=seconds) for seconds in (0.01, 0.03, 0.1)],
        [traffic.request(max_tokens=32, abort_after_tokens=1)],
        [traffic.request(max_tokens=5, abort_after_tokens=4)],
        [traffic.request(max_tokens=8), traffic.request(max_tokens=32, abort_after_tokens=2)],
        [traffic.request(max_tokens=32, streams=False, abort_after_seconds=0.08)],
        [traffic.request([traffic.short()] * (slots + 2), 32, abort_after_tokens=3)],  # some are still queued
    ]
    for wave in waves:
        yield wave
        yield [traffic.request(max_tokens=1)]


def _after_idling(traffic: Traffic) -> Waves:
    yield [traffic.request(max_tokens=2)]
    yield Idle(_IDLE_SECONDS)
    yield [traffic.request(replica=replica) for replica in _other_replicas(traffic)[:1] or [None]]


def _text_and_chat(traffic: Traffic) -> Waves:
    for is_chat in (False, True):
        yield [replace(traffic.request(max_tokens=3), prompts=_TEXT, is_chat=is_chat)]


def _many_long_prompts(traffic: Traffic) -> Waves:
    long, count = _long(traffic), min(traffic.layout.max_num_seqs + 1, 12)
    yield [traffic.request(traffic.random.randint(long // 2, long - 8), 8) for _ in range(count)]


def _output_to_the_limit(traffic: Traffic) -> Waves:
    """Alone, and while the other replicas and a neighbour in its batch go on."""
    limit, room = traffic.layout.max_model_len, min(10, traffic.layout.max_model_len // 3)
    prompt = traffic.tokens(limit - room)  # the prefix cache spares the second wave its prefill
    yield [traffic.request(prompt, room)]
    for replicas in filter(None, (_other_replicas(traffic), [traffic.replica])):
        peers = (traffic.request(max_tokens=2 * room, replica=replica, delay=1) for replica in replicas)
        yield [traffic.request(prompt, room), *peers]


def _prompt_at_the_limit(traffic: Traffic) -> Waves:
    for room in (1, 2):
        yield [traffic.request(traffic.layout.max_model_len - room, room), traffic.request()]


_SAMPLING: Mapping[str, Callable[[Traffic], list[dict[str, Any]]]] = {
    "temperature": lambda _: [{"temperature": 0.8}, {"temperature": 1.0, "seed": 7, "ignore_eos": False}],
    "top-k-top-p": lambda _: [{"temperature": 1.0, **cut} for cut in ({"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1})],
    "penalties": lambda _: [{"presence_penalty": 0.5}, {"frequency_penalty": 0.5}, {"repetition_penalty": 1.2}],
    "token-filters": lambda traffic: [
        {"logit_bias": dict.fromkeys(traffic.token_ids[:3], 2.0)},
        {"allowed_token_ids": list(traffic.token_ids[:8])},
        {"bad_words": ["fox"]},
    ],
    "stop-conditions": lambda traffic: [
        {"stop": [" ", "e"]},
        {"stop_token_ids": [traffic.token_ids[0]], "logit_bias": {traffic.token_ids[0]: 100.0}},
        {"min_tokens": 3, "ignore_eos": False},
    ],
    "parallel-sampling": lambda _: [{"n": 3, "temperature": 1.0}],
    "logprobs": lambda _: [{"logprobs": 0}, {"logprobs": 5}],
    "prompt-logprobs": lambda _: [{"prompt_logprobs": 2}],
    "structured-output": lambda _: [{"structured_outputs": {kind: GRAMMARS[kind]}} for kind in ("regex", "json")],
}


def _sampling(family: Callable[[Traffic], list[dict[str, Any]]]) -> Shape:
    def shape(traffic: Traffic) -> Waves:
        """Each variant alone, and then all of them in one batch with a greedy request."""
        variants = family(traffic)
        for params in variants:
            yield [_with_params(traffic, params, 3)]
        yield [traffic.request(max_tokens=7), *(_with_params(traffic, params, 4) for params in variants)]

    return shape


# Those that stress the scheduler come first, since most hangs begin there.
SHAPES: Mapping[str, Shape] = {
    "one-request": _one_request,
    "one-replica-busy": _one_replica_busy,
    "unequal-batches": _unequal_batches,
    "batch-sizes": _batch_sizes,
    "more-requests-than-slots": _more_requests_than_slots,
    "prefill-during-decode": _prefill_during_decode,
    "block-boundaries": _block_boundaries,
    "shared-prefixes": _shared_prefixes,
    "output-to-the-limit": _output_to_the_limit,
    "prompt-at-the-limit": _prompt_at_the_limit,
    "chunk-boundaries": _chunk_boundaries,
    "short-prompts": _short_prompts,
    **{name: _sampling(family) for name, family in _SAMPLING.items()},
    "text-and-chat": _text_and_chat,
    "long-output": _long_output,
    "after-idling": _after_idling,
    "aborts": _aborts,
    "many-long-prompts": _many_long_prompts,
}


def exists(name: str) -> bool:
    """A mix has any number in its name, which chooses its traffic as the seed does."""
    return name in SHAPES or _MIX.fullmatch(name) is not None


def mix(name: str, seed: int, without: Collection[str] = ()) -> Shape:
    """Three shapes and some random requests at once, on a busy server. Nine mixes in a row have every shape."""

    def shape(traffic: Traffic) -> Waves:
        is_slow = traffic.layout.max_model_len > _LONG
        too_slow = (_output_to_the_limit, _prompt_at_the_limit) if is_slow else ()
        usable = [shape for name, shape in SHAPES.items() if name not in without and shape not in too_slow]
        round_number, turn = divmod(int(name.removeprefix("mix-")) - 1, MIXES_PER_ROUND)
        random.Random(f"{seed}/{round_number}").shuffle(usable)
        wave = [request for part in usable[turn::MIXES_PER_ROUND] for request in _overlapped(traffic, part)]
        wave += (_random_request(traffic, without) for _ in range(traffic.random.randint(2, 6)))
        steps = max(request.delay + request.max_tokens for request in wave)
        # One request decodes throughout, and a short prompt arrives at each of its tokens.
        arrivals = (traffic.request(max_tokens=1, delay=delay) for delay in range(1, steps))
        yield [traffic.request(max_tokens=steps + 2), *wave, *arrivals]

    return shape


def _overlapped(traffic: Traffic, shape: Shape) -> Wave:
    """A shape's waves, each a step or two after the last."""
    try:
        waves = [wave for wave in shape(traffic) if not isinstance(wave, Idle)]
    except CannotSend:
        return []
    first, gap = traffic.random.randint(1, 8), 1 if len(waves) > 8 else 2
    starts = itertools.count(first, gap)
    return [replace(r, delay=r.delay + start) for start, wave in zip(starts, waves, strict=False) for r in wave]


def _random_request(traffic: Traffic, without: Collection[str]) -> Request:
    chance, replicas = traffic.random, traffic.layout.dp
    families = [family for name, family in _SAMPLING.items() if name not in without]
    params = chance.choice(chance.choice(families)(traffic)) if families and chance.random() < 0.5 else {}
    request = _with_params(traffic, params, chance.randint(1, 12), round(_long(traffic) ** chance.random()))
    aborts = request.streams and "aborts" not in without and chance.random() < 0.2
    return replace(
        request,
        delay=chance.randrange(12),
        replica=chance.choice([None, *range(replicas)]) if replicas > 1 else None,
        abort_after_tokens=chance.randint(1, 4) if aborts else None,
    )


def _with_params(traffic: Traffic, params: dict[str, Any], max_tokens: int, length: int | None = None) -> Request:
    return traffic.request(length, max_tokens, params=params, streams="prompt_logprobs" not in params)


def _replicas(traffic: Traffic) -> list[int]:
    """In random order."""
    if traffic.layout.dp == 1:
        raise CannotSend("the server has only one DP replica")
    return traffic.random.sample(range(traffic.layout.dp), traffic.layout.dp)


def _other_replicas(traffic: Traffic) -> list[int | None]:
    return [replica for replica in range(traffic.layout.dp) if replica != (traffic.replica or 0)]


def _long(traffic: Traffic) -> int:
    return max(16, min(_LONG, traffic.layout.max_model_len * 3 // 4))


def _groups(requests: int) -> list[int]:
    """Divides requests among connections. The first are small, so that no small batch size is passed over."""
    alone = min(requests, _MAX_CONNECTIONS * 2 // 3)
    rest, count = requests - alone, min(requests - alone, _MAX_CONNECTIONS // 3)
    return [1] * alone + [(rest + index) // count for index in range(count)]


def _shrinking_batch(traffic: Traffic, replica: int | None) -> Wave:
    """Fills every request slot with requests that end one after another."""
    groups = _groups(traffic.layout.max_num_seqs)
    return [
        traffic.request([traffic.short() for _ in range(size)], 6 + 2 * (len(groups) - index), replica=replica)
        for index, size in enumerate(groups)
    ]
