"""Decides when to try again at something that failed, and keeps what a waiting install reports."""

from msgspec.structs import replace

from edgefleet_ota.messages import ModelStatus, Problem
from edgefleet_ota.mqtt import retry_delay


class Retries:
    """Exponential back-off. It starts again when the `subject` of the tries changes."""

    def __init__(self, longest_seconds: float = 300) -> None:
        self._longest_seconds = longest_seconds
        self._subject: object = None
        self._failures, self._due = 0, 0.0

    def is_due(self, now: float, subject: object = None) -> bool:
        return subject != self._subject or now >= self._due

    def has_failed(self, subject: object = None) -> bool:
        return subject == self._subject and self._failures > 0

    def add_failure(self, now: float, subject: object = None) -> None:
        earlier = self._failures if subject == self._subject else 0
        self._due = now + retry_delay(earlier, 2, self._longest_seconds)
        self._subject, self._failures = subject, earlier + 1

    def reset(self) -> None:
        self._failures, self._due = 0, 0.0


class Progress:
    """What is known of an install and not yet in the journal."""

    def __init__(self) -> None:
        self.delay: Problem | None = None
        self._bytes = 0

    def count(self, size: int) -> None:
        self._bytes += size

    def take_bytes(self) -> int:
        taken, self._bytes = self._bytes, 0
        return taken

    def set_delay(self, problem: Problem) -> str | None:
        """Returns a message to report, unless the install was already waiting for that reason."""
        before, self.delay = self.delay, problem
        is_news = before is None or before.code != problem.code
        return f"The update waits. {problem.message}" if is_news else None

    def added_to(self, status: ModelStatus) -> ModelStatus:
        delay = self.delay if status.phase == "fetching" else None
        return replace(status, bytes_received=status.bytes_received + self._bytes, delay=delay)
