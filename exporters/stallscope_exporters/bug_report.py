"""A bug report in Markdown, with the headings of vLLM's issue template. It is meant to be public.

It is built from the fields that are named here, and from nothing else. In particular it never reads a deployment's
name, a process id, a GPU's UUID, a line of a log, or the text of a blind spot, a canary or NCCL's RAS. The few values
that may still hold a host name or a request's id, such as a summary or a file's name, go through `_Redactor`.
"""

import html
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from stallscope import __version__
from stallscope.model.diagnosis import DeploymentReport, Diagnosis, Incident, ProcessReport
from stallscope.model.finding import Finding
from stallscope.model.scheduled_request import ScheduledRequest
from stallscope.model.snapshot import Frame, StalledRequest
from stallscope_exporters import report

_VERSIONS = {"vllm": "vLLM", "torch": "PyTorch", "cuda": "CUDA", "hip": "ROCm", "nccl": "NCCL", "python": "Python"}
_SCHEDULED = {"total_num_scheduled_tokens": "tokens", "num_requests": "requests"}
# GitHub refuses an issue of more than 65,536 characters.
_MAX_STACKS, _MAX_FRAMES, _MAX_ROWS, _MAX_NAMES, _MAX_LINE = 6, 25, 24, 8, 200
_MAX_COMMAND = 8000


class _Redactor:
    """Replaces the host names and request ids that the diagnosis knows of."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        private = {request.id: "REQUEST" for finding in diagnosis.findings for request in finding.requests}
        for process in diagnosis.processes:
            for host in filter(None, (process.host, process.node, process.peer and process.peer.rsplit(":", 1)[0])):
                private |= dict.fromkeys((host, re.sub(r"\.[a-zA-Z].*", "", host)), "HOST")
        # A host that is called `vllm`, or a request that a script numbered 0, gives nothing away.
        telling = [name for name in private if not re.fullmatch(r"\d{0,3}|vllm", name)]
        self._private = {name.lower(): private[name] for name in telling}
        names = "|".join(map(re.escape, sorted(telling, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(rf"(?<![a-z\d])(?:{names})(?![a-z\d])", re.IGNORECASE)

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._private.get(found[0].lower(), "REDACTED"), text)

    def frame(self, frame: Frame) -> str:
        """A path is shown from its package on. Any other file is shown without its folders."""
        package = re.search(
            r".*/(?:site-packages|dist-packages|python3\.\d+)/(.+)|.*/(vllm/[a-z\d_/]+\.py)$", frame.file
        )
        file = package[1] or package[2] if package else frame.file.rpartition("/")[2]
        return self(f"{frame.function} ({file}:{frame.line})")[:_MAX_LINE]


def markdown(whole: Diagnosis) -> str:
    """The report on the diagnosis's first deployment, which is the worst."""
    if not whole.deployments:
        return "stallscope sees no such vLLM deployment, so there is nothing to report.\n"
    deployment, redact = whole.deployments[0], _Redactor(whole)
    diagnosis = whole.only(deployment.name)
    blocks = (
        "### Your current environment",
        _fenced(map(redact, _environment(deployment, diagnosis))),
        "### 🐛 Describe the bug",
        *_causes(diagnosis, redact),
        *_launch(deployment, redact),
        *_reproduction(diagnosis),
        *_folded("Processes", map(redact, _processes(diagnosis.processes, is_probed=_is_probed(diagnosis)))),
        *_stacks(diagnosis, redact),
        f"This report was written by stallscope {__version__}, a watchdog that compares the ranks' collectives. "
        "It leaves out secrets, request ids and host names.",
    )
    return "\n\n".join(blocks) + "\n"


def _environment(deployment: DeploymentReport, diagnosis: Diagnosis) -> Iterator[str]:
    versions, setup = deployment.versions, deployment.setup
    workers = [process for process in diagnosis.processes if "worker" in process.roles]
    gpus = Counter(worker.gpu_name for worker in workers if worker.gpu_name)
    no_gpu = "none (CPU)" if deployment.config.get("device") == "cpu" else None
    facts = {
        "Model": setup and setup.model and setup.model + f" ({setup.architecture})" * bool(setup.architecture),
        **{title: versions.get(name) for name, title in _VERSIONS.items() if name in versions or name == "vllm"},
        "GPUs": ", ".join(f"{count} x {name}" for name, count in gpus.items()) or no_gpu,
        "Ranks": workers and f"{len(workers)} on {len({worker.host for worker in workers})} host(s)",
        "Model runner": deployment.runner,
    }
    yield from (f"{title}: {value or 'not recorded'}" for title, value in facts.items())
    if applied := [patch.id for patch in diagnosis.patches if patch.state == "applied"]:
        yield f"Patches that stallscope applied to vLLM: {', '.join(applied)}"
    if deployment.config:
        yield "Resolved config:"
        yield from (f"    {name}: {value}" for name, value in deployment.config.items() if _is_plain(value))
    if setup and setup.variables:
        yield "Variables:"
        yield from (f"    {name}={value}" for name, value in setup.variables.items())


def _is_probed(diagnosis: Diagnosis) -> bool:
    """Only the probe counts steps."""
    return any(process.steps for process in diagnosis.processes)


def _is_plain(value: object) -> bool:
    return re.fullmatch(r"[\w+-]{1,60}", str(value)) is not None


def _causes(diagnosis: Diagnosis, redact: _Redactor) -> Iterator[str]:
    if not diagnosis.findings:
        yield f"stallscope has no finding. The status is `{diagnosis.status}`."
        return
    cause, *later = diagnosis.findings
    # Without the probe, a summary may quote an error from the log. With it, a summary is in stallscope's own words.
    is_probed = _is_probed(diagnosis)
    yield f"vLLM is `{diagnosis.status}`. The cause is `{cause.verdict}` ({cause.confidence})."
    if is_probed:
        yield _escaped(redact(cause.summary))
    facts = {
        "Culprits": _escaped(redact(_names(cause.culprits))) or "not known",
        "Waiting": _escaped(redact(_names(cause.waiting))),
        "Errors": not is_probed and ", ".join(dict.fromkeys(re.findall(r"\b[A-Z][a-zA-Z]*Error\b", cause.summary))),
        "Known bug": cause.known_bug
        and f"`{cause.known_bug}` {cause.known_bug_details.link if cause.known_bug_details else ''}",
        "Also found": ", ".join(dict.fromkeys(f"`{finding.verdict}`" for finding in later)),
        "Fingerprint": cause.fingerprint and f"`{cause.fingerprint}`",
    }
    yield "\n".join(f"- {title}: {value}" for title, value in facts.items() if value)
    if details := list(_details(cause, redact)):
        yield _fenced(details)


def _details(cause: Finding, redact: _Redactor) -> Iterator[str]:
    stalled = (request.state for request in cause.requests if isinstance(request, StalledRequest))
    for state, count in Counter(stalled).items():
        yield f"{count} request(s) in the state {state}"
    if cause.divergence is None:
        return
    if departure := cause.divergence.departure:
        yield f"In step {departure.step}, the culprit {departure.change} this {departure.kind}:"
        yield from (f"    {redact.frame(frame)}" for frame in departure.call_site)
    for side in cause.divergence.sides[:_MAX_STACKS]:
        yield redact(f"{_names(side.processes)}: {side.operation or 'does not issue the collective'}")
        yield from (f"    {redact.frame(frame)}" for frame in side.call_site)


def _launch(deployment: DeploymentReport, redact: _Redactor) -> Iterator[str]:
    if deployment.setup and deployment.setup.command:
        yield "vLLM was started with this command. Values that could be private read `REDACTED`."
        yield _fenced([redact(shlex.join(deployment.setup.command))], "sh")
    else:
        yield "The launch command was not recorded."


def _reproduction(diagnosis: Diagnosis) -> Iterator[str]:
    listed = (request for cause in diagnosis.findings[:1] for request in cause.requests)
    options = [f"  --request {request.as_option()}" for request in listed if isinstance(request, ScheduledRequest)]
    if not options:
        return
    fitting = sum(size <= _MAX_COMMAND for size in itertools.accumulate(map(len, options)))
    yield (
        "This command rebuilds the step at fault with made-up tokens, from the lengths and sampling parameters of its "
        f"requests{f' (the first {fitting} of {len(options)})' * (fitting < len(options))}. "
        "Start vLLM under `stallscope run --` first."
    )
    *continued, last = ["stallscope drill http://127.0.0.1:8000", *options[:fitting]]
    yield _fenced([*(f"{line} \\" for line in continued), last], "sh")


def _processes(processes: Sequence[ProcessReport], *, is_probed: bool) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for process in processes:
        scheduled = process.scheduler_output or {}
        batch = {title: scheduled[key] for key, title in _SCHEDULED.items() if isinstance(scheduled.get(key), int)}
        counters = {"steps": process.steps, "collectives": process.collectives, "batch": batch}
        facts = [process.activity if is_probed else "alive" if process.alive else "has exited"]
        facts += (f"{title}: {report.counts(values)}" for title, values in counters.items() if any(values.values()))
        facts += report.gpu_faults(process.gpu) if process.gpu else ()
        alike.setdefault("; ".join(facts), []).append(process.name)
    yield from (f"{_names(names)}: {facts}"[: 2 * _MAX_LINE] for facts, names in list(alike.items())[:_MAX_ROWS])
    if len(alike) > _MAX_ROWS:
        yield f"... and {len(alike) - _MAX_ROWS} more kinds of process"


def _stacks(diagnosis: Diagnosis, redact: _Redactor) -> Iterator[str]:
    culprits = {name for cause in diagnosis.findings[:1] for name in cause.culprits}
    # A divergence may be proved many steps before it hangs, and the hang then has stacks of its own.
    later = [event.stack_groups for event in diagnosis.events if event.stack_groups]
    groups = sorted(
        later[-1] if later else diagnosis.stack_groups, key=lambda group: culprits.isdisjoint(group.processes)
    )
    stacks = [(f"Stack of {_names(group.processes)}", group.stack) for group in groups[:_MAX_STACKS]]
    first = next((process for process in diagnosis.processes if process.name in culprits), None)
    if first and first.tasks:
        stacks += (
            (f"{task.count} asyncio task(s) of {first.name}", task.stack) for task in first.tasks[: _MAX_STACKS // 2]
        )
    for title, stack in stacks:
        left_out = [f"... and {len(stack) - _MAX_FRAMES} outer frames"] * (len(stack) > _MAX_FRAMES)
        yield from _folded(
            f"{redact(title)}, innermost frame first", [*map(redact.frame, stack[:_MAX_FRAMES]), *left_out]
        )


def _names(names: Sequence[str]) -> str:
    return ", ".join(names[:_MAX_NAMES]) + f" and {len(names) - _MAX_NAMES} others" * (len(names) > _MAX_NAMES)


def _folded(title: str, lines: Iterable[str]) -> Iterator[str]:
    if listed := list(lines):
        yield f"<details>\n<summary>{html.escape(report.plain(title))}</summary>\n\n{_fenced(listed)}\n\n</details>"


def _fenced(lines: Iterable[str], language: str = "text") -> str:
    listing = "\n".join(map(report.plain, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", listing))])
    return f"{fence}{language}\n{listing}\n{fence}"


def _escaped(line: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~!@])", r"\\\1", report.plain(line))


def for_a_bundle(incident: Incident) -> dict[str, str]:
    return {"report.txt": report.text(incident.with_events), "report.md": markdown(incident.with_events)}
