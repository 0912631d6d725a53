"""Puts a wrapper in the place of a function of vLLM's or torch's, once."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stallscope_probe.recording.state import Decorator, Function, Switch


class NothingToHook(Exception):
    """This release lacks something without which a family of hooks would record half the truth."""


def wrap(owner: Any, name: str, decorator: Decorator, *, purpose: str = "watch", required: bool = False) -> bool:
    """Returns whether there is such a function. One that is already wrapped for this purpose stays as it is."""
    original = None if owner is None else getattr(owner, name, None)  # None has an __init__ too
    if original is None:
        if required:
            raise NothingToHook(f"{owner.__name__} has no {name}")
        return False
    purposes = getattr(original, "_stallscope", ())
    if purpose not in purposes:
        declared = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
        kind = type(declared) if isinstance(declared, classmethod | staticmethod) else None
        original = declared.__func__ if declared and kind else original
        wrapper: Any = functools.wraps(original)(decorator(original))
        wrapper._stallscope = (*purposes, purpose)
        # pickle finds a function by these names, and the original's may lead to a base class or another module.
        if isinstance(owner, type):
            wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
        elif isinstance(owner, ModuleType):
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        setattr(owner, name, kind(wrapper) if kind else wrapper)
    return True


def wrap_everywhere(module: Any, name: str, decorator: Decorator) -> None:
    """For a function that other modules of the same package may have imported by name."""
    original, package = getattr(module, name, None), module.__name__.partition(".")[0]
    if wrap(module, name, decorator):
        for other_name, other in list(sys.modules.items()):
            if other_name.startswith(f"{package}.") and getattr(other, "__dict__", {}).get(name) is original:
                setattr(other, name, getattr(module, name))


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def before(switch: Switch, action: Function) -> Decorator:
    """Calls `action(recorder, *arguments)` first."""

    def decorate(original: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if (recorder := switch.recorder) is not None:
                try:
                    action(recorder, *args, **kwargs)
                except Exception as error:
                    switch.fail(error)
            return original(*args, **kwargs)

        return hooked

    return decorate


def after(switch: Switch, action: Function) -> Decorator:
    """Calls `action(result, *arguments)` when the function has returned, with or without a journal."""

    def decorate(original: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            try:
                action(result, *args, **kwargs)
            except Exception as error:
                switch.fail(error)
            return result

        return hooked

    return decorate


def on_assignment(switch: Switch, owner: type, actions: dict[str, Callable[[Any, Any], None]]) -> None:
    """Calls `action(instance, value)` when an attribute is set to something other than None.

    vLLM loads plugins in the middle of the calls that make its engine and its workers, too late to wrap those calls.
    This wraps no method, not even `__setattr__`: Ray copies each method of a class into the actor that it makes of it.
    """
    for name, action in actions.items():
        default = inspect.getattr_static(owner, name, _UNSET)
        if isinstance(default, _WatchedAttribute):
            continue
        if hasattr(default, "__get__"):
            raise NothingToHook(f"{owner.__name__}.{name} is no plain attribute")
        setattr(owner, name, _WatchedAttribute(switch, name, action, default))


_UNSET = object()


class _WatchedAttribute:
    """Behaves as a plain attribute does, and keeps its value in the instance's `__dict__` as one would."""

    def __init__(self, switch: Switch, name: str, action: Callable[[Any, Any], None], default: object) -> None:
        self._switch, self._name, self._action, self._default = switch, name, action, default

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        value = self._default if instance is None else instance.__dict__.get(self._name, self._default)
        if value is _UNSET:
            raise self._missing(owner or type(instance))
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        instance.__dict__[self._name] = value
        if value is not None:
            with self._switch.guard():
                self._action(instance, value)

    def __delete__(self, instance: Any) -> None:
        if instance.__dict__.pop(self._name, _UNSET) is _UNSET:
            raise self._missing(type(instance))

    def _missing(self, owner: type) -> AttributeError:
        return AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
