"""`stallscope check`: the known bugs of a launch, before it is made."""

import json
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from stallscope.model.errors import InputError
from stallscope.model.finding import BugExposure
from stallscope.model.snapshot import Config
from stallscope.vllm import command_line, exposure, launch_config, processes
from stallscope_exporters.report import plain
from stallscope_probe.bugs import BUGS
from stallscope_probe.bugs.entry import release_of
from stallscope_probe.patches import gate

_MAX_FILE_BYTES = 8 << 20


def run(command: Sequence[str], version: str | None, *, as_json: bool) -> int:
    if version is not None and release_of(version) is None:
        raise InputError(f"--vllm is {version[:80]!r}. Give all three numbers of a release, such as 0.27.1")
    launch = command_line.parse(_words(command), launch_config.KNOWN_OPTIONS, _read_yaml)
    variables, version = {**os.environ, **launch.variables}, version or _installed_beside(launch.program)
    config = launch_config.of(launch.options, variables, version, partial(_read_model, variables))
    found = exposure.listed(config, version, _patched(config, version, variables))
    notes = [] if version else [f"No vLLM is installed beside {launch.program}. Give its release with --vllm."]
    if variables.get("STALLSCOPE_ON_HANG", "").startswith("terminate"):
        notes += exposure.restart_warnings(found)
    if as_json:
        print(json.dumps({"vllm": version, "bugs": list(map(asdict, found)), "notes": notes}, indent=2))
    else:
        print("\n".join(map(plain, (*_lines(found, version), *notes))))
    exposures = {each.exposure for each in found}
    return 1 if "exposed" in exposures else 3 if "possible" in exposures or not version else 0


def _words(command: Sequence[str]) -> list[str]:
    """A command may come in one pair of quotes, or with the backslashes of its several lines."""
    try:
        words = shlex.split(command[0].replace("\\\n", " ")) if len(command) == 1 else command
    except ValueError as error:
        raise InputError(f"the command cannot be split into words ({error}). Check its quotes") from None
    return [word.strip() for word in words if word.strip() not in ("", "\\")]


def _lines(found: Sequence[BugExposure], version: str | None) -> Iterator[str]:
    for each in found:
        yield f"{each.exposure}: {each.id}"
        yield f"  {each.title}."
        yield f"  {each.reason}"
        if each.exposure != "patched":
            yield f"  What to do: {each.workaround}" + f" Fixed in {each.fixed_in}." * bool(each.fixed_in)
        yield f"  {each.link} ({each.basis})"
        yield ""
    tally = (f"{sum(each.exposure == kind for each in found)} {kind}" for kind in ("exposed", "possible", "patched"))
    yield f"vLLM {version or 'of an unknown release'}, of {len(BUGS)} known bugs: {', '.join(tally)}."


def _patched(config: Config, version: str | None, variables: Mapping[str, str]) -> dict[str, str]:
    """The patches that the probe would put on wherever their bug turns out to apply."""
    if "stallscope" not in variables.get("VLLM_PLUGINS", "stallscope").split(","):
        return {}
    patched = (bug for bug in BUGS if bug.patch and gate.decide(bug, config, version, variables).state == "applied")
    return {bug.id: "stallscope's patch ends it, provided that vLLM runs with the probe." for bug in patched}


def _installed_beside(program: str) -> str | None:
    """A link to a script leads to its environment, and a link to an interpreter leads out of it."""
    found = shutil.which(program)
    for path in (Path(found).absolute(), Path(found).resolve()) if found else ():
        for each in sorted(path.parent.parent.glob("lib*/python*/*-packages/*.dist-info"), reverse=True):
            if named := processes.DISTRIBUTION.fullmatch(each.name):
                return named[1]
    return None


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"{path} has more than {_MAX_FILE_BYTES >> 20} MB, and so is no config. Check its name")
    return content


def _read_yaml(name: str) -> Mapping[str, Any]:
    try:
        content = yaml.safe_load(_read(Path(name)))
    except OSError as error:
        raise InputError(f"cannot read --config {name} ({error.strerror}). Run this where that file is") from None
    except yaml.YAMLError as error:
        raise InputError(
            f"{name} is no YAML, so vLLM would refuse it too. Mend it: {' '.join(str(error).split())}"
        ) from None
    if not isinstance(content, dict):
        raise InputError(f"{name} holds no options. Write one to a line, as in `tensor-parallel-size: 2`")
    return content


def _read_model(variables: Mapping[str, str], model: str) -> Mapping[str, Any] | None:
    """From its folder, or from Hugging Face's cache. Nothing is downloaded."""
    home = Path(variables.get("HF_HOME") or "~/.cache/huggingface").expanduser()
    snapshots = Path(variables.get("HF_HUB_CACHE") or home / "hub", f"models--{model.replace('/', '--')}", "snapshots")
    try:
        for path in (Path(model, "config.json"), *snapshots.glob("*/config.json")):
            if path.is_file():
                content = json.loads(_read(path))
                return content if isinstance(content, dict) else None
    except OSError:
        return None
    except ValueError as error:
        raise InputError(f"the config.json of {model} is no JSON ({error}). Fetch the model again") from None
    return None
