"""The status of each DP replica. Those that share no group are judged each by itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stallscope.model.finding import Finding, Status
from stallscope.model.links import linked
from stallscope.rules import serving
from stallscope.rules.context import RuleContext
from stallscope.rules.earlier import is_proof
from stallscope.rules.status import status_of
from stallscope.rules.verdicts import findings_of


class State(NamedTuple):
    status: Status
    is_ready: bool


def states(context: RuleContext, findings: Sequence[Finding], whole: State) -> Mapping[int, State]:
    deployment = context.now
    found = dict.fromkeys(sorted({process.identity.replica for process in deployment.core}), whole)
    # vLLM ends every replica after one has crashed.
    if not findings or len(found) < 2 or whole.status is Status.CRASHED or context.period:
        return found
    parts = linked(deployment.core)
    if len(parts) != len(found):
        return found
    front_ends = [process for process in deployment.processes if not process.is_worker and not process.is_engine]
    for part in parts:
        own = replace(context, now=replace(deployment, processes=(*part, *front_ends)))
        proofs = [each for each in findings if is_proof(each) and not own.now.by_name.keys().isdisjoint(each.culprits)]
        present = [each for each in findings_of(own) if not (proofs and is_proof(each))]
        status = status_of(own, [*proofs, *present])
        found[part[0].identity.replica] = State(status, serving.is_ready(own, [*proofs, *present], status))
    return found
