"""What one rank does in one step."""

from typing import NamedTuple

GRAPH_TOKENS = (16, 8)


class Step(NamedTuple):
    how: str = "eager"
    """Or `graph`, `compiled`, `skipped` (no forward pass) or `dummy` (an idle DP replica's step)."""
    tokens: int = 8
    layers: int = 4
    backend: str = ""
    """With TP, `custom`, `symm` or `flashinfer`; with DP, `modular` or `deepep`. Otherwise PyNccl, directly."""
    is_strided: bool = False
    """The input is not contiguous, so custom all-reduce leaves it to PyNccl."""
    sizes: list | None = None
    """Each DP rank's tokens as this rank has them, in place of the agreed ones."""
    swaps_sizes: bool = False
    """Between the MoE's dispatch and its combine."""
    balances: bool = False
    """It ends with the all-reduce of loads that expert balancing makes now and then."""
    gathers: bool = True
    kernel_seconds: float = 0
    kernel_works: bool = False
    """That kernel shows memory activity. Otherwise it spins, as a wait does."""
    runs_ahead: bool = False
    """As under async scheduling, the host waits only for the step before."""
    mishap: str = ""
    """`asleep`, or `marks_refused` once the forward pass is over."""
