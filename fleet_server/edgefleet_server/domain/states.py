"""The states of a rollout, and of each device in one."""

from enum import Enum


class _Word(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class State(_Word):
    RUNNING = "running"
    PAUSED = "paused"
    HALTED = "halted"  # By a gate. Also while that rolls it back.
    ABORTED = "aborted"  # Also while an operator rolls it back.
    COMPLETED = "completed"
    ROLLED_BACK = "rolled-back"
    WITHDRAWN = "withdrawn"  # Its release was.


class Step(_Word):
    PENDING = "pending"  # Its wave has not begun, or the rollout has stopped for now.
    WAITING = "waiting"  # Ordered, and not yet heard from.
    DOWNLOADING = "downloading"
    PROVING = "proving"
    SHADOWING = "shadowing"
    UPDATED = "updated"
    FAILED = "failed"
    SKIPPED = "skipped"  # No artifact suits it, or it was revoked.
    SUPERSEDED = "superseded"  # A later rollout or bundle has it.
    CANCELLED = "cancelled"
    ROLLING_BACK = "rolling-back"
    ROLLED_BACK = "rolled-back"


OPEN = (State.RUNNING, State.PAUSED, State.HALTED)
IN_FLIGHT = (Step.WAITING, Step.DOWNLOADING, Step.PROVING, Step.SHADOWING)
UNFINISHED = (Step.PENDING, *IN_FLIGHT)


# Why a member was superseded. No column tells these apart, so the stored sentence is compared.
# Rewording one therefore needs a migration.
TAKEN_BY_LATER = "A later rollout has it."
BROUGHT_AGAIN = "A later rollout, pin or bundle has brought it again."
BYPASSED = "A bundle, or the device itself, has chosen another release."
