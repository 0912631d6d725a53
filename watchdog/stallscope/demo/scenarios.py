"""The hangs that the demo can stage."""

from dataclasses import dataclass

RANKS = 2
DRAFT_TOKENS = 8


@dataclass(frozen=True)
class Scenario:
    story: str
    culprit: str
    tp: int = 1
    dp: int = 1
    executor: str = "mp"
    drafter: str | None = None


SCENARIOS = {
    "skipped-all-reduce": Scenario("rank1 skips one all-reduce of a step.", "rank1", tp=RANKS),
    "medusa": Scenario("only the driver gathers the logits of the Medusa heads.", "rank0", tp=RANKS, drafter="medusa"),
    "eagle": Scenario(
        f"an idle DP rank makes one draft pass while its busy peer makes {DRAFT_TOKENS}.",
        "rank1",
        dp=RANKS,
        drafter="eagle",
    ),
    "empty-step": Scenario(
        "a rank with no token to schedule skips the DP all-reduce.", "rank1", dp=RANKS, executor="external_launcher"
    ),
}
