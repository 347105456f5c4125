"""Decides how long a launcher waits for an agent, and how many crashes it allows."""

from dataclasses import dataclass, field

from edgefleet_agent.decisions.agent_orders import NOT_RECONNECTED
from edgefleet_common.units import duration
from edgefleet_ota.assignment import Limits
from edgefleet_ota.messages import Problem

START_SECONDS = 180  # Requests wait for as long, so it is far less than a model may take.
ALIVE_SECONDS = 30  # An agent says this often that it is alive.
SILENT_SECONDS = 4 * ALIVE_SECONDS
# Once may be the out-of-memory killer, or a person.
TRIAL_CRASHES, LATER_CRASHES = 2, 3
CRASH_WINDOW_SECONDS = 1200  # Long enough for that many hangs.


@dataclass
class Watchdog:
    """The deadlines of one run of an agent."""

    began: float
    trial: Limits | None
    answered_first: float | None = None
    answered_last: float = 0

    def feed(self, now: float) -> None:
        self.answered_last = now
        if self.answered_first is None:
            self.answered_first = now

    def overdue(self, now: float) -> Problem | None:
        if self.answered_first is None:
            allowed = min(self.trial.load_seconds, START_SECONDS) if self.trial else START_SECONDS
            late = Problem("hung", f"It did not start within {duration(allowed)}.")
            return late if now - self.began > allowed else None
        if now - self.answered_last > SILENT_SECONDS:
            return Problem("hung", f"It gave no answer for {duration(SILENT_SECONDS)}.")
        if self.trial and now - self.answered_first > (allowed := self.trial.reconnect_seconds):
            message = f"It did not reach the server within {duration(allowed)}."
            return Problem(NOT_RECONNECTED, message)
        return None


@dataclass
class Crashes:
    """The recent crashes of one release. They are kept in memory, so a power cut is never one."""

    times: list[float] = field(default_factory=list)

    def add(self, cause: Problem, now: float, *, on_trial: bool) -> Problem | None:
        """Count a crash. Returns why to give the release up, if that was one too many."""
        if on_trial and cause.code != "crashed":
            return cause
        self.times = [*(it for it in self.times if now - it < CRASH_WINDOW_SECONDS), now]
        if len(self.times) < (TRIAL_CRASHES if on_trial else LATER_CRASHES):
            return None
        return Problem("crashed", f"It crashed or hung {len(self.times)} times. {cause.message}")
