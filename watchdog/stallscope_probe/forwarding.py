"""Keeps the names in `moved` working. No module is imported for it, and nothing warns, until an old name is used."""

import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stallscope_probe import moved
from stallscope_probe.imports import when_imported


def install() -> None:
    """Last among the finders, so it is asked only for modules that do not exist."""
    sys.meta_path.append(_OldModules())


def adapt_on_import() -> None:
    """For the sidecar's modules that still exist, and have lost or renamed something."""
    owners = {path.rpartition(".")[0] for path in (*moved.NAMES, *moved.IN_PLACE)}
    for name in owners - moved.MODULES.keys():
        when_imported(name, _adapt)


class _OldModules:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in moved.MODULES:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=any(old.startswith(f"{name}.") for old in moved.MODULES))

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_forward, module.__name__)
        vars(module)["__dir__"] = functools.partial(_names, module.__name__)


def _names(old: str) -> list[str]:
    elsewhere = (path.rpartition(".")[2] for path in moved.NAMES if path.rpartition(".")[0] == old)
    return [*elsewhere, *(name for name in vars(importlib.import_module(moved.MODULES[old])) if name[0] != "_")]


def _forward(old: str, name: str) -> Any:
    path = f"{old}.{name}"
    if path in moved.MODULES:
        return importlib.import_module(path)
    if name == "__all__" and old in moved.MODULES:
        return _names(old)
    new = moved.NAMES.get(path) or (
        old in moved.MODULES and not name.startswith("__") and f"{moved.MODULES[old]}.{name}"
    )
    if not new:
        raise AttributeError(f"module {old!r} has no attribute {name!r}")
    module, _, new_name = new.rpartition(".")
    found = getattr(importlib.import_module(module), new_name)
    _warn(path, new)
    return _with_old_parameters(found, moved.PARAMETERS.get(old, {})) if inspect.isfunction(found) else found


def _adapt(module: ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(_forward, module.__name__)
    for path, words in moved.IN_PLACE.items():
        owner, _, name = path.rpartition(".")
        if owner == module.__name__ and inspect.isclass(found := getattr(module, name)):
            _adapt_class(found, words)
        elif owner == module.__name__:
            setattr(module, name, _with_old_parameters(found, words))


def _adapt_class(kind: type, words: Mapping[str, str]) -> None:
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method) and (name == "__init__" or name[0] != "_"):
            setattr(kind, name, _with_old_parameters(method, words))
    for old, new in words.items():
        setattr(kind, old, _OldAttribute(old, new))


class _OldAttribute:
    """It does not define `__set__`, so a subclass may still keep something of its own under the old name."""

    def __init__(self, old: str, new: str) -> None:
        self._old, self._new = old, new

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        found = getattr(instance, self._new)
        _warn(f"{owner.__name__}.{self._old}", self._new)
        return found


def _with_old_parameters(function: Callable[..., Any], words: Mapping[str, str]) -> Callable[..., Any]:
    """It takes either name, and shows the old one, which is the released one."""
    signature = inspect.signature(function)
    old_names = {new: old for old, new in words.items() if new in signature.parameters}
    if not old_names:
        return function

    @functools.wraps(function)
    def with_either(*args: Any, **kwargs: Any) -> Any:
        for new, old in old_names.items() if kwargs else ():
            if old in kwargs:
                _warn(f"The parameter {old} of {function.__qualname__}", new)
                kwargs[new] = kwargs.pop(old)
        return function(*args, **kwargs)

    parameters = [each.replace(name=old_names.get(name, name)) for name, each in signature.parameters.items()]
    vars(with_either)["__signature__"] = signature.replace(parameters=parameters)
    return with_either


def _warn(old: str, new: str) -> None:
    message = f"{old} is now {new}. Only stallscope.api is offered to programs."
    warnings.warn(message, DeprecationWarning, stacklevel=3)
