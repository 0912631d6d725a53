"""`python -m tests.known_bugs.flag_table` writes the table of `vllm serve` flags from the source of each release."""

import ast
import functools
import re
from pathlib import Path

from tests.vllm import sources

FILE = Path(__file__).parents[2] / "watchdog/stallscope/vllm/launches/flags.txt"
HEAD = """\
# The flags of `vllm serve`. Written by `python -m tests.known_bugs.flag_table` from one release of each minor version.
# Each line has a flag's spellings, what it takes, and the nearest examined releases before and after it that lack it.
# "key" is a key in a flag's JSON, and "choice" is a value for such a key.
"""
# The flags in whose JSON `check` looks for keys, with the classes that define those keys.
CONFIGS = {
    "--speculative-config": "SpeculativeConfig",
    "--kv-transfer-config": "KVTransferConfig",
    "--eplb-config": "EPLBConfig",
    "--kernel-config": "KernelConfig",
    "--compilation-config": "CompilationConfig",
    "--compilation-config.pass_config": "PassConfig",
}
PARSERS = ("engine/arg_utils.py", "entrypoints/*/cli_args.py", "entrypoints/cli/serve.py")
SWITCHES = ("store_true", "store_false", "BooleanOptionalAction")


def trees(source, *patterns):
    return [
        ast.parse(file.read_text()) for pattern in patterns for file in sorted(source.folder.glob(f"vllm/{pattern}"))
    ]


def nodes(trees, kind):
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def takes(annotation):
    """As vLLM's `get_kwargs` decides it."""
    outermost = re.sub(r"\b(Optional|Union|SkipValidation|Annotated|InitVar)\[", "", annotation)
    while (plainer := re.sub(r"\[[^\[\]]*\]", "", outermost)) != outermost:
        outermost = plainer
    types = set(re.findall(r"\w+", outermost)) - {"None"}
    if "bool" in types:
        return "optional" if types == {"bool", "str"} else "switch"
    if types & {"list", "tuple", "set"} and not any(name.endswith("Config") for name in types):
        return "values"
    return "number" if types <= {"int", "float"} else "value"


def flags_of(source):
    """By long name: the flag's short names, and what it takes."""
    parsers, configs = trees(source, *PARSERS), trees(source, "config.py", "config/*.py")
    classes = {node.name: node for node in nodes([*configs, *parsers], ast.ClassDef)}

    def fields(name):
        node = classes.get(name)
        inherited = [fields(ast.unparse(base)) for base in node.bases] if node else []
        own = {line.target.id: ast.unparse(line.annotation) for line in nodes_in(node, ast.AnnAssign)}
        return functools.reduce(dict.__or__, inherited, {}) | own

    text = "\n".join(map(ast.unparse, parsers))
    class_of = dict(re.findall(r"(\w+) = get_kwargs\((\w+)\)", text))
    single = set(re.findall(r"del frontend_kwargs\['(\w+)'\]\['nargs'\]", text))
    found = {}
    for name, annotation in fields("FrontendArgs").items():
        found[f"--{name.replace('_', '-')}"] = ((), "value" if name in single else takes(annotation))
    for name, short in re.findall(r"frontend_kwargs\['(\w+)'\]\['flags'\] = \['(-\w+)'\]", text):
        found[flag] = ((short,), found[flag := f"--{name.replace('_', '-')}"][1])
    for call in nodes(parsers, ast.Call):
        names = [word.value for word in call.args if isinstance(word, ast.Constant)]
        if ast.unparse(call.func).endswith(".add_argument") and (long := [name for name in names if name[:2] == "--"]):
            kind = kind_of_call(call, lambda variable: fields(class_of[variable]))
            found[long[0]] = (tuple(name for name in names if name != long[0]), kind)
    for loop in (loop for loop in nodes(parsers, ast.For) if ".add_argument(arg," in ast.unparse(loop)):
        found |= {row.elts[0].value: ((), "value") for row in loop.iter.elts}
    for flag, name in CONFIGS.items():
        if flag.partition(".")[0] in found:
            found |= {f"{flag}.{key}": ((), "key") for key in fields(name) if not key.startswith("_")}
    for assignment in nodes(configs, ast.Assign):
        if re.fullmatch(r"SpeculativeMethod|\w+(Model|GPU)Types", ast.unparse(assignment.targets[0])):
            methods = (node.value for node in nodes([assignment], ast.Constant))
            found |= {f"--speculative-config.method={method}": ((), "choice") for method in methods}
    return found


def nodes_in(node, kind):
    return [line for line in node.body if isinstance(line, kind)] if node else []


def kind_of_call(call, fields_of):
    keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    if "nargs" in keywords:
        return "optional" if keywords["nargs"] == "'?'" else "values"
    if any(action in keywords.get("action", "") for action in SWITCHES):
        return "switch"
    if field := re.search(r"(\w+_kwargs)\['(\w+)'\]", keywords.get(None, "")):
        return takes(fields_of(field[1])[field[2]])
    return "number" if keywords.get("type") in ("int", "float") else "value"


def text():
    by_release = [flags_of(sources.Source(release)) for release in sources.MINORS]
    bounds = ["-", *(".".join(map(str, sources.version(release))) for release in sources.MINORS), "-"]
    lines = []
    for flag in sorted({flag for flags in by_release for flag in flags}):
        having = [position for position, flags in enumerate(by_release) if flag in flags]
        others = sorted({name for position in having for name in by_release[position][flag][0]})
        kinds = [by_release[position][flag][1] for position in having]
        lines.append(f"{','.join([flag, *others])} {widest(kinds)} {bounds[having[0]]} {bounds[having[-1] + 2]}\n")
    return HEAD + "".join(lines)


def widest(kinds):
    """Where releases differ over what a flag takes, the table accepts each number of values."""
    if len(set(kinds)) == 1:
        return kinds[0]
    return "values" if "values" in kinds else "optional" if {"switch", "optional"} & set(kinds) else kinds[-1]


if __name__ == "__main__":
    FILE.write_text(text())
