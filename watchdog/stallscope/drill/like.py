"""Rebuilds the step at fault of an incident from its requests' lengths and sampling parameters."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from stallscope.drill.traffic import GRAMMARS, Layout, Prompt, Request, Shape, Traffic, Wave
from stallscope.model.diagnosis import Diagnosis
from stallscope.model.errors import InputError
from stallscope.model.finding import Finding
from stallscope.model.scheduled_request import OPTION_NAMES, ScheduledRequest

_ATTEMPTS = 24
_LAGS = (2, 1, 3, 0, 4)
"""A request joins the batch this many steps after its client saw the token on which it was sent."""
_LEADS = (64, 64, 64, 6, 64, 4096)
"""The most tokens that a request generates before the step. Any more become part of its prompt."""
_MAX_TOKENS_AFTER = 48
_MAX_ITEMS = 1024
_AS_THEY_ARE = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "min_tokens", "logprobs", "prompt_logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_REQUEST = TypeAdapter(ScheduledRequest)


def cause_of(diagnosis: Diagnosis) -> tuple[Finding, list[ScheduledRequest]]:
    if not diagnosis.findings:
        raise InputError("that file has no finding. Give an incident's bundle, from /incidents/ID/bundle.")
    cause = diagnosis.findings[0]
    if requests := [request for request in cause.requests if isinstance(request, ScheduledRequest)]:
        return cause, requests
    raise InputError(
        f"that incident ({cause.verdict}) lists no requests of a step at fault: it did not happen in a step, or its "
        "step was not recorded. Run the whole drill instead."
    )


def parse(option: str) -> ScheduledRequest:
    """The reverse of `ScheduledRequest.as_option`."""
    given = {name: _value(text) for name, _, text in (part.partition("=") for part in option.split(","))}
    fields = {field: given.pop(name) for name, field in OPTION_NAMES.items() if name in given}
    fields.setdefault("scheduled_tokens", 1 if "computed_tokens" in fields else fields.get("prompt_tokens"))
    lists = ("num_stop", "num_stop_token_ids", "num_logit_bias", "num_allowed_token_ids", "num_bad_words")
    wrong = [*given.keys() - {*_AS_THEY_ARE, *lists, "max_tokens", "ignore_eos", "structured_outputs"}]
    wrong += (name for name, value in given.items() if name != "structured_outputs" and not _is_number(value))
    try:
        request = _REQUEST.validate_python({"id": "", "state": "unknown", **fields, "sampling_params": given})
    except ValidationError:
        wrong = wrong or ["its lengths"]
    if wrong:
        raise InputError(
            f"cannot read {min(wrong)!r} in --request {option!r}. "
            "Give something like prompt=50,computed=60,scheduled=1,max_tokens=16."
        )
    return request


def check_fit(requests: Sequence[ScheduledRequest], layout: Layout) -> None:
    longest = max(max(_prompt_length(request), request.computed_tokens or 0) for request in requests)
    if longest >= layout.max_model_len:
        raise InputError(
            f"the step has a request of {longest} tokens, but this server's limit is {layout.max_model_len}. "
            "Start it with the flags of the server that had the incident."
        )


def shape(requests: Sequence[ScheduledRequest]) -> Shape:
    """A client cannot choose the step that its request joins, so the attempts vary the timing."""

    def attempts(traffic: Traffic) -> Iterator[Wave]:
        timings = zip(itertools.cycle(_LAGS), itertools.cycle(_LEADS), itertools.cycle((False, True)))
        for lag, lead, is_held_back in itertools.islice(timings, _ATTEMPTS):
            yield from _attempt(traffic, requests, lag, lead, is_held_back=is_held_back)

    return attempts


def _attempt(
    traffic: Traffic, requests: Sequence[ScheduledRequest], lag: int, lead: int, *, is_held_back: bool
) -> Iterator[Wave]:
    """Requests that were further along are sent earlier, so that all reach their recorded lengths in one step."""
    ordered = sorted(requests, key=lambda request: (-_generated(request), request.is_new))
    steps = min(lead, _generated(ordered[0]))
    cached, wave = list[Request](), list[Request]()
    prefill_delays: dict[int, int] = {}
    for request in ordered:
        replica = request.replica % traffic.layout.dp if traffic.layout.dp > 1 else None
        generated, room = min(steps, _generated(request)), _room(traffic.layout, requests, request.replica)
        skipped = _generated(request) - generated
        prompt = traffic.tokens(_prompt_length(request) + skipped)
        if generated:
            delay = max(0, steps - generated - (len(prompt) - 1) // room - lag)
        elif request.replica in prefill_delays:  # it queues behind the first prefill
            delay = prefill_delays[request.replica]
        else:
            earlier = 0 if request.is_new else request.computed_tokens or 0
            # Prompts that use up a step's tokens make those behind them start together, or be cut as recorded.
            filler = room - earlier % room if is_held_back else 0
            delay = prefill_delays[request.replica] = max(0, steps - math.ceil((filler + earlier) / room) - lag)
            wave += [traffic.request(traffic.filling(filler), 1, replica=replica, delay=delay)] if filler else []
        if request.is_new and request.computed_tokens:
            cached.append(traffic.request(prompt[: request.computed_tokens + 1], 1, replica=replica))
        wave.append(replace(_rebuilt(traffic, request, prompt, generated, skipped), replica=replica, delay=delay))
    if cached:
        yield cached
    yield wave


def _room(layout: Layout, requests: Sequence[ScheduledRequest], replica: int) -> int:
    """The tokens of a step that the decoding requests leave to prefills."""
    decoding = (request for request in requests if request.replica == replica and _generated(request))
    return max(1, layout.max_num_batched_tokens - sum(request.scheduled_tokens for request in decoding))


def _rebuilt(traffic: Traffic, request: ScheduledRequest, prompt: Prompt, generated: int, skipped: int) -> Request:
    recorded = request.sampling_params or {}
    params: dict[str, Any] = {name: recorded[name] for name in _AS_THEY_ARE if _is_number(recorded.get(name))}

    def count(name: str) -> int:
        return min(_MAX_ITEMS, _whole(recorded.get(f"num_{name}")))

    rare_tokens = range(traffic.token_ids.stop, traffic.layout.vocab_size)
    made_up = {
        "stop": [f"~stop{number}~" for number in range(count("stop"))],
        "bad_words": [f"word{number}" for number in range(count("bad_words"))],
        "stop_token_ids": list(rare_tokens[: count("stop_token_ids")]),
        "allowed_token_ids": list(traffic.token_ids[: count("allowed_token_ids")]),
        "logit_bias": dict.fromkeys(traffic.token_ids[: count("logit_bias")], 1.0),
    }
    params |= {name: items for name, items in made_up.items() if items}
    if kind := recorded.get("structured_outputs"):
        kind = kind if isinstance(kind, str) and kind in GRAMMARS else "regex"
        params["structured_outputs"] = {kind: GRAMMARS[kind]}
    elif generated <= 1:  # any other must not end before the step
        params["ignore_eos"] = bool(recorded.get("ignore_eos"))
    wanted = _whole(recorded.get("max_tokens")) - skipped
    max_tokens = min(wanted if wanted > 0 else generated + 8, generated + _MAX_TOKENS_AFTER)
    return traffic.request(prompt, max_tokens, params=params, streams="prompt_logprobs" not in params)


def _prompt_length(request: ScheduledRequest) -> int:
    computed = request.computed_tokens or 0
    is_decoding = request.scheduled_tokens - request.draft_tokens == 1 and not request.is_new
    return max(1, request.prompt_tokens or (computed if is_decoding else computed + request.scheduled_tokens))


def _generated(request: ScheduledRequest) -> int:
    """The tokens that it had been given before the step."""
    if request.computed_tokens is None:
        return int(request.state == "decode")
    return max(0, request.computed_tokens - _prompt_length(request) + 1)


def _is_number(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _whole(value: object) -> int:
    return max(0, value) if isinstance(value, int) else 0


def _value(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text
