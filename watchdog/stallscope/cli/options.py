"""The commands' options. Those of a sidecar are declared once, for `run` and `serve`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from stallscope.cli import settings
from stallscope.cli.errors import as_usage_error
from stallscope.settings import Settings, check_for_a_sidecar

Host = Annotated[
    str | None, typer.Option(help="The address to listen on; 127.0.0.1 by default. [env: STALLSCOPE_HOST]")
]
Port = Annotated[int | None, typer.Option(help="The port to listen on; 9828 by default. [env: STALLSCOPE_PORT]")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Dir = Annotated[Path | None, typer.Option("--dir", help="The folder of journals. [env: STALLSCOPE_DIR]")]
StateDir = Annotated[Path | None, typer.Option(help="Where incidents are kept. [env: STALLSCOPE_STATE_DIR]")]
Stall = Annotated[
    float | None, typer.Option(help="The least wait before a stall is suspected. [env: STALLSCOPE_STALL_SECONDS]")
]
Hang = Annotated[
    float | None, typer.Option(help="The least wait before a suspicion is `hung`. [env: STALLSCOPE_HANG_SECONDS]")
]
Token = Annotated[str | None, typer.Option(help="The sidecar's bearer token. [env: STALLSCOPE_TOKEN]")]
Peers = Annotated[
    str | None,
    typer.Option(
        help="The other nodes' sidecars, as HOST:PORT,... A name may have many addresses. [env: STALLSCOPE_PEERS]"
    ),
]
OnHang = Annotated[
    str | None,
    typer.Option(help="`report`, `terminate` (a proved hang) or `terminate-confirmed`. [env: STALLSCOPE_ON_HANG]"),
]
Kills = Annotated[
    int | None, typer.Option(help="How often `terminate` may end one deployment. [env: STALLSCOPE_KILLS_PER_HOUR]")
]
Url = Annotated[str | None, typer.Option(help="Ask this sidecar instead of reading the journals.")]
Only = Annotated[str | None, typer.Option(help="Only this deployment.")]


class SidecarOptions(NamedTuple):
    host: str
    port: int
    settings: Settings


def _sidecar_options(
    host: Host = None,
    port: Port = None,
    folder: Dir = None,
    state_dir: StateDir = None,
    stall_seconds: Stall = None,
    hang_seconds: Hang = None,
    token: Token = None,
    peers: Peers = None,
    on_hang: OnHang = None,
    *,
    kills_per_hour: Kills = None,
) -> SidecarOptions:
    chosen = settings.load(
        host=host,
        port=port,
        dir=folder,
        state_dir=state_dir,
        stall_seconds=stall_seconds,
        hang_seconds=hang_seconds,
        token=token,
        peers=peers,
        on_hang=on_hang,
        kills_per_hour=kills_per_hour,
    )
    with as_usage_error():
        check_for_a_sidecar(chosen)
    return SidecarOptions(chosen.host, chosen.port, chosen)


def with_sidecar_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer has no groups of options, so this spreads the command's parameter `options` into one for each."""
    shared, own = inspect.signature(_sidecar_options).parameters, inspect.signature(command)
    spread = (
        each for name, mine in own.parameters.items() for each in (shared.values() if name == "options" else [mine])
    )
    signature = own.replace(parameters=sorted(spread, key=lambda each: each.kind))

    @functools.wraps(command)
    def with_options(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        options = _sidecar_options(**{name: given.pop(name) for name in shared if name in given})
        command(options=options, **given)

    vars(with_options)["__signature__"] = signature
    with_options.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    return with_options
