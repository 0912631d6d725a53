"""The web page: one document, with no outside assets. Its script reads the JSON routes."""

import base64
import functools
import hashlib
from importlib import resources


@functools.cache
def _part(name: str) -> str:
    return (resources.files("stallscope_exporters") / "web" / name).read_text("utf-8")


def _script() -> str:
    return "\n".join(map(_part, ("dom.js", "ranks.js", "timeline.js", "sections.js", "evidence.js", "app.js")))


def html() -> str:
    return _part("index.html").replace("/* style */", _part("page.css")).replace("/* script */", _script())


@functools.cache
def policy() -> str:
    """Only our own script and style run, whatever a name or a path from vLLM holds."""
    script, style = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (_script(), _part("page.css"))
    )
    own = f"script-src 'sha256-{script}'; style-src 'sha256-{style}'; connect-src 'self'; img-src data:"
    return f"default-src 'none'; {own}; base-uri 'none'; form-action 'none'"
