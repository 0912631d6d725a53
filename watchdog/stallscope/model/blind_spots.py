"""What stallscope cannot see. The probe's own codes are in `stallscope_probe.journal.codes.Unrecorded`."""

from dataclasses import dataclass

from stallscope_probe.journal.codes import Code


@dataclass(frozen=True)
class BlindSpot:
    code: str
    """For programs. It is `other` where an older probe gave none."""
    text: str


class Unseen(Code):
    """docs/reference.md lists these codes. A released code keeps its name and its meaning."""

    def says(self, text: str) -> BlindSpot:
        # The text may quote a file name that is not valid UTF-8.
        return BlindSpot(self.value, text.encode(errors="replace").decode())

    NO_PROBE = "no_probe"
    NO_WORKER = "no_worker"
    NO_SUCH_DEPLOYMENT = "no_such_deployment"
    NOT_RECORDED = "not_recorded"
    MEMBERS_MISSING = "members_missing"
    GROUP_WITHOUT_ID = "group_without_id"
    JOURNAL_DELETED = "journal_deleted"
    JOURNAL_UNREADABLE = "journal_unreadable"
    PEER_UNAVAILABLE = "peer_unavailable"
    COUNTED_AT_ENGINE = "counted_at_engine"
    PATCHES_DIFFER = "patches_differ"
    EVIDENCE_FAILED = "evidence_failed"
    RAS_FAILED = "ras_failed"
    RULES_FAILED = "rules_failed"
    SIDECAR_STUCK = "sidecar_stuck"

    # Without the probe
    STACKS_ONLY = "stacks_only"
    INPUT_LEFT_OUT = "input_left_out"
    LOG_INCOMPLETE = "log_incomplete"
    EARLIER_START = "earlier_start"
    RANKS_GUESSED = "ranks_guessed"
    POSSIBLE_KNOWN_BUG = "possible_known_bug"
    ONLY_VICTIMS = "only_victims"
    SLOW_OR_HUNG = "slow_or_hung"
    USUAL_STACKS = "usual_stacks"
    ENDS_IN_START_UP = "ends_in_start_up"
    COLLECTIVES_AGREE = "collectives_agree"
    NO_TOKENS_SINCE = "no_tokens_since"
    NO_SIGN = "no_sign"
    OTHER_ENGINE = "other_engine"
    FAILS_REQUESTS = "fails_requests"
    UNCONFIRMED = "unconfirmed"
