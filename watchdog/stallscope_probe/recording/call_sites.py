"""Finds the code that asked for a collective, beneath the layers that only pass it on."""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType

Frames = list[tuple[str, str, int]]

PACKAGE = __name__.partition(".")[0]
NAMED_WITH_CLASS = frozenset({"forward", "__call__"})
"""Methods that every layer of a model has. They are recorded as in `LlamaMLP.forward`."""

# Hardware plugins put functions of these names around torch's.
_SHIMS = frozenset({"all_gather", "all_reduce", "broadcast", "gather", "reduce_scatter"})
_MAX_DEPTH = 96
_MAX_CAUSES = 8

_plumbing = {"/torch/", f"/{PACKAGE}/", "/contextlib.py", "/demo/parallel.py"}
_plumbing |= {"/typing_extensions.py", "/warnings.py", "/_py_warnings.py"}  # @deprecated; in Python 3.13; from 3.14
_plumbing |= {"<eval_with_key>", "<string>"}  # code that torch.fx and vLLM generate
_callers: set[str] = set()
_wait_hooks: set[CodeType] = set()
_methods: dict[tuple[str, int], str] = {}
"""The names that `_with_class` has looked up, by file and first line."""


class _PlumbingByFile(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        self[file] = any(part in file for part in _plumbing) and not any(part in file for part in _callers)
        return self[file]


_is_plumbing = _PlumbingByFile()


def add_plumbing(parts: Iterable[str], but_not: Iterable[str]) -> None:
    """Files whose paths hold one of `parts` only pass collectives on, unless they also hold one of `but_not`."""
    _plumbing.update(parts)
    _callers.update(but_not)
    _is_plumbing.clear()


def is_own(file: str) -> bool:
    return f"{PACKAGE}/" in file


def is_hook(function: str, file: str) -> bool:
    """Whether a frame is the probe's, of any version, and changes nothing. A patch's own frames do change things."""
    return is_own(file) and (function == "hooked" or f"{PACKAGE}/patches/" not in file)


def locate() -> tuple[FrameType, FrameType, int, int]:
    """The innermost frame that is not plumbing, its nearest caller in another file, and their depths from our caller.

    Every linear layer all-reduces on the same line; only the caller tells attention from the MLP.
    """
    site, depth = sys._getframe(1), 0
    while (_is_plumbing[file := site.f_code.co_filename] or site.f_code.co_name in _SHIMS) and (outer := site.f_back):
        site, depth = outer, depth + 1
    caller, caller_depth = site.f_back, depth + 1
    while caller is not None:
        other = caller.f_code.co_filename
        if other != file and not _is_plumbing[other]:
            return site, caller, depth, caller_depth
        caller, caller_depth = caller.f_back, caller_depth + 1
    return site, site, depth, depth


def frames_of(site: FrameType, caller: FrameType) -> Frames:
    """What `locate` found, for people. For code that Inductor generated, that is the code it was compiled from."""
    frames = [describe(site)] if site is caller else [describe(site), describe(caller)]
    if not _is_generated(site):
        return frames
    # Inductor keeps each line's origin, in its cache too.
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    origin = cache.stack_frames_for_code(site.f_code.co_filename, site.f_lineno) if cache else None
    traced = [(each["name"][:120], each["filename"][-300:], each["line"]) for each in origin or ()]
    callers = (each for each in stack(site) if each[1] != frames[0][1])
    own = [each for each in (*traced, *callers) if not _is_plumbing[each[1]] and each[0] not in _SHIMS]
    return [*own[:1], *[each for each in own if each[1] != own[0][1]][:1]] or frames


def _is_generated(frame: FrameType) -> bool:
    return "AsyncCompile" in getattr(frame, "f_globals", ())


def describe(frame: FrameType, line: int | None = None) -> tuple[str, str, int]:
    name = _with_class(frame) if frame.f_code.co_name in NAMED_WITH_CLASS else frame.f_code.co_name
    return name[:120], frame.f_code.co_filename[-300:], line or frame.f_lineno or 0


def _with_class(frame: FrameType) -> str:
    """Code does not know its class in Python 3.10, nor once vLLM has recompiled a Transformers layer's `forward`.

    The class is then found in the module. Reading `self` from `f_locals` would keep the frame's tensors alive.
    """
    code = frame.f_code
    if "." in (qualified := getattr(code, "co_qualname", "")):
        return qualified
    if (place := (code.co_filename, code.co_firstlineno)) not in _methods:
        _methods[place] = code.co_name
        with contextlib.suppress(Exception):
            for owner in [value for value in list(frame.f_globals.values()) if issubclass(type(value), type)]:
                own = getattr(inspect.unwrap(vars(owner).get(code.co_name, object)), "__code__", None)
                if own and own.co_filename == code.co_filename and code.co_firstlineno in _lines_of(own):
                    _methods[place] = f"{owner.__name__}.{code.co_name}"
    return _methods[place]


def _lines_of(code: CodeType) -> range:
    return range(code.co_firstlineno, max(line or 0 for _, _, line in code.co_lines()) + 1)


def stack(frame: FrameType | None) -> Frames:
    frames: Frames = []
    while frame is not None and len(frames) < _MAX_DEPTH:
        frames.append(describe(frame))
        frame = frame.f_back
    return frames


def note_wait_hook(hook: Callable[..., object]) -> None:
    _wait_hooks.add(hook.__code__)


def is_wait_hook(hook: Callable[..., object]) -> bool:
    return hook.__code__ in _wait_hooks


def came_from_a_wait(error: BaseException | None) -> bool:
    """Whether the exception, or one that it was raised from, passed through a hook around a blocking call."""
    for _ in range(_MAX_CAUSES):
        if error is None:
            break
        if any(frame.f_code in _wait_hooks for frame, _ in traceback.walk_tb(error.__traceback__)):
            return True
        error = error.__cause__ or error.__context__
    return False


def raise_site(error: BaseException) -> Frames:
    """Where an exception came from, innermost first. Its message may quote a prompt, so it is never read."""
    frames: Frames = []
    entry = error.__traceback__
    while entry is not None:
        if not is_own(entry.tb_frame.f_code.co_filename):
            frames.append(describe(entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    return frames[::-1][:16]
