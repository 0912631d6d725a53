"""`python list_names.py CHECKOUT > released_names.json` lists a checkout's public names, with their parameters."""

import ast
import importlib
import inspect
import json
import sys
from pathlib import Path


def parameters(function):
    """`*name` is keyword-only, and `name=` has a default."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    stars = {
        inspect.Parameter.KEYWORD_ONLY: "*",
        inspect.Parameter.VAR_POSITIONAL: "...",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    return " ".join(stars.get(each.kind, "") + each.name + "=" * (each.default is not each.empty) for each in found)


def defined_in(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            yield from ((each.id, node) for each in ast.walk(target) if isinstance(each, ast.Name))


def names_of(module, file):
    for name, node in defined_in(ast.parse(file.read_text()).body):
        if name[0] == "_":
            continue
        found = getattr(module, name)
        yield name, parameters(found) if isinstance(node, ast.FunctionDef | ast.ClassDef) else None
        for member, inner in defined_in(node.body if isinstance(node, ast.ClassDef) else ()):
            if member[0] != "_" and isinstance(inner, ast.FunctionDef):
                method = getattr(found, member)
                yield f"{name}.{member}", parameters(method) if callable(method) else None


if __name__ == "__main__":
    roots, listed = [Path(sys.argv[1], name) for name in ("watchdog", "exporters")], {}
    sys.path[:0] = map(str, roots)
    for root in roots:
        for file in sorted(each for each in root.rglob("*.py") if each.stem != "__main__"):
            module = importlib.import_module(
                ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            )
            assert Path(module.__file__) == file
            listed[module.__name__] = dict(names_of(module, file))
    print(json.dumps(listed, indent=0))
