"""Operation n of a group differs in kind, transport, dtype, reduce op, root, or a size that must agree."""

from collections.abc import Iterator

from stallscope.model.finding import Verdict
from stallscope.rules import outlived, partings, reporting, wording
from stallscope.rules.partings import Parting
from stallscope.rules.scene import Cause, Scene


def find(scene: Scene) -> Iterator[Cause]:
    for key, parting in scene.partings.items():
        if parting.in_form:
            cause = _mismatch(scene, parting) if parting.located else out_of_sight(scene, parting)
            yield cause.outlived_if(key in scene.outlived)
        later = partings.later(parting, min(scene.stopped_at, scene.graph.ended_at)) if key in scene.outlived else ()
        if anew := next((each for each in later if not outlived.parting(each)), None):
            yield _mismatch(scene, anew)


def _mismatch(scene: Scene, parting: Parting) -> Cause:
    blamed, divergence = reporting.divergence_of(parting.members, parting.number, parting.operations)
    sides = " while ".join(map(wording.issues, divergence.sides))
    summary = f"At operation {parting.number} of group {divergence.group}, {sides}."
    return reporting.cause(
        scene,
        Verdict.COLLECTIVE_MISMATCH,
        at=parting.at,
        summary=summary + wording.departure(blamed, divergence.departure),
        blamed=blamed,
        waiting=(member.process.name for member in parting.members),
        divergence=divergence,
    )


def out_of_sight(scene: Scene, parting: Parting) -> Cause:
    """Digests that differ are proof even after the rings have overwritten the operation itself."""
    camps: dict[tuple[int, int], list[str]] = {}
    for name, operation in parting.operations.items():
        camps.setdefault((operation.digest, operation.openings), []).append(name)
    largest = max(camps.values(), key=len)
    has_majority = 2 * len(largest) > len(parting.operations)
    return reporting.cause(
        scene,
        Verdict.COLLECTIVE_MISMATCH if parting.in_form else Verdict.STEP_SKEW,
        at=parting.at,
        summary=(
            f"The members of group {parting.members[0].side.name} parted before operation {parting.number}, "
            "longer ago than the journals reach."
        ),
        blamed=(name for name in parting.operations if not has_majority or name not in largest),
        waiting=parting.operations,
    )
