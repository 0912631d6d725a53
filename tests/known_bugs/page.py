"""`python -m tests.known_bugs.page` writes docs/known-bugs.md from the table that the code uses."""

from pathlib import Path

from stallscope_probe.bugs import BUGS

FILE = Path(__file__).parents[2] / "docs" / "known-bugs.md"
HEAD = """# Known bugs

<!-- Written by `python -m tests.known_bugs.page` from stallscope_probe/bugs/. -->

These are the hang bugs of vLLM that stallscope knows. [`stallscope check`](patches.md#check-a-launch) tells you which
of them your launch has, and how each claim is known. No bug was reproduced on a GPU.
"""


def entry(bug):
    unexamined = " and ".join(str(span) for span in bug.spans if not span.is_examined)
    releases = f"{bug.releases}." + f" Not examined: {unexamined}." * bool(unexamined)
    is_optional = bool(bug.patch and bug.patch.is_optional)
    lines = {
        "Releases": f"{releases} {bug.fix}",
        "Needs": f"{bug.needs}.",
        "Signs": bug.signs + " stallscope cannot name a finding after this bug." * (not bug.signatures),
        "Workaround": bug.workaround,
        "Patch": bug.patch and f"It {bug.patch.does}." + " It is on only if you name it." * is_optional,
    }
    items = "".join(f"- **{name}:** {line}\n" for name, line in lines.items() if line)
    return f"\n## {bug.id}\n\n{bug.title} ([vLLM #{bug.issue}]({bug.link})).\n\n{items}"


def text():
    return HEAD + "".join(map(entry, BUGS))


if __name__ == "__main__":
    FILE.write_text(text())
