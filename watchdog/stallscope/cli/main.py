"""The commands. Each imports what it needs, so that none waits for the others' libraries."""

import io
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stallscope import __version__, settings
from stallscope.cli.drill import drill
from stallscope.cli.options import (
    Dir,
    Json,
    OnHang,
    Only,
    Peers,
    SeveralIgnored,
    Stall,
    StateDir,
    Token,
    Url,
    with_sidecar_options,
)
from stallscope.model.diagnosis import DIAGNOSIS, Diagnosis
from stallscope.model.errors import InputError, StallscopeError
from stallscope.model.finding import Status
from stallscope.settings import Settings
from stallscope_exporters import bug_report, report
from stallscope_exporters.report import plain


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A command refuses by raising a StallscopeError, which is printed here."""
        try:
            return super().invoke(ctx)
        except StallscopeError as error:
            print(f"stallscope: {error}", file=sys.stderr)
            raise typer.Exit(2) from None


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stallscope {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A watchdog for vLLM. It detects a hang, and tells you which rank caused it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names come from anywhere, and the locale may be ASCII


@app.command(context_settings={"allow_interspersed_args": False})
@with_sidecar_options
def run(
    command: Annotated[
        list[str], typer.Argument(help="The command that starts vLLM, such as `vllm serve MODEL -tp 2`.")
    ],
    options: Settings,
) -> None:
    """Start vLLM with the probe, and a sidecar beside it."""
    from stallscope.cli.run import run

    raise typer.Exit(run(command, options))


@app.command()
@with_sidecar_options
def serve(
    options: Settings,
    attach: Annotated[
        bool, typer.Option("--attach", help="Also watch vLLMs that have no probe, by sampling their stacks.")
    ] = False,
    autostarted: Annotated[bool, typer.Option("--autostarted", hidden=True)] = False,
) -> None:
    """Run only the sidecar, for a vLLM that is started separately."""
    from stallscope.cli import serving

    serving.run_alone(options, attach=attach, is_autostarted=autostarted)


@app.command()
def install_probe(
    folder: Annotated[Path, typer.Argument(help="Where to write the probe. The folder is created if it is missing.")],
    with_sidecar: Annotated[
        bool, typer.Option("--with-sidecar", help="Also copy the sidecar, for STALLSCOPE_AUTOSTART.")
    ] = False,
) -> None:
    """Copy the probe into a folder for vLLM's PYTHONPATH."""
    from stallscope.cli import probe_folder

    try:
        probe_folder.write(folder)
        if with_sidecar:
            from stallscope.cli import sidecar_folder

            sidecar_folder.write(folder)
    except OSError as error:
        reason = error.strerror or "a file could not be copied"
        raise InputError(
            f"cannot write the probe to {folder} ({reason}). Choose a writable folder with room."
        ) from None
    print(f"The probe is in {folder.absolute()}. Start vLLM with that folder on its PYTHONPATH.")


@app.command()
def diagnose(
    url: Url = None,
    pid: Annotated[
        int | None, typer.Option(min=1, max=1 << 22, help="Diagnose a vLLM without the probe, by any of its PIDs.")
    ] = None,
    as_json: Json = False,
    deployment: Only = None,
    folder: Dir = None,
    state_dir: StateDir = None,
    stall_seconds: Stall = None,
    token: Token = None,
) -> None:
    """Diagnose a running vLLM once, and print the report.

    The exit status is 0 if nothing is wrong, 1 for a finding, 2 for bad usage, and 3 if stallscope cannot tell.
    """
    chosen = settings.load(dir=folder, state_dir=state_dir, stall_seconds=stall_seconds, token=token)
    if url is not None and pid is not None:
        raise InputError("give --url or --pid, not both.")
    if pid is not None:
        from stallscope.probeless.sampling import of_process

        diagnosis = of_process(pid, chosen.limits)
    elif url is not None:
        from stallscope.client import Client

        diagnosis = Client(url, chosen.token).diagnose()
    else:
        from stallscope.watch import once

        diagnosis = once.diagnose(chosen.dir, chosen.limits, chosen.state_dir, asks_sidecars=stall_seconds is None)
    _conclude(diagnosis.only(deployment), as_json)


@app.command()
def explain(
    files: Annotated[
        list[str], typer.Argument(help="Logs, stack dumps, a bundle or an incident's id; - is standard input.")
    ],
    as_json: Json = False,
    as_bug_report: Annotated[
        bool, typer.Option("--bug-report", help="Print a bug report for vLLM, in Markdown.")
    ] = False,
    state_dir: StateDir = None,
) -> None:
    """Diagnose a past hang from logs, dumps or a stored incident.

    The exit status is 0 if nothing is wrong, 1 for a finding, 2 for bad usage, and 3 if stallscope cannot tell.
    """
    from rich import console, progress

    from stallscope.probeless.explain import of_files

    if as_json and as_bug_report:
        raise InputError("give --json or --bug-report, not both.")
    files = [_stored_incident(name, state_dir) or name for name in files]
    terminal = console.Console(stderr=True)
    with progress.Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as bars:
        diagnosis = of_files(files, lambda _, size: partial(bars.advance, bars.add_task("Reading", total=size)), plain)
    _conclude(diagnosis, as_json, bug_report.markdown if as_bug_report else report.text)


@app.command()
def history(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            help="Where to read incidents: state folders, bundles, folders of bundles, bucket URLs or sidecar URLs. "
            "The default is this node's state folder."
        ),
    ] = None,
    as_json: Json = False,
    state_dir: StateDir = None,
    token: Token = None,
) -> None:
    """Group stored incidents by their cause.

    The exit status is 0, or 2 if a source cannot be read.
    """
    from stallscope.cli import history

    raise typer.Exit(history.run(sources or (), settings.load(state_dir=state_dir, token=token), as_json=as_json))


@app.command(cls=SeveralIgnored, context_settings={"allow_interspersed_args": False})
def check(
    command: Annotated[
        list[str],
        typer.Argument(
            help="The launch command, such as `vllm serve MODEL -tp 2`. You can also give a script or manifest, or "
            "- for standard input."
        ),
    ],
    vllm: Annotated[
        str | None, typer.Option(help="The vLLM version. The default is the one that the command would run.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Known bugs that should not affect the exit status.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the known hang bugs that affect a launch command.

    The exit status is 0 if there is none or all are patched, 1 if the launch is exposed to one, 2 for bad usage, and
    3 if stallscope cannot tell.
    """
    from stallscope.cli import check

    raise typer.Exit(check.run(command, vllm, ignore or (), as_json=as_json))


app.command()(drill)


@app.command()
def doctor(
    folder: Dir = None, state_dir: StateDir = None, token: Token = None, peers: Peers = None, on_hang: OnHang = None
) -> None:
    """Check this node's set-up, and say what to change.

    Run it where the sidecar runs, with the sidecar's settings. The exit status is 1 if a check fails.
    """
    from stallscope.cli import doctor

    chosen = settings.load(dir=folder, state_dir=state_dir, token=token, peers=peers, on_hang=on_hang)
    raise typer.Exit(0 if doctor.run(chosen) else 1)


@app.command()
def demo(
    scenario: Annotated[
        str, typer.Argument(help="The hang to stage: skipped-all-reduce, medusa, eagle or empty-step.")
    ] = "skipped-all-reduce",
    as_json: Json = False,
    stay: Annotated[
        bool, typer.Option("--stay", help="Keep serving and hanging, for a sidecar that you run yourself.")
    ] = False,
) -> None:
    """Stage a hang in a miniature engine, and diagnose it.

    It needs torch, but no vLLM and no GPU.
    """
    from stallscope.cli import demo

    if stay:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        demo.stay(scenario, settings.load().dir)
    diagnosis, caught = demo.run_demo(scenario)
    _show(diagnosis, as_json)
    raise typer.Exit(0 if caught else 1)


@app.command()
def selftest(as_json: Json = False) -> None:
    """Test the probe on this machine's GPUs.

    Run it in vLLM's environment. Without a GPU it uses gloo. The exit status is 1 if a check fails.
    """
    from stallscope.cli import selftest

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    raise typer.Exit(0 if selftest.run(as_json=as_json) else 1)


@app.command()
def patches(as_json: Json = False, folder: Dir = None) -> None:
    """List the bundled patches for vLLM's known bugs.

    It shows the releases and configs that each patch applies to, and the patch's state on this node.
    """
    from stallscope.cli import check

    print(check.patches(settings.load(dir=folder), as_json=as_json))


@app.command()
def top(url: Url = None, deployment: Only = None, folder: Dir = None, token: Token = None) -> None:
    """Show a live table of ranks."""
    from stallscope.cli import top
    from stallscope.client import Client
    from stallscope.sources.folder import JournalFolder
    from stallscope.watch import once
    from stallscope.watch.snapshot_reader import SnapshotReader

    chosen = settings.load(dir=folder, token=token)
    reader = SnapshotReader(JournalFolder(chosen.dir), chosen.limits)

    def read() -> Diagnosis:
        diagnosis = Client(url, chosen.token).diagnose() if url else once.from_journals(reader, evidence=False)
        return diagnosis.only(deployment)

    top.show(read)


def _stored_incident(name: str, state_dir: Path | None) -> str | None:
    """The folder of the incident with this id. None if the name is not an id, or is a file's."""
    if not re.fullmatch(r"\d{8}T\d{6}Z-[0-9a-f]{6}", name) or os.path.exists(name):
        return None
    folder = settings.load(state_dir=state_dir).state_dir / "incidents" / name
    if not os.path.exists(folder):
        advice = "Give the sidecar's state folder with --state-dir, or give the incident's bundle."
        raise InputError(f"cannot find the incident {name} in {folder.parent}. {advice}")
    return str(folder)


def _show(diagnosis: Diagnosis, as_json: bool, as_text: Callable[[Diagnosis], str] = report.text) -> None:
    print(
        json.dumps(DIAGNOSIS.dump_python(diagnosis, mode="json"), indent=2) if as_json else as_text(diagnosis).rstrip()
    )


def _conclude(diagnosis: Diagnosis, as_json: bool, as_text: Callable[[Diagnosis], str] = report.text) -> None:
    _show(diagnosis, as_json, as_text)
    raise typer.Exit(1 if diagnosis.findings else 3 if diagnosis.status is Status.UNKNOWN else 0)
