"""What an API server notes of the orders that it has carried out."""

from dataclasses import dataclass

from stallscope_probe.journal.layout import RescueAction as RescueAction


@dataclass(frozen=True)
class RescueState:
    """An API server's acknowledgement of its order."""

    routes: bool = False
    """It can route around single replicas."""
    has_order: bool = False
    fails: bool = False
    """It has ended every request with an error, and refuses new ones."""
    lost: tuple[int, ...] = ()
    """The replicas that it will never use again."""
    actions: int = 0
    """The serial of the last of its actions."""


@dataclass(frozen=True)
class Rescued:
    """One action of an API server, on one or more HTTP requests."""

    serial: int
    at: int
    """In nanoseconds on the monotonic clock."""
    action: RescueAction
    count: int
    requests: tuple[str, ...]
    """vLLM's ids. A request that had not reached an engine has none, and a long list is cut."""
