"""`stallscope check` and `stallscope patches`: the known bugs of a launch, and the patches for them."""

import itertools
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import webencodings

from stallscope import reports
from stallscope.model.errors import InputError
from stallscope.model.finding import BugExposure
from stallscope.model.snapshot import Config
from stallscope.settings import Settings
from stallscope.sources.folder import JournalFolder
from stallscope.vllm import exposure, launch_config, launches, processes
from stallscope.vllm.launches import arguments, commands, manifests, shell
from stallscope.vllm.launches.commands import Launch
from stallscope_exporters.report import plain
from stallscope_probe import mistakes
from stallscope_probe.bugs import BUGS
from stallscope_probe.bugs.entry import NEWEST_EXAMINED, dotted, is_nightly, release_of
from stallscope_probe.patches import gate

_MAX_LAUNCHES = 100
_DEVELOPMENT_BUILD = re.compile(r"v?\d+\.\d+\.dev\d+.*|nightly.*")


@dataclass(frozen=True)
class Result:
    version: str | None
    bugs: Sequence[BugExposure]
    doubts: Sequence[str]
    """Why the list of bugs may be incomplete."""
    notes: Sequence[str]


def run(command: Sequence[str], version: str | None, ignored: Sequence[str] = (), *, as_json: bool) -> int:
    if version is not None and release_of(version) is None and not _DEVELOPMENT_BUILD.fullmatch(version):
        raise InputError(f"--vllm is {version[:80]!r}. Give all three numbers of a version, such as 0.27.1")
    ignored = [bug_id for word in ignored for bug_id in word.replace(",", " ").split()]
    if unknown := sorted(set(ignored).difference(bug.id for bug in BUGS)):
        raise InputError(f"--ignore has {unknown[0][:80]!r}. Use some of: {', '.join(bug.id for bug in BUGS)}")
    result = _merged([_check(launch, version) for launch in _launches(command)])
    if as_json:
        bugs = [{**asdict(bug), "ignored": bug.id in ignored} for bug in result.bugs]
        answer = {"vllm": result.version, "bugs": bugs, "doubts": result.doubts}
        print(json.dumps({**answer, "notes": [*result.doubts, *result.notes]}, indent=2))
    else:
        print("\n".join(map(plain, _lines(result, ignored))))
    exposures = {bug.exposure for bug in result.bugs if bug.id not in ignored}
    return 1 if "exposed" in exposures else 3 if "possible" in exposures or result.doubts else 0


def _launches(command: Sequence[str]) -> list[Launch]:
    """The command is a launch's words, or one word: its text, a file that holds it, or `-` for standard input."""
    if len(command) > 1:
        text = shell.as_text(command)
    else:
        text = _read(command[0]) if command[0] == "-" or os.path.isfile(command[0]) else command[0]
    if len(text) > shell.MAX_TEXT:
        raise InputError(f"the launch has more than {shell.MAX_TEXT >> 20} MB. Give only vLLM's command")
    text, start = (
        text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"),
        Launch(dict(os.environ), _read_if_there),
    )
    read = manifests.in_manifest if manifests.is_yaml(text) else commands.in_script
    found = list(itertools.islice(read(text, start), _MAX_LAUNCHES + 1))
    # Root's prompt looks like a comment.
    if not found and read is commands.in_script and text.lstrip().startswith("# "):
        found = list(commands.in_script(text.lstrip()[2:], start))
    if not found:
        raise InputError(
            f"{text.strip()[:80]!r} contains no `vllm serve` command. Try: stallscope check -- vllm serve MODEL -tp 2"
        )
    if len(found) > _MAX_LAUNCHES:
        raise InputError(f"the text contains more than {_MAX_LAUNCHES} launches. Check them in parts")
    return found


def _check(launch: Launch, given_version: str | None) -> Result:
    version = given_version or launch.version or (None if launch.is_elsewhere else _installed_beside(launch.program))
    flags = arguments.table(resources.files(launches).joinpath("flags.txt").read_text(), for_dynamo=launch.is_dynamo)
    reader = arguments.Reader(flags, None if is_nightly(version) else release_of(version))
    reader.read(launch.arguments, partial(_read_config, launch))
    doubts = [*launch.doubts, *reader.doubts, *_doubts_of_variables(launch.variables), *_doubts_of_release(version)]
    config, more_doubts = launch_config.of(
        reader.options, launch.variables, version, partial(_read_model, launch), is_dynamo=launch.is_dynamo
    )
    bugs = exposure.listed(config, version, _patch_states(config, version, launch.variables))
    notes = exposure.restart_warnings(bugs) if launch.variables.get("STALLSCOPE_ON_HANG", "report") != "report" else []
    if "moe" not in config and any(bug.exposure == "possible" and "config.json" in bug.reason for bug in bugs):
        notes.append("The model's config.json is not on this machine. `hf download MODEL config.json` fetches it.")
    if given_version and launch.version and release_of(given_version) != release_of(launch.version):
        notes.append(f"The launch names vLLM {launch.version}. It was checked for {given_version}, as --vllm says.")
    return Result(version, bugs, [*doubts, *more_doubts], notes)


def _doubts_of_variables(variables: Mapping[str, str]) -> Iterator[str]:
    for name in sorted(launch_config.VARIABLES.intersection(variables)):
        if not re.fullmatch(
            r"\d+" if name in launch_config.NUMERIC_VARIABLES else r"[\w,. -]*", variables[name].strip()
        ):
            yield f"The value of {name}, {variables[name][:80]!r}, was not understood."
        elif name == "STALLSCOPE_PATCHES" and (mistake := gate.mistake_in_setting(variables)):
            raise InputError(mistake)
    yield from mistakes(variables)


def _doubts_of_release(version: str | None) -> Iterator[str]:
    if version is None:
        yield "Neither the launch nor an installed vLLM shows which release it runs. Give its release with --vllm."
    elif is_nightly(version) or not (release := release_of(version)):
        yield f"vLLM {version} is a development build, whose number does not say which bugs and fixes it has."
    elif release > NEWEST_EXAMINED:
        yield f"vLLM {version} is newer than {dotted(NEWEST_EXAMINED)}, the newest release that stallscope knows."


def _patch_states(config: Config, version: str | None, variables: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """What the probe would decide, wherever a bug turns out to apply."""
    states = {}
    is_loaded = "stallscope" in variables.get("VLLM_PLUGINS", "stallscope").split(",")
    for bug in (bug for bug in BUGS if bug.patch):
        state, _, reason = gate.decide(bug, config, version, variables)
        if not is_loaded:
            state, reason = "refused", "VLLM_PLUGINS leaves out stallscope"
        elif state == "applied" and is_nightly(version):
            state, reason = "unknown", "it depends on the code of this development build"
        states[bug.id] = ("expected" if state == "applied" else state, reason)
    return states


def _merged(results: Sequence[Result]) -> Result:
    """Gives each bug its worst exposure in any of the launches."""
    worst: dict[str, BugExposure] = {}
    for bug in exposure.in_order(bug for result in results for bug in result.bugs):
        worst.setdefault(bug.id, bug)
    doubts = dict.fromkeys(doubt for result in results for doubt in result.doubts)
    notes = dict.fromkeys(note for result in results for note in result.notes)
    versions = ", ".join(dict.fromkeys(result.version for result in results if result.version))
    several = [
        f"The text contains {len(results)} launches. Each bug is listed with its worst exposure in any of them."
    ] * (len(results) > 1)
    return Result(versions or None, [*worst.values()], [*doubts], [*notes, *several])


def _lines(result: Result, ignored: Sequence[str]) -> Iterator[str]:
    for bug in result.bugs:
        yield f"{bug.exposure}: {bug.id}" + " (ignored)" * (bug.id in ignored)
        yield f"  {bug.title}."
        yield f"  {bug.reason}"
        if bug.exposure != "patched":
            yield f"  What to do: {bug.workaround}" + f" The bug is fixed in {bug.fixed_in}." * bool(bug.fixed_in)
        yield f"  {bug.link} ({bug.basis})"
        yield ""
    tally = (f"{sum(bug.exposure == kind for bug in result.bugs)} {kind}" for kind in exposure.ORDER)
    yield f"vLLM {result.version or 'of an unknown release'}, of {len(BUGS)} known bugs: {', '.join(tally)}."
    yield from result.notes
    if result.doubts:
        yield "This list may be incomplete, for these reasons:"
        yield from (f"  {doubt}" for doubt in result.doubts)


def _installed_beside(program: str) -> str | None:
    """A link to a script leads to its environment, and a link to an interpreter leads out of it."""
    found = shutil.which(os.path.expanduser(program or "vllm"))
    for path in (Path(found).absolute(), Path(found).resolve()) if found else ():
        for info in sorted(path.parent.parent.glob("lib*/python*/*-packages/*.dist-info"), reverse=True):
            if named := processes.DISTRIBUTION.fullmatch(info.name):
                return named[1]
    return None


def _read(name: str | Path) -> str:
    try:
        with sys.stdin.buffer if name == "-" else open(os.path.expanduser(name), "rb") as file:
            content = file.read(8 * shell.MAX_TEXT + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot read {str(name)[:200]!r} ({reason}). Run this where that file is") from None
    if len(content) > 8 * shell.MAX_TEXT:
        raise InputError(
            f"{name} has more than {8 * shell.MAX_TEXT >> 20} MB, which is too large for a config file. Check its name"
        )
    return str(webencodings.decode(content, "utf-8")[0])


def _read_if_there(name: str) -> str | None:
    return _read(name) if os.path.isfile(os.path.expanduser(name)) else None


def _on_this_host(launch: Launch, path: str) -> str:
    """Follows a path in a container through the launch's mounts."""
    for source, target in sorted(launch.mounts, key=lambda mount: -len(mount[1])):
        if Path(path).is_relative_to(target):
            path = str(Path(re.sub(r"^\$\(pwd\)", ".", source), Path(path).relative_to(target)))
            break
    return os.path.expanduser(path)


def _read_config(launch: Launch, name: str) -> Mapping[Any, Any]:
    [content, *others] = manifests.load(_read(_on_this_host(launch, name)), name) or [None]
    if others or not isinstance(content, dict):
        raise InputError(
            f"{name} must be a single YAML mapping. Write one option on each line, as in `tensor-parallel-size: 2`"
        )
    return content


def _read_model(launch: Launch, model: str) -> Mapping[str, Any] | None:
    """Reads config.json from the model's folder, or from Hugging Face's cache. Nothing is downloaded."""
    home = launch.variables.get("HF_HOME") or "~/.cache/huggingface"
    caches = (launch.variables.get("HF_HUB_CACHE") or f"{home}/hub", "/root/.cache/huggingface/hub")
    folders = [Path(_on_this_host(launch, model))]
    try:
        for cache in caches[: 1 + bool(launch.mounts)]:
            snapshots = Path(_on_this_host(launch, cache), f"models--{model.replace('/', '--')}", "snapshots")
            folders += sorted(snapshots.glob("*"))
    except (OSError, ValueError):
        return None
    file = next((folder / "config.json" for folder in folders if os.path.isfile(folder / "config.json")), None)
    try:
        content = file and json.loads(_read(file))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}). Fetch the model again") from None
    return content if isinstance(content, dict) and content else None


def patches(settings: Settings, *, as_json: bool) -> str:
    deployments = JournalFolder(settings.dir).read().deployments
    living = [deployment for deployment in deployments if deployment.is_alive]
    states = [patch for deployment in living for patch in reports.patches(deployment)]
    exposed = {bug.id for deployment in living for bug in exposure.of_deployment(deployment)}
    entries, relevant, others = [], list[str](), list[str]()
    for bug, does in ((bug, bug.patch.does) for bug in BUGS if bug.patch):
        facts = {
            "bug": bug.title,
            "releases": bug.releases,
            "config": bug.needs,
            "patch": f"The patch {does}.",
            "fix": bug.fix,
            "workaround": bug.workaround,
        }
        here = [patch for patch in states if patch.id == bug.id]
        entries.append({"id": bug.id, **facts, "states": [asdict(patch) for patch in here]})
        told = [plain(f"  in {patch.deployment}: {patch.state} ({patch.reason})") for patch in here]
        if not here and bug.patch and bug.patch.is_optional:
            told = [f"  This patch is optional. It is applied only with {bug.patch_setting}."]
        lines = relevant if bug.id in exposed or any(patch.state != "not_needed" for patch in here) else others
        lines += [bug.id, *told, *(f"  {name:<11} {text}" for name, text in facts.items()), ""]
    return json.dumps({"patches": entries}, indent=2) if as_json else "\n".join(relevant + others).rstrip()
