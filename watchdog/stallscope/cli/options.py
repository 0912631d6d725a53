"""The commands' options. Those of a sidecar are declared once, for `run` and `serve`."""

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from stallscope import settings

Host = Annotated[
    str | None,
    typer.Option(
        metavar="HOST", help="The address that the sidecar listens on. The default is 127.0.0.1. [env: STALLSCOPE_HOST]"
    ),
]
Port = Annotated[
    int | None,
    typer.Option(
        metavar="PORT", help="The port that the sidecar listens on. The default is 9828. [env: STALLSCOPE_PORT]"
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Dir = Annotated[
    Path | None,
    typer.Option(
        "--dir", metavar="FOLDER", help="The folder in which the probe writes its journals. [env: STALLSCOPE_DIR]"
    ),
]
StateDir = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="The folder in which incidents are stored. [env: STALLSCOPE_STATE_DIR]"),
]
Stall = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        help="Seconds without progress before a stall is suspected. The default is 5. [env: STALLSCOPE_STALL_SECONDS]",
    ),
]
Hang = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        help="Seconds without progress before a stall is a hang. The default is 60. [env: STALLSCOPE_HANG_SECONDS]",
    ),
]
Token = Annotated[str | None, typer.Option(metavar="TOKEN", help="The sidecar's bearer token. [env: STALLSCOPE_TOKEN]")]
Peers = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        help="The other nodes' sidecars, as HOST:PORT,... A host name may resolve to several sidecars. [env: "
        "STALLSCOPE_PEERS]",
    ),
]
OnHang = Annotated[
    str | None,
    typer.Option(
        metavar="ACTION",
        help="What to do about a hang. `report`, the default, only reports it. `terminate` kills a deployment whose "
        "hang is proved. `terminate-confirmed` also kills one whose canary request goes unanswered. `rescue` "
        "tries milder steps before a kill; see docs/recovery.md. [env: STALLSCOPE_ON_HANG]",
    ),
]
Kills = Annotated[
    int | None,
    typer.Option(
        metavar="COUNT",
        help="The most kills of one deployment in an hour. The default is 3. [env: STALLSCOPE_KILLS_PER_HOUR]",
    ),
]
Url = Annotated[
    str | None, typer.Option(metavar="URL", help="Ask the sidecar at this URL instead of reading this node's journals.")
]
Only = Annotated[str | None, typer.Option(metavar="NAME", help="Show only the deployment with this name.")]

_OF_A_SIDECAR = {
    "host": Host,
    "port": Port,
    "dir": Dir,
    "state_dir": StateDir,
    "stall_seconds": Stall,
    "hang_seconds": Hang,
    "token": Token,
    "peers": Peers,
    "on_hang": OnHang,
    "kills_per_hour": Kills,
}


def with_sidecar_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's parameter `options` with one flag for each setting, since Typer has no option groups."""

    @functools.wraps(command)
    def with_options(**given: Any) -> None:
        flags = {name: given.pop(name) for name in _OF_A_SIDECAR}
        if given.get("autostarted"):  # it reports each vLLM's mistakes in that vLLM's own log
            options, _ = settings.of_variables(os.environ)
        else:
            for mistake in settings.misspelled(os.environ):
                print(f"stallscope: {mistake}", file=sys.stderr)
            options = settings.load(**flags)
            settings.check_for_a_sidecar(options)
        command(options=options, **given)

    parameters = [own for name, own in inspect.signature(command).parameters.items() if name != "options"]
    for name, annotation in _OF_A_SIDECAR.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options


class SeveralIgnored(TyperCommand):
    """Lets `stallscope check --ignore` take several ids. An option of Click's takes one value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from stallscope_probe.bugs import BUGS  # other commands need not wait for it

        ids, own = {bug.id for bug in BUGS}, list(itertools.takewhile("--".__ne__, args))
        rewritten, is_in_list = [], False
        for previous, word in itertools.pairwise(["", *own]):
            is_further_id = is_in_list and (word in ids or ("--" in args and not word.startswith("-")))
            rewritten += ["--ignore", word] if is_further_id else [word]
            is_in_list = is_further_id or previous == "--ignore"
        return super().parse_args(ctx, rewritten + args[len(own) :])
