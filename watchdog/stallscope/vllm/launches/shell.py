"""Splits shell text into commands and words, and expands its variables. Nothing is run."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from stallscope.model.errors import InputError

MAX_TEXT = 1 << 20
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
UNEXPANDED = re.compile(r"\$[\w({@*]|^`|(?:^|=)\{\{|^<[\w ./-]+>$|^(?:\.\.\.|…)$")
"""Finds a variable, a command substitution, a template's field or a placeholder that is left in a word."""

# Also as people paste it: with spaces or a comment after the backslash, or as PowerShell and cmd spell it.
_CONTINUATION = re.compile(
    r"(?P<comment>(?<!\S)#.*)|\\\n(?:> )?|(?:\\|(?<= )[`^])(?:[ \t]+#.*|[ \t]*)\n(?:> )?|(?<= )\\(?= |\Z)"
)
_PROMPT = re.compile(
    r"^[ \t]*(?:```\w*$|(?:\([\w.-]{1,80}\) )?(?:\[?[\w.-]{1,80}@[^\n$#%]{1,200}[$#%]|[$%>+\u276f]) |!(?=\w))",
    re.MULTILINE,
)
_PIECE = (
    r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.|\$\((?:[^()]|\([^()]*\))*\)|\$\{[^{}]*\}|`[^`]*`|\{\{[^{}\n]*\}\}"""
    r"""|[^\s'"\\`;&|()<>]|[^\S \t\n]"""
)
_TOKEN = re.compile(
    r"[ \t]+|#[^\n]*|(?P<placeholder><[\w./-][\w ./-]{0,80}>)|(?P<redirect>\d?(?:>>?&?|<<?<?-?)|&>>?)"
    rf"|(?P<end>[;&|()\n])|(?P<word>(?:{_PIECE})+)|(?P<other>.)",
    re.DOTALL,
)
_VARIABLE = re.compile(r"\\([$\\\"`])|\$(\w+)|\$\{(\w+)(?:(:?)[-=]([^{}$]*))?\}")
_PARTS = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)|((?:\$\{[^{}]*\}|[^'"\\])+|.)""", re.DOTALL)
_NEEDS_NO_QUOTES = re.compile(r"[;&|$]|&&|\|\||\d?>>?&?[\w./-]*|&>>?[\w./-]*|\$\w+|\$\{[\w:=-]+\}")


def commands(text: str) -> Iterator[list[str]]:
    """The words of each simple command, still quoted, without redirections and comments."""
    words: list[str] = []
    is_redirected = False
    for token in _TOKEN.finditer(_PROMPT.sub("", _CONTINUATION.sub(_joined, text)) + "\n"):
        if token["other"]:
            near = token.string[token.start() :].partition("\n")[0][:60]
            raise InputError(f"the command has a quote that is never closed, at {near!r}. Check its quotes")
        if token["end"] and words:
            yield words
            words = []
        elif (word := token["word"] or token["placeholder"]) and not is_redirected:
            words.append(word)
        if token.lastgroup:
            is_redirected = bool(token["redirect"])


def _joined(continuation: re.Match[str]) -> str:
    """A comment ends with its line, even after a backslash."""
    if continuation["comment"]:
        return continuation["comment"]
    return "" if continuation[0].startswith("\\\n") else " "


def expand(word: str, variables: Mapping[str, str], *, splits: bool = True) -> list[str]:
    """Removes a word's quotes, and replaces each variable that has a value or a default. Others stay as they are."""
    fields: list[list[str]] = [[]]
    splits = splits and not re.search(r"\$\(|`", word)  # a command's output is not known, so it stays one word
    for part in _PARTS.finditer(word):
        literal, quoted, escaped, bare = part.groups()
        if bare is None or not splits or UNEXPANDED.search(text := substitute(bare, variables)):
            fields[-1].append(literal or escaped or substitute(quoted or bare or "", variables))
        else:
            first, *others = re.split(r"[ \t\n]+", text)
            fields[-1] += [first] * bool(first)
            fields += ([other] * bool(other) for other in others)
    return ["".join(field) for field in fields if field]


def substitute(text: str, variables: Mapping[str, str]) -> str:
    size = len(text)

    def value(found: re.Match[str]) -> str:
        nonlocal size
        escaped, plain, braced, if_empty, default = found.groups()
        given = variables.get(plain or braced or "")
        if default is not None and (given is None or (if_empty and not given)):
            given = default
        size = checked_size(size + len(given or ""))
        return escaped or (found[0] if given is None else given)

    return _VARIABLE.sub(value, text)


def checked_size(size: int) -> int:
    if size > MAX_TEXT:
        raise InputError(f"a command expands to more than {MAX_TEXT >> 20} MB. Check its variables")
    return size


def as_text(words: Sequence[str]) -> str:
    """Joins words that a shell has split already. Operators and variables among them keep their meaning."""
    return " ".join(_quoted(word.strip()) for word in words if word.strip() not in ("", "\\"))


def _quoted(word: str) -> str:
    if _NEEDS_NO_QUOTES.fullmatch(word):
        return word
    if word.endswith(";"):
        return f"{shlex.quote(word[:-1]) if word[:-1] else ''};"
    assignment = ASSIGNMENT.fullmatch(word)
    return f"{assignment[1]}={shlex.quote(assignment[3])}" if assignment else shlex.quote(word)
