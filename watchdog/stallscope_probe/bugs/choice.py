"""Which patches STALLSCOPE_PATCHES asks for."""

from stallscope_probe.bugs.entry import Bug


def words(setting: str) -> frozenset[str]:
    return frozenset(word.strip() for word in (setting.strip().lower() or "auto").split(",")) - {""}


def is_chosen(bug: Bug, setting: str) -> bool:
    chosen = words(setting)
    return bool(bug.patch) and (bug.id in chosen or ("auto" in chosen and not bug.patch_is_optional))


def how_to_choose(bug: Bug) -> str:
    return f"STALLSCOPE_PATCHES=auto,{bug.id}" if bug.patch_is_optional else "STALLSCOPE_PATCHES=auto"
