"""`stallscope drill`: finds the sidecar, runs the drill, and prints its result."""

import json
import shlex
import sys
import time
from collections.abc import Callable
from typing import Annotated

import typer

from stallscope import settings
from stallscope.cli.options import Json, Token
from stallscope.model.diagnosis import DeploymentReport, Diagnosis
from stallscope.model.errors import InputError, SidecarError
from stallscope.settings import Settings
from stallscope_exporters import report


def drill(
    url: Annotated[str, typer.Argument(help="The address of a staging server, such as http://127.0.0.1:8000.")],
    sidecar: Annotated[str | None, typer.Option(help="The sidecar that watches it. By default, this node's.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the lengths and the mixes.")] = 0,
    shape: Annotated[str | None, typer.Option(help="Send only this shape.")] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="SHAPE", help="Leave it out, also of the mixes.")] = None,
    bundle: Annotated[
        str | None, typer.Option("--like", metavar="BUNDLE", help="Rebuild only the step at fault of this incident.")
    ] = None,
    request: Annotated[
        list[str] | None, typer.Option(help="Rebuild only a step with these requests, as a bug report gives them.")
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="Go on mixing shapes for this long.")] = None,
    quiet_seconds: Annotated[float, typer.Option(help="How long the server must have been idle.")] = 10,
    api_key: Annotated[str | None, typer.Option(envvar="VLLM_API_KEY", help="vLLM's API key.")] = None,
    deployment: Annotated[str | None, typer.Option(help="Its name, if the sidecar watches several.")] = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Try to hang a staging server. Exits with 0 (nothing found), 1 (found), 2 (refused) or 3 (cannot tell)."""
    from pydantic import TypeAdapter

    from stallscope.drill import like, run
    from stallscope.drill.result import DrillResult
    from stallscope.drill.server import Server

    if bundle is not None and request:
        raise InputError("give --like or --request, not both.")
    cause, requests = None, [like.parse(option) for option in request or ()]
    if bundle is not None:
        from stallscope.probeless import explain

        cause, requests = like.cause_of(explain.of_files([bundle]))
    plan = run.Plan(
        seed=seed,
        shape=shape,
        skip=skip or (),
        requests=requests,
        cause=cause,
        seconds=seconds,
        quiet_seconds=quiet_seconds,
    )
    chosen, server, began = settings.load(token=token), Server(url, api_key), time.monotonic()
    of_node = _sidecar(sidecar, chosen)

    def diagnose() -> Diagnosis:
        return of_node() if deployment is None else of_node().only(deployment)

    def has_its_port(_: Diagnosis, candidate: DeploymentReport) -> bool:
        return candidate.name.endswith(f"-{server.port}")

    def command(found_in: str) -> str:
        words = ["stallscope", "drill", server.url]
        words += ["--sidecar", sidecar] if sidecar else []
        words += ["--deployment", deployment] if deployment else []
        words += (word for name in skip or () if found_in.startswith("mix-") for word in ("--skip", name))
        words += (word for request in requests for word in ("--request", request.as_option()))
        return shlex.join(words if requests else [*words, "--shape", found_in, "--seed", str(seed)])

    def progress(text: str) -> None:
        print(report.plain(f"[{time.monotonic() - began:3.0f} s] {text}"), file=sys.stderr, flush=True)

    result = run.run(server, diagnose, has_its_port, plan, command=command, progress=progress)
    print(json.dumps(TypeAdapter(DrillResult).dump_python(result, mode="json"), indent=2) if as_json else f"\n{result}")
    raise typer.Exit(1 if result.found else 3 if result.cannot_tell else 0)


def _sidecar(address: str | None, chosen: Settings) -> Callable[[], Diagnosis]:
    """This node's answers on its local socket, whatever its port and token. One in a container has only its port."""
    from stallscope.client import Client
    from stallscope.drill.oracle import CannotTell, joined
    from stallscope.watch import local_socket, once

    if address is not None:
        return Client(address, chosen.token).diagnose

    if joined(local_socket.ask_all(chosen.dir)):
        # `stallscope run` ends with a vLLM that crashes. The journals then complete the finding.
        return lambda: joined(local_socket.ask_all(chosen.dir)) or once.diagnose(chosen.dir, chosen.limits)
    on_its_port = Client(f"http://127.0.0.1:{chosen.port}", chosen.token)
    try:
        on_its_port.diagnose()
    except SidecarError as error:
        problem = f"no sidecar of this node answers: {error}"
    else:
        return on_its_port.diagnose

    def without_a_sidecar() -> Diagnosis:
        raise CannotTell(f"{problem} Start vLLM under `stallscope run`, or give its sidecar's address with --sidecar.")

    return without_a_sidecar
