"""Describes a request's sampling parameters by numbers alone, so that no text and no token id leaves vLLM."""

from typing import Any

# Each with the values that mean that it is off.
_NUMBERS: dict[str, tuple[object, ...]] = {
    "max_tokens": (),
    "temperature": (),
    "n": (1,),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "seed": (),
    "logprobs": (),
    "prompt_logprobs": (),
}
_COUNTED = ("stop", "stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words")
_GRAMMAR_FIELDS = ("structured_outputs", "guided_decoding")  # the second up to 0.10
_GRAMMAR_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_LARGEST = 1 << 64


def described(params: Any) -> dict[str, bool | int | float | str] | None:
    """Those that are in use. A list, such as `stop`, is given by its length, and a grammar by its kind."""
    if params is None:  # a pooling request
        return None
    found: dict[str, bool | int | float | str] = {}
    for name, unset in _NUMBERS.items():
        value = getattr(params, name, None)
        if isinstance(value, int | float) and value not in unset and abs(value) < _LARGEST:
            found[name] = value
    found |= {f"num_{name}": len(items) for name in _COUNTED if (items := getattr(params, name, None))}
    for grammar in (getattr(params, name, None) for name in _GRAMMAR_FIELDS):
        if kinds := [kind for kind in _GRAMMAR_KINDS if getattr(grammar, kind, None)]:
            found["structured_outputs"] = kinds[0]
    return found
