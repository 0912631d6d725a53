"""HTTP responses that suit a slow link: compressed, and not sent again while the client's copy is current."""

import gzip
import hashlib
from typing import Literal

from fastapi import Request, Response

from stallscope.model.diagnosis import DIAGNOSIS, Diagnosis
from stallscope_exporters import bug_report, report

Format = Literal["json", "text", "markdown"]

_COMPRESSED_FROM_BYTES = 1024


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def respond(request: Request, body: bytes, media_type: str = "application/json") -> Response:
    """It compresses on the caller's thread. A middleware would do so on the event loop, which answers /ready."""
    tag = f'"{digest(body)}"'
    headers = {"ETag": f"W/{tag}", "Vary": "Accept-Encoding", "Cache-Control": "no-store"}
    headers["X-Content-Type-Options"] = "nosniff"
    if tag in request.headers.get("If-None-Match", ""):
        return Response(status_code=304, headers=headers)
    if len(body) >= _COMPRESSED_FROM_BYTES and "gzip" in request.headers.get("Accept-Encoding", ""):
        body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=5), "gzip"
    return Response(body, headers=headers, media_type=media_type)


def render(request: Request, diagnosis: Diagnosis, format: Format) -> Response:
    if format == "json":
        return respond(request, DIAGNOSIS.dump_json(diagnosis))
    if format == "text":
        return respond(request, report.text(diagnosis).encode(), "text/plain")
    return respond(request, bug_report.markdown(diagnosis).encode(), "text/markdown")
