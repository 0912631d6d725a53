"""Stable codes that stand beside the text of a blind spot or a reason. Programs decide on the code."""

import enum


class Coded(str):
    """A text for people, with its code."""

    code: str

    def __new__(cls, code: str, text: str) -> "Coded":
        made = super().__new__(cls, text)
        made.code = str(code)
        return made

    def __reduce__(self) -> tuple[type["Coded"], tuple[str, str]]:
        return Coded, (self.code, str(self))


def code_of(text: str) -> str:
    """`other` for a text that has none, such as an older probe's."""
    return text.code if isinstance(text, Coded) else "other"


class Code(str, enum.Enum):
    def __str__(self) -> str:
        return str(self.value)

    def says(self, text: str) -> Coded:
        return Coded(self, text)


class Unrecorded(Code):
    """Why a probe leaves something out."""

    HOOK_FAILED = "hook_failed"
    JOURNAL_FULL = "journal_full"
    DEVICE_MARKS_OFF = "device_marks_off"
    COMPILED_COLLECTIVES = "compiled_collectives"
    ASYNC_TP = "async_tp"
    MICRO_BATCHES = "micro_batches"
    KV_TRANSFERS = "kv_transfers"
    RAY_CHANNELS = "ray_channels"
    ALL_TO_ALL_KERNELS = "all_to_all_kernels"
    OWN_KERNELS = "own_kernels"


class PatchReason(Code):
    """Why a patch is in its state."""

    AFFECTED = "affected"
    OTHER_CONFIG = "other_config"
    OTHER_RELEASE = "other_release"
    ALREADY_FIXED = "already_fixed"
    TURNED_OFF = "turned_off"
    UNFAMILIAR_CODE = "unfamiliar_code"
    UNKNOWN_RELEASE = "unknown_release"
    RANKS_MAY_JOIN = "ranks_may_join"
    RANKS_DIFFER = "ranks_differ"
    ERROR = "error"
