from typing import NamedTuple


class Row(NamedTuple):
    figure: str
    measured: str
    target: str = "-"
    is_met: bool | None = None

    def __str__(self):
        met = "-" if self.is_met is None else "yes" if self.is_met else "NO"
        return f"| {self.figure} | {self.measured} | {self.target} | {met} |"
