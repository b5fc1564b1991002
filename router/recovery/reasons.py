"""Why an attempt at a sequence, or at an image, has ended."""

from enum import StrEnum, auto


class EndReason(StrEnum):
    """Decode workers send these by name. Those that are retried label `ekiden_resubmissions_total`."""

    STOP = auto()
    LENGTH = auto()

    GRAMMAR_FAILED = auto()
    GRAMMAR_UNUSABLE = auto()
    NON_FINITE = auto()

    PREEMPTED = auto()
    HANDOFF_FAILED = auto()  # Or the pull of an embedding.
    SLOW_LINK = auto()  # Decode had better compute the prompt than wait for the hand-off.
    SLOW_CLIENT = auto()  # The router has taken it off its worker, until its client has caught up.
    HANDED_OVER = auto()  # The worker drains, or turned it away without dying.
    WORKER_LOST = auto()
    ENCODER_LOST = auto()


RETRIED = (
    EndReason.PREEMPTED,
    EndReason.HANDOFF_FAILED,
    EndReason.SLOW_LINK,
    EndReason.SLOW_CLIENT,
    EndReason.HANDED_OVER,
    EndReason.WORKER_LOST,
    EndReason.ENCODER_LOST,
)
