"""Follows a script, and the programs that wrap a command, down to the arguments and variables that vLLM gets."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stallscope.model.errors import InputError
from stallscope.vllm import launch_config
from stallscope.vllm.launches import shell

_MAX_DEPTH = 16
_MAX_COMMANDS = _MAX_VARIABLES = 2000
_SERVER = re.compile(r"(?:.*/)?vllm[./]entrypoints[./][\w./]*(?:api|grpc)_server(?:\.py)?|dynamo\.vllm(?:\.main)?")
_CLI = re.compile(r"(?:.*/)?vllm(?:[@=]=?[\w.+]+)?|vllm\.entrypoints\.cli\.main")
_PINNED = re.compile(r"vllm(?:\[[\w,-]*\])?(?:==|@)(\d[\w.+]*)")
_TYPICAL_FLAG = re.compile(r"--(?:model$|model=|tensor.parallel|max.model.len|gpu.memory|served.model)|-[tpd]p$")
_BEGINS_LIKE_AN_ARGUMENT = re.compile(r"[-$\u2010-\u2015\u2212]")
_SCRIPT = re.compile(r"\.(?:sh|py)\b")
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_ONLY_MENTIONS_VLLM = ("echo", "printf", "grep", "pgrep", "pkill")
_BRANCHES = ("if", "elif", "while", "until", "for", "case")
# In a systemd unit, these mean what the shell's words do.
_UNIT_KEYS = {"ExecStart": "exec ", "Environment": "export ", "EnvironmentFile": "source "}


class Wrapper(NamedTuple):
    """A program that runs the command in its last arguments. Its options take a value, apart from `switches`."""

    switches: str = ""
    operands: int = 0
    """How many words stand between its options and the command, such as a duration, a host or an image."""
    is_elsewhere: bool = False
    """True if the command runs in another environment, with another vLLM and none of this shell's variables."""


_CONTAINER_SWITCHES = (
    r"-[ditPq]|--(rm|init|tty|interactive|detach|privileged|read-only|publish-all|no-healthcheck|oom-kill-disable"
    r"|sig-proxy|quiet|replace|env-host)"
)
_APPTAINER_SWITCHES = r"-[ceC]|--(nv|rocm|cleanenv|contain|containall|fakeroot|no-home|writable-tmpfs)"
_WRAPPERS = {
    **dict.fromkeys(("nohup", "exec", "command", "nice", "ionice", "stdbuf", "uvx"), Wrapper(r"-\d+")),
    **dict.fromkeys(("setsid", "time", "tini", "dumb-init", "poetry run"), Wrapper(".*")),
    **dict.fromkeys(("srun", "mpirun", "mpiexec"), Wrapper(r"-l|--(pty|exclusive|overlap|label|allow-run-as-root)")),
    "env": Wrapper("-i|--ignore-environment"),
    "sudo": Wrapper(r"-[EHPSbikns]|--(preserve-env|login)"),
    "python": Wrapper(r"-[BEIOSmqsu]"),
    "torchrun": Wrapper(r"-m|--(module|standalone|no.python)"),
    "timeout": Wrapper(r"-v|--(foreground|preserve-status)", operands=1),
    "taskset": Wrapper(".*", operands=1),
    "numactl": Wrapper(r"-[al]|--(all|localalloc)"),
    "stallscope run": Wrapper(),
    "nsys profile": Wrapper(),
    "uv run": Wrapper(r"-[mq]|--(no-.*|active|frozen|isolated|locked|offline)"),
    **dict.fromkeys(("conda run", "micromamba run"), Wrapper(r"--(no-capture-output|live-stream)")),
    **dict.fromkeys(("docker run", "docker exec"), Wrapper(_CONTAINER_SWITCHES, operands=1, is_elsewhere=True)),
    **dict.fromkeys(("apptainer exec", "apptainer run"), Wrapper(_APPTAINER_SWITCHES, 1, is_elsewhere=True)),
    "kubectl exec": Wrapper("-[it]|--(stdin|tty)", operands=1, is_elsewhere=True),
    "ssh": Wrapper("-[AfnqtTvXY]", operands=1, is_elsewhere=True),
}
_PICK_AN_ENVIRONMENT = ("uv run", "uvx", "conda run", "micromamba run", "poetry run")
_SAME_AS = {"podman": "docker", "nerdctl": "docker", "singularity": "apptainer", "oc": "kubectl"}


@dataclass(frozen=True)
class Launch:
    """A launch of vLLM. While the words in front of vLLM are still being read, it has no `arguments` yet."""

    variables: Mapping[str, str]
    read_file: Callable[[str], str | None]
    arguments: Sequence[str] = ()
    program: str = ""
    """The vLLM or Python whose environment has the release."""
    version: str | None = None
    """The release, if an image's tag or a pinned requirement gives it."""
    is_elsewhere: bool = False
    """True if the vLLM on this shell's PATH is not the one that would run."""
    is_dynamo: bool = False
    mounts: tuple[tuple[str, str], ...] = ()
    """Pairs of a path on this host and its place in the container."""
    doubts: tuple[str, ...] = ()
    """A sentence for each word that was not understood."""
    depth: int = 0

    def doubting(self, doubt: str) -> "Launch":
        return replace(self, doubts=(*self.doubts[:100], doubt))

    def with_assignments(self, assignments: Iterable[str]) -> "Launch":
        pairs = (assignment.partition("=") for assignment in assignments)
        return replace(self, variables={**self.variables, **{name: value for name, _, value in pairs}})

    def with_variables_from(self, file: str) -> "Launch":
        if (text := self.read_file(file)) is None:
            return self.doubting(f"The file {file!r} may set variables, and cannot be read here.")
        lines = (line.strip().removeprefix("export ").replace('"', "").replace("'", "") for line in text.splitlines())
        return self.with_assignments(filter(shell.ASSIGNMENT.fullmatch, lines))

    def with_mount(self, mount: str) -> "Launch":
        source, _, target = mount.partition(":")
        return replace(self, mounts=(*self.mounts[:100], (source, target.partition(":")[0] or source)))

    def elsewhere(self) -> "Launch":
        """Variables for stallscope stay, so that `STALLSCOPE_PATCHES=off stallscope check` means what it says."""
        return replace(self.without_variables(), is_elsewhere=True, version=None)

    def without_variables(self) -> "Launch":
        return replace(self, variables={name: text for name, text in self.variables.items() if name[:5] != "VLLM_"})


def in_script(text: str, launch: Launch) -> Iterator[Launch]:
    text = re.sub(rf"(?m)^({'|'.join(_UNIT_KEYS)})=-?", lambda key: _UNIT_KEYS[key[1]], text)
    unexported: dict[str, str] = {}
    latest = None
    for count, quoted in enumerate(shell.commands(text)):
        known = {**launch.variables, **unexported}
        if len(known) > _MAX_VARIABLES or count > _MAX_COMMANDS:
            raise InputError(f"the script has more than {_MAX_COMMANDS} commands or variables. Give only vLLM's part")
        assignments, argv = _expanded(quoted, known)
        if argv[:1] and argv[0].startswith("-") and not latest:  # vLLM's arguments alone
            latest = next(in_container("", None, argv, launch.with_assignments(assignments)), None)
        elif argv[:1] and _BEGINS_LIKE_AN_ARGUMENT.match(argv[0]) and latest:
            doubt = f"{argv[0]!r} begins a command of its own, so vLLM would not get it. Is a backslash missing?"
            latest = replace(latest.doubting(doubt), arguments=[*latest.arguments, *argv])
        elif not argv:
            launch = launch.with_assignments(pair for pair in assignments if pair.partition("=")[0] in launch.variables)
            unexported |= {name: value for name, _, value in (pair.partition("=") for pair in assignments)}
        else:
            here = launch.with_assignments(assignments)
            for name in unexported.keys() & launch_config.VARIABLES - here.variables.keys():
                here = here.doubting(f"{name} is set but not exported, so vLLM would not see it.")
            found = list(in_command(argv, here))
            if found:
                yield from (latest, *found[:-1]) if latest else found[:-1]
                latest = found[-1]
            else:
                launch = _after(argv, launch, unexported)
    if latest:
        yield latest


def _expanded(quoted: Sequence[str], variables: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """A command's leading assignments, and its other words."""
    assignments: list[str] = []
    argv: list[str] = []
    size = 0
    for word in quoted:
        size = shell.checked_size(size + len(shell.substitute(word, variables)))
        if (found := shell.ASSIGNMENT.fullmatch(word)) and argv[:1] in ([], ["export"]):
            value = variables.get(found[1], "") * bool(found[2]) + "".join(
                shell.expand(found[3], variables, splits=False)
            )
            (argv if argv else assignments).append(f"{found[1]}={value}")
        elif argv or word not in ("then", "else", "do", "{", "!"):
            argv += shell.expand(word, variables)
    return assignments, argv


def _after(argv: Sequence[str], launch: Launch, unexported: dict[str, str]) -> Launch:
    """What a command that is not vLLM leaves behind for later ones."""
    program, *arguments = argv
    if program == "export":
        pairs = [
            word if "=" in word else f"{word}={unexported[word]}"
            for word in arguments
            if "=" in word or word in unexported
        ]
        for pair in pairs:
            unexported.pop(pair.partition("=")[0], None)
        return launch.with_assignments(pairs)
    if program == "unset":
        for name in arguments:
            unexported.pop(name, None)
        return replace(
            launch, variables={name: text for name, text in launch.variables.items() if name not in arguments}
        )
    if program in ("source", ".") and arguments:
        environment = arguments[0].removesuffix("activate")
        is_activated = environment != arguments[0]
        return (
            replace(launch, program=f"{environment}vllm") if is_activated else launch.with_variables_from(arguments[0])
        )
    if arguments[:1] == ["activate"]:  # conda and its kin
        return replace(launch, is_elsewhere=True)
    if program in _BRANCHES or program == "eval" or shell.UNEXPANDED.search(program):
        return launch.doubting(f"stallscope did not work out what {program!r} does in this script.")
    if "install" in arguments:
        return replace(launch, version=_pinned(arguments) or launch.version)
    for word in argv if program not in _ONLY_MENTIONS_VLLM else ():
        if word.partition("=")[0] in launch_config.VARIABLES:
            launch = launch.doubting(f"It is not clear whether {word!r} reaches vLLM.")
    return launch


def _pinned(argv: Iterable[str]) -> str | None:
    return next((found[1] for word in argv if (found := _PINNED.fullmatch(word.removeprefix("--with=")))), None)


def in_command(argv: Sequence[str], launch: Launch) -> Iterator[Launch]:
    if not argv:
        return
    if launch.depth > _MAX_DEPTH:
        raise InputError(f"the command is wrapped in more than {_MAX_DEPTH} others. Give only vLLM's command")
    launch, name = replace(launch, depth=launch.depth + 1), _name_of(argv[0])
    if start := _start_of_arguments(argv):
        program = launch.program if launch.program and "/" not in argv[0] else argv[0]
        launch = replace(launch, program=program, version=_pinned(argv[:1]) or launch.version)
        yield replace(launch, arguments=argv[start:], is_dynamo=argv[0].startswith("dynamo"))
    elif name in _SHELLS:
        yield from _in_shell(argv, launch)
    elif (name, *argv[1:2]) == ("docker", "container"):
        yield from in_command([name, *argv[2:]], launch)
    elif name == "eval":
        yield from in_script(" ".join(argv[1:]), launch)
    elif name == "export":  # a paste may have lost the line break after it
        yield from _in_wrapper("env", argv[1:], launch)
    elif (both := " ".join([name, *argv[1:2]])) in _WRAPPERS and both != name:
        yield from _in_wrapper(both, argv[2:], launch)
    elif name in _WRAPPERS:
        launch = (
            replace(launch, program=argv[0]) if name == "python" and (argv[0] != name or not launch.program) else launch
        )
        yield from _in_wrapper(name, argv[1:], launch)
    elif name not in _ONLY_MENTIONS_VLLM:
        yield from _in_unknown_program(argv, launch)


def _name_of(program: str) -> str:
    name = re.sub(r"^python[\d.]*$", "python", program.rpartition("/")[2])
    return _SAME_AS.get(name, name)


def _start_of_arguments(argv: Sequence[str]) -> int | None:
    return 1 if _SERVER.fullmatch(argv[0]) else 2 if _CLI.fullmatch(argv[0]) and [*argv[1:2]] == ["serve"] else None


def _in_shell(argv: Sequence[str], launch: Launch) -> Iterator[Launch]:
    option = next((n for n, word in enumerate(argv) if re.fullmatch(r"-[a-z]{0,8}c[a-z]{0,8}", word)), len(argv))
    rest = [word for word in argv[option + 1 :] if word != "--"]
    if rest[1:]:
        launch = launch.doubting(f"{rest[1]!r} follows the script of {argv[0]} -c, so vLLM may not get it.")
    yield from in_script(" ".join(rest), launch)


def _in_unknown_program(argv: Sequence[str], launch: Launch) -> Iterator[Launch]:
    launch = launch.doubting(f"{argv[0]!r} runs vLLM, and stallscope does not know what it changes.")
    for position, word in enumerate(argv[1:], 1):
        if _start_of_arguments(argv[position : position + 2]):
            yield from in_command(
                argv[position:], launch.with_assignments(filter(shell.ASSIGNMENT.fullmatch, argv[:position]))
            )
            return
        if "vllm serve " in word:
            yield from in_script(re.sub(r"^--[\w-]+=", "", word), launch)


def _in_wrapper(name: str, argv: Sequence[str], launch: Launch) -> Iterator[Launch]:
    wrapper = _WRAPPERS[name]
    options, operands, command = _split_options(argv, wrapper)
    outer, launch = launch, launch.elsewhere() if wrapper.is_elsewhere else launch
    given = dict(options)
    if name in _PICK_AN_ENVIRONMENT:
        launch = replace(launch, is_elsewhere=True)
    if (name == "sudo" and not given.keys() & {"-E", "--preserve-env"}) or (name == "env" and "-i" in given):
        launch = launch.without_variables()
    for option, value in options:
        launch = _with_option(name, option, value, launch, outer)
    launch = replace(launch, version=_pinned(value for _, value in options) or launch.version)
    if name == "stallscope run" and "VLLM_PLUGINS" in launch.variables:
        launch = launch.with_assignments([f"VLLM_PLUGINS={launch.variables['VLLM_PLUGINS']},stallscope"])
    if name in ("docker run", "apptainer run") and operands:
        entrypoint = given["--entrypoint"].split() if "--entrypoint" in given else None
        yield from in_container(operands[0], entrypoint, command, launch)
    elif name == "ssh":
        yield from in_script(" ".join(command), launch)
    else:
        yield from in_command(command, launch)


def _split_options(argv: Sequence[str], wrapper: Wrapper) -> tuple[list[tuple[str, str]], list[str], Sequence[str]]:
    """A wrapper's options with their values, its operands, and the command. An assignment counts as `--env`."""
    options, operands, position = [], [], 0
    while position < len(argv):
        word, following = argv[position], [*argv[position + 1 : position + 2], "-"][0]
        if shell.ASSIGNMENT.fullmatch(word) and not wrapper.operands:
            options.append(("--env", word))
        elif word.startswith("--") and "=" in word:
            options.append(word.partition("=")[::2])
        elif re.fullmatch(r"-[ev].*[=:].*", word):
            options.append((word[:2], word[2:].removeprefix("=")))
        elif word.startswith("-"):
            has_value = re.fullmatch(r"-.|-np|--.+", word) and word != "--" and not re.fullmatch(wrapper.switches, word)
            options.append((word, following if has_value and not following.startswith("-") else ""))
            position += bool(options[-1][1])
        elif shell.UNEXPANDED.match(word) and ":" not in word and following.startswith("-") and wrapper.operands:
            options.append(("", word))  # probably further options, since an operand would end them
        else:
            operands.append(word)
        position += 1
        if len(operands) > wrapper.operands:
            return options, operands[:-1], argv[position - 1 :]
        if operands and wrapper.switches in (_CONTAINER_SWITCHES, _APPTAINER_SWITCHES):
            break  # all that follows an image is the container's
    return options, operands, argv[position:]


def _with_option(wrapper: str, option: str, value: str, launch: Launch, outer: Launch) -> Launch:
    if not option:
        return launch.doubting(f"{value!r} has no value here, and may set variables.")
    if option in ("-e", "--env", "--export", "--preserve-env") or (option, wrapper[:3]) == ("-x", "mpi"):
        pairs = re.split(r",(?=[A-Z_]+(?:[=,]|$))", value) if option != "-e" else [value]
        inherited = (f"{name}={outer.variables[name]}" for name in pairs if name in outer.variables)
        for name in launch_config.VARIABLES.intersection(pairs).difference(outer.variables):
            launch = launch.doubting(f"{name} is passed on from an environment that is not this one.")
        return launch.with_assignments([*filter(shell.ASSIGNMENT.fullmatch, pairs), *inherited])
    if option == "--env-file":
        return launch.with_variables_from(value)
    if option in ("-v", "--volume", "-B", "--bind") and value:
        return launch.with_mount(value)
    if wrapper == "env" and option in ("-u", "--unset"):
        return _after(["unset", value], launch, {})
    return launch.with_assignments([f"STALLSCOPE_ON_HANG={value}"] if option == "--on-hang" else [])


def in_container(
    image: str, entrypoint: Sequence[str] | None, arguments: Sequence[str], launch: Launch
) -> Iterator[Launch]:
    """`entrypoint` is None where the image's own is used. That of vLLM's images is `vllm serve`."""
    launch = replace(launch, version=_release_of_image(image))
    is_vllms = "vllm" in image and "router" not in image
    command = [*(entrypoint or ()), *arguments]
    found = list(in_command(command, launch))
    script = next(filter(_SCRIPT.search, command), None)
    is_a_program = bool(command) and _name_of(command[0]) in (*_SHELLS, *_WRAPPERS, "vllm", "ray", "sleep")
    has_flags = any(map(_TYPICAL_FLAG.match, command))
    if found or not command:
        yield from found
    elif entrypoint is None and not is_a_program and (is_vllms or (has_flags and not image)):
        yield replace(launch, arguments=arguments)
    elif has_flags:
        starter = command[0] if entrypoint or is_a_program else f"the entry point of {image}"
        flags = list(itertools.dropwhile(lambda word: not word.startswith("-"), command))
        yield replace(launch, arguments=flags).doubting(f"It is not known what {starter} passes on to vLLM.")
    elif is_vllms and script:
        yield launch.doubting(f"{image} runs {script[:80]!r}, which may start vLLM and was not read.")


def _release_of_image(image: str) -> str | None:
    """Images that build on vLLM, such as LMCache's, Dynamo's and NVIDIA's, carry release numbers of their own."""
    repository, _, tag = image.partition("@")[0].rpartition(":")
    release = r"(0\.(?:[5-9]|\d\d)\.\d+(?:rc\d+|\.post\d+)?(?:\.dev\d+)?)"
    if found := re.search(rf"vllm[_-]v?{release}", tag):
        return found[1]
    is_vllms = re.fullmatch(r"(.*/)?vllm(-openai|-cpu|-tpu|-ascend)?(-(cpu|rocm|xpu|release|repo))*", repository)
    found = re.match(rf"v?{release}(?![\d.]\d)", tag) if is_vllms and "lmcache" not in repository else None
    return found and found[1] + "+cpu" * ("cpu" in repository)
