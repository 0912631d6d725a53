"""Reads the arguments of `vllm serve` as vLLM's own parser does, and notes each word that it cannot account for."""

import difflib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stallscope.model.errors import InputError
from stallscope.vllm.launches import shell
from stallscope_probe.bugs.entry import NO_FIX, Release, dotted, release_of

_FLAG = re.compile(r"--?[A-Za-z]")
_FROM_A_WEB_PAGE = re.compile(r"^[\w.-]*[\u2010-\u2015\u2212]|[\u00a0\u200b-\u200f\u2060\ufeff\u2018-\u201f]")
_HOLDS_A_FLAG = re.compile(r"\s--?[a-z]")
_NUMBER = re.compile(r"-?[\d_]*\.?\d+([eE]-?\d+|[kmgtKMGT])?|auto|None|")
_MAX_DOUBTS = 20
_DYNAMO_FLAGS = {
    "optional": ("--is-prefill-worker", "--is-decode-worker", "--use-vllm-tokenizer", "--enable-multimodal"),
    "values": ("--connector",),
    "value": (
        *("--custom-jinja-template", "--disaggregation-mode", "--discovery-backend", "--dyn-endpoint-types"),
        *("--dyn-reasoning-parser", "--dyn-tool-call-parser", "--endpoint", "--endpoint-types", "--event-plane"),
        *("--migration-limit", "--namespace", "--request-plane", "--store-kv"),
    ),
}


class Flag(NamedTuple):
    name: str
    takes: str
    after: Release = (0, 0, 0)
    before: Release = NO_FIX


def table(text: str, *, for_dynamo: bool = False) -> dict[str, Flag]:
    """The content of flags.txt, by each spelling of a flag."""
    flags = {name: Flag(name, takes) for takes, names in _DYNAMO_FLAGS.items() for name in names if for_dynamo}
    for names, takes, after, before in (line.split() for line in text.splitlines() if not line.startswith("#")):
        flag = Flag(names.split(",")[0], takes, release_of(after) or (0, 0, 0), release_of(before) or NO_FIX)
        flags |= dict.fromkeys(names.split(","), flag)
    return flags


class Reader:
    """Collects `options`, by their names with underscores, and a sentence in `doubts` for each word that is unclear."""

    def __init__(self, flags: Mapping[str, Flag], release: Release | None) -> None:
        self.options: dict[str, Any] = {}
        self.doubts: list[str] = []
        self._flags, self._release = flags, release

    def read(self, words: Sequence[str], read_config: Callable[[str], Mapping[Any, Any]]) -> None:
        self._read_words(words)
        if isinstance(file := self.options.get("config"), str) and not shell.UNEXPANDED.search(file):
            from_words, self.options = self.options, {}
            for key, value in read_config(file).items():
                self._read_key(str(key), value)
            self.options |= from_words
            if "--config" not in words:
                self._doubt(f"vLLM reads {file!r} only if `--config` and the file are two words.")
        for name, value in self.options.items():
            self._check_keys(f"--{name.replace('_', '-')}", value)

    def _doubt(self, sentence: str) -> None:
        if len(self.doubts) < _MAX_DOUBTS:
            self.doubts.append(sentence)

    def _read_words(self, words: Sequence[str]) -> None:
        """The dotted forms of a flag together replace its JSON, wherever they stand."""
        nested: dict[str, Any] = {}
        for word, following in _grouped(words):
            spelling, has_value, text = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
            spelling, *path = spelling.removesuffix("+").split(".")
            values = [text, *following] if has_value else following
            if spelling == "-O" and values[:1] and values[0].isdecimal() and not path:
                spelling = "--optimization-level" if (self._release or NO_FIX) >= (0, 12, 0) else "-O"
            if not word:
                self._read_loose(values)
            elif flag := self._find(spelling, word):
                count = 1 if path or has_value else self._count(flag, values)
                value = self._value(flag, spelling, values[:count], is_nested=bool(path))
                _put(nested if path else self.options, [flag.name[2:].replace("-", "_"), *path], value)
                self._read_loose(values[count:])
        self.options |= nested

    def _count(self, flag: Flag, values: Sequence[str]) -> int:
        """How many of the words after a flag are its values."""
        if flag.takes == "optional" and flag.name != "--hf-token":
            return int(bool(values) and values[0].lower() in ("true", "false"))
        return {"switch": 0, "values": len(values)}.get(flag.takes, 1)

    def _read_loose(self, words: Sequence[str]) -> None:
        for word in words:
            is_clear = self._is_clear(word)
            if "model" not in self.options and not re.search(r"^\W*$|^[^\w/.~$<{]|^(?i:true|false|serve)$|^\d+$", word):
                self.options["model"] = word
            elif is_clear:
                self._doubt(f"{word[:80]!r} is neither a flag, nor a flag's value, nor the model.")

    def _is_clear(self, word: str) -> bool:
        if shell.UNEXPANDED.search(word):
            self._doubt(
                f"{word[:80]!r} is a variable or a placeholder whose value is not known. Replace it with its value."
            )
        elif _FROM_A_WEB_PAGE.search(word):
            self._doubt(f"'{word[:80]}' has a typographic dash, quote or space, as from a web page. Type it again.")
        elif word in ("-", "--"):
            self._doubt(f"{word!r} stands alone. Is there a space in the middle of a flag?")
        elif _HOLDS_A_FLAG.search(word) and "{" not in word:
            self._doubt(f"{word[:80]!r} is one word, so vLLM would not see the flag in it. Split it.")
        else:
            return True
        return False

    def _find(self, spelling: str, word: str) -> Flag | None:
        name = spelling.replace("_", "-")
        if not self._is_clear(spelling):
            return None
        if " " in name:
            self._doubt(f"{word[:80]!r} has a flag and its value in one word, which vLLM refuses. Split it.")
            return None
        flag = self._negated_by(name) or self._flags.get(name)
        if flag:
            self._check_release(flag, spelling)
        elif len(self.doubts) < _MAX_DOUBTS:
            longer = [flag for full, flag in self._flags.items() if full.startswith(name) and "." not in full]
            longer = [flag for flag in longer if self._is_in_release(flag)]
            if len(longer) == 1:
                self._doubt(f"{spelling!r} was read as an abbreviation of {longer[0].name}. Write it out.")
                return longer[0]
            self._doubt(f"{spelling[:80]!r} is not a flag of `vllm serve`.{self._suggestion(name)}")
        return flag

    def _negated_by(self, name: str) -> Flag | None:
        """The switch that this spelling turns off. From 0.33.0, --enable-x and --disable-x negate each other."""
        if name in self._flags and self._is_in_release(self._flags[name]):
            return None
        prefix, _, rest = name[2:].partition("-")
        opposites = {"enable": "disable-", "disable": "enable-"} if (self._release or NO_FIX) >= (0, 33, 0) else {}
        opposite = {"no": "", **opposites}.get(prefix)
        flag = None if opposite is None else self._flags.get(f"--{opposite}{rest}")
        return flag if flag and flag.takes in ("switch", "optional") else None

    def _suggestion(self, name: str) -> str:
        return "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name[:80], self._flags, 1, 0.8))

    def _is_in_release(self, flag: Flag) -> bool:
        return self._release is None or flag.after < self._release < flag.before

    def _check_release(self, flag: Flag, spelling: str) -> None:
        if self._release and not self._is_in_release(flag):
            self._doubt(f"vLLM {dotted(self._release)} does not have {spelling}, although other releases do.")

    def _value(self, flag: Flag, spelling: str, texts: Sequence[str], *, is_nested: bool) -> Any:
        if not texts and (is_nested or flag.takes not in ("switch", "optional")):
            self._doubt(f"{spelling} has no value.")
            return None
        if not texts:
            return not self._negated_by(spelling.replace("_", "-"))
        unclear = [text for text in texts if not self._is_clear(text)]
        is_no_number = flag.takes == "number" and (is_nested or not _NUMBER.fullmatch(texts[0]))
        if not unclear and (flag.takes == "switch" or is_no_number):
            self._doubt(f"{spelling} does not take the value {texts[0][:80]!r}.")
        return (
            list(texts) if flag.takes == "values" else texts[0] if flag.name == "--model" else _parsed(texts[0], flag)
        )

    def _read_key(self, key: str, value: Any) -> None:
        """vLLM turns each top-level key of a config file into the flag of that name."""
        if value is False and (self._release or NO_FIX) < (0, 28, 0):
            if self._find(f"--{key}", key) and re.search(r"prefix.cach|chunked|async.sched|reserve|autotune", key):
                self._doubt(f"vLLM ignores '{key}: false' before 0.28.0. Write 'no-{key}: true'.")
        elif isinstance(value, bool):
            self._read_words([f"--{key}" if value else f"--no-{key}"])
        elif not isinstance(value, dict | list):
            self._read_words([f"--{key}={value}"])
        elif flag := self._find(f"--{key}", key):
            if flag.takes in ("switch", "number") or (isinstance(value, list) and flag.takes != "values"):
                self._doubt(f"{key!r} in the config file holds a list or a mapping, which vLLM does not take there.")
            else:
                self.options[flag.name[2:].replace("-", "_")] = value

    def _check_keys(self, path: str, value: Any) -> None:
        """Checks the keys in a flag's JSON, for the flags whose keys the table lists."""
        if not any(name.startswith((f"{path}.", f"{path}=")) for name in self._flags) or value is None:
            return
        if isinstance(value, dict):
            children = {f"{path}.{key}": child for key, child in value.items()}
        else:
            children = {f"{path}={value}": None} if isinstance(value, str) else {}
        for name, child in children.items():
            if name in self._flags:
                self._check_release(self._flags[name], name)
                self._check_keys(name, child)
            elif len(self.doubts) < _MAX_DOUBTS:
                self._doubt(f"{name[:120]!r} is not an option of vLLM's.{self._suggestion(name)}")


def _grouped(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each flag with the words that follow it. The words before the first flag come with an empty one."""
    flag, following = "", list[str]()
    for word in words:
        if _FLAG.match(word):
            yield flag, following
            flag, following = word, []
        else:
            following.append(word)
    yield flag, following


def _put(target: dict[str, Any], path: Sequence[str], value: Any) -> None:
    for key in path[:-1]:
        target[key] = target[key] if isinstance(target.get(key), dict) else {}
        target = target[key]
    target[path[-1]] = value


def _parsed(text: str, flag: Flag) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        if text.lstrip("' ").startswith("{") and flag.name.endswith("-config") and not shell.UNEXPANDED.search(text):
            advice = "Put it in single quotes, with double quotes inside"
            raise InputError(f"the value of {flag.name}, {text[:80]!r}, is not valid JSON. {advice}") from None
    if short := re.fullmatch(r"(\d{1,12}(?:\.\d{1,6})?)([kmgKMG])", text):  # 32k is 32,000, and 32K is 32,768
        return int(float(short[1]) * (1024 if short[2].isupper() else 1000) ** ("kmg".index(short[2].lower()) + 1))
    return {"True": True, "False": False, "None": None}.get(text, text)
