"""The shapes fit any server, and a rebuilt step has the requests of the recorded one."""

import itertools
import random

import pytest

from stallscope.drill import like, shapes
from stallscope.drill.traffic import CannotSend, Idle, Layout, Traffic
from stallscope.model.scheduled_request import ScheduledRequest

LAYOUTS = [
    Layout(16, 1, 16, 128, 32),
    Layout(64, 8, 128, 16, 256, dp=2),
    Layout(8192, 1024, 2048, 16, 150_000, dp=8),
]


def waves(name, layout, seed="0", salt=0):
    shape = shapes.SHAPES.get(name) or shapes.mix(name, 0)
    try:
        return [wave for wave in shape(Traffic(layout, seed, salt)) if not isinstance(wave, Idle)]
    except CannotSend:
        return []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_request_is_one_that_the_server_accepts(layout):
    for name in (*shapes.SHAPES, *(f"mix-{number}" for number in range(1, 19))):
        for wave in waves(name, layout, seed=name):
            assert 0 < len(wave) < 400, name
            assert wave[0].delay == 0
            for request in (request for request in wave if not isinstance(request.prompts, str)):
                assert request.prompts, name
                assert all(0 < len(prompt) <= layout.max_model_len - request.max_tokens for prompt in request.prompts)
                assert max(map(max, request.prompts)) < layout.vocab_size
                assert request.max_tokens >= max(1, request.params.get("min_tokens", 0))
                assert request.replica in (None, *range(layout.dp))


def test_a_seed_fixes_the_traffic_and_a_salt_changes_only_its_tokens():
    def outline(wave):
        return [(list(map(len, r.prompts)), r.max_tokens, r.params, r.delay, r.replica) for r in wave]

    [first], [same], [salted], [other] = (
        waves("mix-1", LAYOUTS[1], seed, salt) for seed, salt in (("a", 0), ("a", 0), ("a", 9), ("b", 0))
    )

    assert first == same != salted
    assert outline(first) == outline(salted) != outline(other)


def test_a_round_of_mixes_has_every_shape(monkeypatch):
    def marked(name):
        return lambda traffic: [[traffic.request(params={"shape": name})]]

    monkeypatch.setattr(shapes, "SHAPES", {name: marked(name) for name in shapes.SHAPES})

    mixes = (waves(f"mix-{number + 1}", LAYOUTS[1])[0] for number in range(shapes.MIXES_PER_ROUND))

    assert {request.params.get("shape") for wave in mixes for request in wave} == {None, *shapes.SHAPES}


def test_the_shapes_reach_the_servers_limits():
    layout = LAYOUTS[2]

    def requests(name):
        return list(itertools.chain(*waves(name, layout)))

    assert sum(len(request.prompts) for request in requests("batch-sizes")) == layout.max_num_seqs
    assert sum(len(request.prompts) for request in requests("more-requests-than-slots")) > layout.max_num_seqs
    assert len(requests("prompt-at-the-limit")[0].prompts[0]) == layout.max_model_len - 1
    first = requests("output-to-the-limit")[0]
    assert len(first.prompts[0]) + first.max_tokens == layout.max_model_len
    assert {len(request.prompts[0]) for request in requests("chunk-boundaries")} >= {2047, 2048, 2049}


def steps_of(wave, budget, lag):
    """A scheduler with chunked prefill. It gives each step's prompt, computed and scheduled tokens."""
    joins = [request.delay and request.delay + lag for request in wave]
    computed = {(index, prompt): 0 for index, request in enumerate(wave) for prompt in request.prompts}
    for step in range(400):
        room, batch = budget, []
        for (index, prompt), done in sorted(computed.items(), key=lambda item: (not item[1], joins[item[0][0]])):
            if room and joins[index] <= step and done < len(prompt) + wave[index].max_tokens - 1:
                tokens = min(room, max(1, len(prompt) - done))
                batch.append((len(prompt), done, tokens))
                room, computed[index, prompt] = room - tokens, done + tokens
        yield sorted(batch)


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("seed", range(5))
def test_some_attempt_rebuilds_the_step_exactly(seed, lag):
    chance, layout = random.Random(seed), Layout(1024, 8, 256)
    outputs = [chance.randint(20, 50), *(chance.randint(1, 15) for _ in range(3))]
    step = [(prompt := chance.randint(2, 30), prompt + output - 1, 1) for output in outputs]
    step.append(chance.choice([(90, 0, 90), (400, 0, 252), (300, 252, 48)]))
    options = (f"prompt={p},computed={c},scheduled={s},new={str(not c).lower()},max_tokens=99" for p, c, s in step)

    attempts = like.shape(list(map(like.parse, options)))(Traffic(layout, "0"))

    assert any(sorted(step) in steps_of(wave, layout.max_num_batched_tokens, lag) for wave in attempts)


def test_a_prefix_that_was_cached_is_sent_first():
    request = like.parse("prompt=40,computed=32,scheduled=8,new=true")

    [warming], [rebuilt] = itertools.islice(like.shape([request])(Traffic(LAYOUTS[1], "0")), 2)

    assert (warming.prompts[0], len(rebuilt.prompts[0])) == (rebuilt.prompts[0][:33], 40)


def test_a_request_survives_the_command_line():
    lengths = {"prompt_tokens": 9, "computed_tokens": 12, "scheduled_tokens": 3, "draft_tokens": 2, "replica": 1}
    params = {"top_p": 1e-05, "seed": -3, "ignore_eos": True, "logprobs": 0, "structured_outputs": "json"}
    request = ScheduledRequest(id="", state="unknown", **lengths, sampling_params=params)

    assert like.parse(request.as_option()) == request
