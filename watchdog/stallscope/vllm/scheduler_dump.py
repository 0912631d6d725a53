"""vLLM's `Dumping scheduler output`, which is neither JSON nor Python, into the fields that the probe gives."""

import re
from typing import Any

_MAX_REQUESTS = 128
_ID = r"""['"]?([^\s'",:{}\[\]]{1,200})['"]?"""


def fields(text: str) -> dict[str, Any] | None:
    """Counts and request ids alone, whatever else a release prints."""
    total = re.search(r"total_num_scheduled_tokens=(\d{1,12})", text)
    if total is None:
        return None
    scheduled = re.findall(rf"{_ID}: *(\d{{1,12}})", _value(text, "num_scheduled_tokens"))
    new = text.partition("scheduled_cached_reqs=")[0].split("NewRequestData(")[1:]
    cached = text.partition("scheduled_cached_reqs=")[2].partition(" num_scheduled_tokens=")[0]
    if "req_ids=" in cached:
        ids, done = (
            re.findall(_ID, _value(cached, "req_ids")),
            re.findall(r"\d{1,12}", _value(cached, "num_computed_tokens")),
        )
    else:  # a list of requests, to 0.9.1
        ids, done = re.findall(rf"req_id={_ID}", cached), re.findall(r"num_computed_tokens=(\d{1,12})", cached)
    drafts = re.findall(rf"{_ID}: *\[([^\]]*)\]", _value(text, "scheduled_spec_decode_tokens"))
    return {
        "total_num_scheduled_tokens": int(total[1]),
        "num_requests": len(scheduled),
        "num_scheduled_tokens": {request: int(count) for request, count in scheduled[:_MAX_REQUESTS]},
        "scheduled_new_reqs": [_new_request(each) for each in new[:_MAX_REQUESTS]],
        "num_computed_tokens": dict(zip(ids[:_MAX_REQUESTS], map(int, done), strict=False)),
        "num_spec_decode_tokens": {request: ids.count(",") + 1 for request, ids in drafts[:_MAX_REQUESTS] if ids},
        "finished_req_ids": re.findall(_ID, _value(text, "finished_req_ids"))[:_MAX_REQUESTS],
    }


def _value(text: str, name: str) -> str:
    found = re.search(rf"\b{name}=(?:\{{([^}}]*)\}}|\[([^\]]*)\])", text)
    return (found[1] or found[2] or "") if found else ""


def _new_request(text: str) -> dict[str, object]:
    request = re.search(rf"req_id={_ID}", text)
    counts = re.findall(r"\b(prompt_token_ids_len|num_computed_tokens)=(\d{1,12})", text)
    return {"req_id": request and request[1], **{name: int(count) for name, count in counts}}
