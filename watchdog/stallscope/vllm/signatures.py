"""Holds a finding against the signatures in `stallscope_probe.bugs`."""

from collections.abc import Mapping

from stallscope.model.finding import Divergence, Finding, Side, in_order
from stallscope.model.snapshot import UNNUMBERED, Config, Deployment, Process, Stack
from stallscope.vllm import exposure
from stallscope_probe.bugs import facts
from stallscope_probe.bugs.entry import AtDivergence, Bug, Exposure, InFinding, SidePattern, Sign
from stallscope_probe.hooks.vllm import releases


def culprits(
    bug: Bug,
    finding: Finding,
    deployment: Deployment,
    config: Config | None = None,
    stacks: Mapping[str, Stack] | None = None,
) -> tuple[str, ...] | None:
    """Whom the bug blames, or None if the finding fits none of its signatures."""
    config = config or exposure.config_of(deployment)
    if finding.divergence and (blamed := at_divergence(bug, finding.divergence, config)):
        return in_order(blamed)
    of_release = bug.exposure(deployment.identity.versions.get("vllm"), config.get("runner"))
    # Where the release is not known, the V0 engine is enough for a bug of V0 that no release fixed.
    is_of_v0 = config.get("runner") == "v0" and not bug.fixed_in and all(span.runner == "v0" for span in bug.spans)
    if not (of_release is Exposure.AFFECTED or (of_release is Exposure.UNKNOWN and is_of_v0)) or not bug.fits(config):
        return None
    for signature in bug.signatures:
        if not isinstance(signature, InFinding) or finding.verdict not in signature.verdicts:
            continue
        blamed_ones = [deployment.by_name[name] for name in finding.culprits if name in deployment.by_name]
        fitting = [process for process in blamed_ones if _is_like(process, signature)]
        if signature.shows and not _shows(signature.shows, fitting, deployment, config):
            continue
        if signature.in_stack and not any(_is_in(each, signature.in_stack, stacks or {}) for each in deployment.core):
            continue
        if fitting or not (signature.role or signature.error or signature.waits):
            return tuple(process.name for process in fitting)
    return None


def _shows(sign: Sign, blamed: list[Process], deployment: Deployment, config: Config) -> bool:
    workers = [process for process in deployment.core if process.is_worker]
    match sign:
        case Sign.UNREAD_MESSAGE:
            return any(_sleeps_on_a_message(process, deployment) for process in blamed)
        case Sign.UNREPORTED_ERROR:  # with a KV connector every rank replies, and so it does to any other RPC
            in_steps = (each for each in blamed if each.alive and each.mark("raise") and _was_in_a_step(each))
            ranks = [each.identity.rank for each in in_steps if config.get("kv_connector", "none") == "none"]
            return bool(ranks) and not any(rank is None or facts.is_output_rank(rank, config) for rank in ranks)
        case Sign.DUMMY_STEP_BESIDE_TASK:
            in_dummy = (each for each in workers if each.wait and each.busy and not each.task_since and each.steps)
            return any(each.task_since for each in workers) and any(each.steps[-1].kind == "dummy" for each in in_dummy)
        case Sign.NOTHING_RUNS:
            return any(each.backlog.starved_since is not None and not each.backlog.remote_kv for each in blamed)
        case Sign.ONLY_PREEMPTS:
            return any(process.backlog.thrashing_since is not None for process in blamed)
        case Sign.DRIVER_ALONE_IN_GATHER:
            last = {worker.name: side.operations[-1] for worker in workers for side in worker.groups if side.operations}
            return list(last) == ["rank0"] and last["rank0"].call.kind == "gather"


def _sleeps_on_a_message(process: Process, deployment: Deployment) -> bool:
    """A stopped process leaves its messages unread too."""
    wait = process.wait
    writers = (end for process in deployment.core for end in process.channels if end.writes)
    is_written = wait is not None and any(end.id == wait.target and end.passed >= wait.number > 0 for end in writers)
    return (
        is_written and process.observed is None and not process.is_stopped and process.heartbeat > process.progress + 2
    )


def _was_in_a_step(process: Process) -> bool:
    if process.observed:
        return any(frame.function in releases.STEP_RPCS for frame in process.observed.stack)
    return process.phase == "serving" and process.rpc in releases.STEP_RPCS


def _is_in(process: Process, parts: tuple[str, ...], stacks: Mapping[str, Stack]) -> bool:
    """Until its stack is taken, the call site of the operation that it waits in stands for it."""
    operation = process.wait and process.operation_of(process.wait)
    frames = list(operation.call.site if operation else ())
    frames += (*stacks.get(process.name, ()), *(process.observed.stack if process.observed else ()))
    return all(any(part in frame.function or part in frame.file for frame in frames) for part in parts)


def at_divergence(bug: Bug, divergence: Divergence, config: Config) -> list[str]:
    """The culprits, or nothing."""
    for signature in bug.signatures:
        if not isinstance(signature, AtDivergence) or divergence.group not in (signature.groups or [divergence.group]):
            continue
        if signature.from_stacks and not (divergence.number == UNNUMBERED and bug.fits(config)):
            continue
        if signature.needs_config and not bug.fits(config):
            continue
        some = [side for side in divergence.sides if _fits(side, signature.some, config)]
        rest = [side for side in divergence.sides if side not in some]
        pattern = signature.rest
        if some and (rest and all(_fits(side, pattern, config) for side in rest) if pattern else not rest):
            return [name for side in (rest if signature.blames_rest else some) for name in side.processes]
    return []


def _is_like(process: Process, signature: InFinding) -> bool:
    raised, wait = process.mark("raise"), process.wait or process.broken_wait
    return (
        signature.role in (None, *process.identity.roles)
        and signature.error in (None, raised and raised.error)
        and signature.waits in (None, wait and wait.kind.value)
    )


def _fits(side: Side, pattern: SidePattern, config: Config) -> bool:
    asks = any("has_unfinished" in frame.function for frame in side.call_site)
    wanted_and_found = (
        (pattern.kinds, side.kind in pattern.kinds),
        (pattern.called_from, _called_from(side, pattern.called_from)),
        (pattern.has, all(getattr(side, name) == value for name, value in pattern.has.items())),
        (pattern.is_drafting, side.draft_pass or _called_from(side, "/spec_decode/")),
        (pattern.has_left_step, side.opens_step or side.operation is None or asks),
        (pattern.asks_if_unfinished, asks),
        (pattern.skipped_drafter_near_limit, side.previous_undrafted_length and _is_near_limit(side, config)),
    )
    return all(found for wanted, found in wanted_and_found if wanted)


def _called_from(side: Side, fragment: str) -> bool:
    return any(fragment in "/".join(("", *frame.file.split("/")[-2:])) for frame in side.call_site)


def _is_near_limit(side: Side, config: Config) -> bool:
    """Under async scheduling a request's length is known only to within one step's drafts."""
    limit = int(config.get("draft_max_model_len") or config.get("max_model_len") or 0)
    return side.previous_undrafted_length + 2 * int(config.get("spec_tokens", 1)) > limit
