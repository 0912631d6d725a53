"""What has been gathered about a deployment's processes: stacks, scheduler outputs and the state of the GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from stallscope.model.blind_spots import BlindSpot, Unseen
from stallscope.model.diagnosis import ProcessEvidence

RAS = "nccl-ras"


@dataclass(frozen=True)
class Evidence:
    processes: Mapping[str, ProcessEvidence] = field(default_factory=dict)
    problems: tuple[BlindSpot, ...] = ()
    sources_up: Mapping[str, bool] = field(default_factory=dict)
    nccl_ras: str | None = None

    def without_scheduler_outputs(self) -> "Evidence":
        """An incident keeps those of the step at fault."""
        return replace(self, processes={n: replace(each, scheduler_output=None) for n, each in self.processes.items()})

    def over(self, earlier: "Evidence") -> "Evidence":
        """This evidence, with its gaps filled from the earlier: a process may have died since."""
        merged = dict(earlier.processes)
        for name, new in self.processes.items():
            old = merged.get(name, ProcessEvidence())
            fields = {key: value for key, value in vars(new).items() if value is not None}
            if old.stack_source == "py-spy" and new.stack_source != "py-spy":
                fields.update(stack=old.stack, stack_source=old.stack_source)
            merged[name] = replace(old, **fields)
        standing = (spot for spot in earlier.problems if RAS not in self.sources_up or spot.code != Unseen.RAS_FAILED)
        problems = tuple(dict.fromkeys((*standing, *self.problems)))
        return Evidence(merged, problems, {**earlier.sources_up, **self.sources_up}, self.nccl_ras or earlier.nccl_ras)
