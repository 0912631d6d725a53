"""`stallscope doctor`: run it where the sidecar runs, with the sidecar's settings."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from stallscope import reports
from stallscope.evidence import gather, py_spy
from stallscope.evidence.errors import SourceFailed
from stallscope.model.blind_spots import Unseen
from stallscope.model.snapshot import Deployment, Process
from stallscope.peers import discovery
from stallscope.peers.client import PeerClient
from stallscope.probeless import process_trees
from stallscope.rules import coverage
from stallscope.settings import Settings
from stallscope.sources.folder import JournalFolder
from stallscope.watch import canaries
from stallscope.watch.snapshot_reader import SnapshotReader
from stallscope_exporters.report import plain
from stallscope_probe import setting
from stallscope_probe.journal import folder, layout

_LEAST_ROOM = 40 << 20
_MAY_BE_ON_A_PEER = (Unseen.MEMBERS_MISSING, Unseen.NO_WORKER)


class Check(NamedTuple):
    result: Literal["ok", "skip", "FAIL"]
    topic: str
    words: str


def run(settings: Settings) -> bool:
    reader = SnapshotReader(JournalFolder(settings.dir), settings.limits)
    reader.next()
    living = [deployment for deployment in reader.snapshot.deployments if deployment.is_alive]
    processes = [process for deployment in living for process in deployment.processes if process.alive]
    passed = True
    for checks in (
        _folders(settings),
        (Check("FAIL", "journals", problem.text) for problem in reader.snapshot.problems),
        _probes(living, processes, reader, settings),
        _ptrace(processes, settings),
        _rescue(living, settings),
        _canary(settings),
        _nvml(processes),
        _peers(settings),
    ):
        for check in checks:
            print(plain(f"{check.result:<5}{check.topic:<10}{check.words}"), flush=True)
            passed &= check.result != "FAIL"
    return passed


def _folders(settings: Settings) -> Iterator[Check]:
    nearest = _nearest_existing(settings.dir).resolve()
    mounts = (disk for disk in reversed(psutil.disk_partitions(all=True)) if nearest.is_relative_to(disk.mountpoint))
    kind = max(mounts, key=lambda disk: len(disk.mountpoint)).fstype
    problem = None
    if kind not in ("tmpfs", "ramfs"):
        problem = f"is on {kind}. Set STALLSCOPE_DIR to a tmpfs, which stallscope needs to see a GPU's progress."
    elif kind == "tmpfs" and (free := shutil.disk_usage(nearest).free) < _LEAST_ROOM:
        problem = f"has {free >> 20} MB free. Each process needs up to 2 MB; enlarge it."
    yield Check("FAIL" if problem else "ok", "tmpfs", f"{settings.dir} {problem or 'is on a tmpfs with room.'}")
    if os.access(_nearest_existing(settings.state_dir), os.W_OK):
        yield Check("ok", "incidents", f"{settings.state_dir} is writable.")
    else:
        yield Check("FAIL", "incidents", f"{settings.state_dir} is not writable. Set STALLSCOPE_STATE_DIR.")


def _nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def _probes(
    living: Sequence[Deployment], processes: Sequence[Process], reader: SnapshotReader, settings: Settings
) -> Iterator[Check]:
    for deployment in living:
        yield Check("ok", "probe", f"{deployment.name}: {', '.join(process.name for process in deployment.processes)}.")
        gaps = (gap for gap in coverage.gaps(deployment) if not (settings.peers and gap.code in _MAY_BE_ON_A_PEER))
        yield from (Check("FAIL", "probe", f"{deployment.name}: {gap}") for gap in gaps)
        yield from _hot_paths(deployment)
        for patch in reports.patches(deployment):
            if patch.state in ("off", "refused"):
                yield Check("FAIL", "patches", f"{deployment.name}: {patch.id} is {patch.state}: {patch.reason}.")
    pids = {process.pid for process in processes}
    unprobed = [root for root in process_trees.roots() if pids.isdisjoint(m.pid for m in process_trees.members(root))]
    for root in unprobed:
        yield Check(
            "FAIL", "probe", f"The vLLM with PID {root.pid} has no journal here. {_why_no_probe(root, settings)}"
        )
    if not living and not unprobed:
        yield Check("FAIL", "probe", reader.no_probe().text)


def _hot_paths(deployment: Deployment) -> Iterator[Check]:
    """The Python path is only slower, so it fails no check."""
    by_path: dict[tuple[str, str], list[str]] = {}
    for process in deployment.processes:
        by_path.setdefault((process.identity.hot_path, process.identity.hot_path_reason), []).append(process.name)
    for (path, reason), names in by_path.items():
        why = f", since {reason}" if reason else ""
        yield Check(
            "ok", "hot-path", f"{deployment.name}: the probe's recording code is {path} in {', '.join(names)}{why}."
        )


def _why_no_probe(root: psutil.Process, settings: Settings) -> str:
    variables = process_trees.environment(root)
    # /proc shows the variables from before docker/preload.c changed them.
    is_preloaded = os.path.exists(f"/proc/{root.pid}/root/opt/stallscope-probe/preload.so")
    if is_preloaded:
        variables = {name.replace("_DEFAULT_", "_"): value for name, value in variables.items()} | variables
    elif "VLLM_PLUGINS" in variables and "stallscope" not in variables["VLLM_PLUGINS"].split(","):
        return "Its VLLM_PLUGINS leaves out the probe: add `stallscope` to that list."
    if setting("PROBE", variables) == "off":
        return "Its STALLSCOPE_PROBE is off."
    theirs = variables.get("STALLSCOPE_DIR") or layout.DEFAULT_FOLDER
    if variables and folder.resolved(theirs) != str(settings.dir):
        return f"Its STALLSCOPE_DIR is {theirs}, and the sidecar's is {settings.dir}. They must be the same folder."
    if time.time() - root.create_time() < 60:
        return "It has only just started; try again in a minute."
    return "Start it with `stallscope run`, or put `stallscope install-probe`'s folder on its PYTHONPATH."


def _ptrace(processes: Sequence[Process], settings: Settings) -> Iterator[Check]:
    """Both privileges are optional, so the lack of one fails only where a setting needs it."""
    if not processes:
        yield Check("skip", "ptrace", "There is no vLLM process to try py-spy on.")
        return
    pid = next((process.pid for process in processes if process.pid), None)
    apart = "" if pid else " vLLM is in another PID namespace, so the sidecar would also have to run in that one."
    try:
        if pid is None:
            raise SourceFailed("py-spy cannot reach vLLM")
        py_spy.main_stack(pid)
        yield Check("ok", "ptrace", "py-spy reads vLLM's Python stacks.")
        yield _native_frames(pid)
    except SourceFailed as error:
        adds = "SYS_PTRACE would add native frames, and the stack of a rank that is stopped or holds the GIL."
        yield Check("skip", "ptrace", f"{error}, so stacks come from the probe. {adds}{apart}")
    if settings.on_hang == "report" and _may_signal(pid):
        words = "STALLSCOPE_ON_HANG is `report` here, so nothing is killed. A kill would need no further privileges."
        yield Check("ok", "terminate", words)
    elif _may_signal(pid):
        yield Check("ok", "terminate", "The sidecar is allowed to kill vLLM.")
    else:
        adds = "For STALLSCOPE_ON_HANG, run it with vLLM's UID or give it the capability KILL."
        yield Check(
            "skip" if settings.on_hang == "report" else "FAIL",
            "terminate",
            f"The sidecar is not allowed to kill vLLM. {adds}{apart}",
        )


def _native_frames(pid: int) -> Check:
    """They are not tried, since that would pause a rank that serves."""
    with contextlib.suppress(OSError):
        if os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid"):
            return Check("ok", "native", "The sidecar is in vLLM's PID namespace, so py-spy can add native frames.")
    advice = "With Compose, give both services `pid: host`, as privileges.yaml does."
    return Check("skip", "native", f"py-spy reads no native frames from outside vLLM's PID namespace. {advice}")


def _may_signal(pid: int | None) -> bool:
    with contextlib.suppress(OSError):
        if pid:
            os.kill(pid, 0)
            return True
    return False


def _rescue(living: Sequence[Deployment], settings: Settings) -> Iterator[Check]:
    """The API servers say whether they hold the sidecar's order, so this holds whatever doctor's settings are."""
    for deployment in living:
        states = [server.identity.rescue for server in deployment.api_servers if server.identity.rescue]
        if deployment.takes_orders:
            routes = " It can move requests away from one hung replica." * all(state.routes for state in states)
            yield Check("ok", "rescue", f"{deployment.name}: rescue is armed.{routes}")
        elif deployment.has_yet_to_serve and (states or settings.on_hang == "rescue"):
            yield Check("skip", "rescue", f"{deployment.name} is still starting. Try again once it serves.")
        elif states:
            advice = "Run the sidecar with STALLSCOPE_ON_HANG=rescue, as root or as vLLM's user."
            yield Check("FAIL", "rescue", f"{deployment.name}: rescue is not armed by any sidecar. {advice}")
        elif settings.on_hang == "rescue":
            advice = "Set STALLSCOPE_ON_HANG=rescue for vLLM too, and use its Python API server."
            yield Check("FAIL", "rescue", f"{deployment.name}: rescue is not armed in vLLM. {advice}")


def _canary(settings: Settings) -> Iterator[Check]:
    if settings.canary_url:
        problem = canaries.obstacle(settings.canary_url, settings.canary_token)
        words = (
            f"A canary request would fail: {problem}." if problem else "vLLM accepts the canary's address and token."
        )
        yield Check("FAIL" if problem else "ok", "canary", words)
    elif settings.on_hang in ("terminate-confirmed", "rescue"):
        yield Check("FAIL", "canary", f"{settings.on_hang} needs STALLSCOPE_CANARY_URL. Set it to vLLM's address.")


def _nvml(processes: Sequence[Process]) -> Iterator[Check]:
    found = gather.gpus(processes)
    yield from (Check("FAIL", "NVML", problem.text) for problem in found.problems)
    if found.processes and not found.problems:
        yield Check("ok", "NVML", "NVML can read each rank's GPU.")
    elif not found.problems:
        yield Check("skip", "NVML", "No rank that stallscope sees uses a GPU.")


def _peers(settings: Settings) -> Iterator[Check]:
    if not settings.peers:
        yield Check("skip", "peers", "No peers are configured, which is right for a single node.")
    for name in discovery.parse(settings.peers):
        try:
            addresses = sorted(discovery.resolve(name))
        except (OSError, UnicodeError):
            yield Check("FAIL", "peers", f"{name.host} does not resolve. Check --peers.")
            continue
        for client in (PeerClient(address, settings.token) for address in addresses):
            client.refresh()
            yield Check("FAIL" if client.failure else "ok", "peers", f"{client.name} {client.failure or 'answers'}.")
