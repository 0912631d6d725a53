"""Stable codes that stand beside the text of a blind spot or a reason. Programs decide on the code."""

import enum


class Code(str, enum.Enum):
    def __str__(self) -> str:
        return str(self.value)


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
    UNSUPPORTED_CONFIG = "unsupported_config"
    UNFAMILIAR_CODE = "unfamiliar_code"
    UNKNOWN_RELEASE = "unknown_release"
    RANKS_MAY_JOIN = "ranks_may_join"
    RANKS_DIFFER = "ranks_differ"
    ERROR = "error"
