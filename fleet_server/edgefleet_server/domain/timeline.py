"""What the server knows of the time. No I/O: readings arrive as arguments.

A clock that jumps ahead looks exactly like a server that was switched off. So the server counts
the seconds that it has run, which no clock can change, and holds each reading against them:

- `now` follows the clock forwards at once. Use it to date things, and for what can be undone.
- `trusted` follows a jump only after a day of running. Use it for what is signed or deleted.
- `age` and `ago` count running time alone, so they are right whether a jump was true or not.

A clock that falls behind `trusted` is passed over until it has lasted for a day, or for as long as
it is behind. Until then `now` goes on by running time.
"""

import math

import msgspec
from msgspec.structs import replace

DAY = 86_400
STEADY_SECONDS = 2  # A reading may differ by this much from the expected one, and be no jump.
SMALL_SECONDS = 60  # A step back by less is taken at once, and leaves no dates to put right.
NOT_BEFORE = 1_735_689_600  # 2025. A clock that falls back past it has lost its battery.
REMEMBERED_SECONDS, MAX_STRETCHES = 401 * DAY, 200


class Stretch(msgspec.Struct, frozen=True, array_like=True):
    """A period in which the clock did not jump, and read the running time plus `offset`."""

    ran: float  # The running time at its start.
    offset: float


class ClockError(msgspec.Struct, frozen=True):
    """A period, from `since` on, in which the clock was `ahead` by so many seconds."""

    since: float
    ahead: float


class Timeline(msgspec.Struct, frozen=True):
    """The server's running time, and what the clock has read during it."""

    ran: float  # Seconds, over all of the server's starts.
    # Oldest first, with rising offsets. The first also stands for all time before it.
    stretches: tuple[Stretch, ...]
    behind_since: float | None = None  # The running time since which the clock is passed over.
    mistakes: tuple[ClockError, ...] = ()  # Whose dates are yet to be put right.

    @classmethod
    def beginning(cls, reading: float) -> "Timeline":
        return cls(0, (Stretch(0, reading),))

    @property
    def now(self) -> float:
        return self.ran + self.stretches[-1].offset

    @property
    def trusted(self) -> float:
        """A time that has surely come, unless the clock was wrong for a whole day."""
        return self.ago(DAY) + DAY

    @property
    def steady_since(self) -> float:
        """When the clock last jumped."""
        return self.stretches[-1].ran + self.stretches[-1].offset

    def ago(self, seconds: float) -> float:
        """Returns a time such that whatever is dated before it is surely `seconds` old."""
        start, offset = self.ran - seconds, self.stretches[0].offset
        offset = next((it.offset for it in reversed(self.stretches) if it.ran <= start), offset)
        return start + min(offset, self.stretches[-1].offset)

    def age(self, moment: float) -> float:
        """Returns how long the server has run since `moment`."""
        end = self.ran
        for stretch in reversed(self.stretches):
            if moment >= stretch.ran + stretch.offset or stretch is self.stretches[0]:
                break
            end = stretch.ran
        return self.ran - min(moment - stretch.offset, end)

    def after(self, ran: float, reading: float) -> "Timeline":
        """Returns the timeline with a new reading, taken when the server had run for `ran`."""
        line, offset = replace(self, ran=ran, behind_since=None), reading - ran
        *earlier, last = self.stretches
        if abs(offset - last.offset) <= STEADY_SECONDS:
            return replace(line, stretches=(*earlier, Stretch(last.ran, offset)))
        if (behind := line.trusted - reading) > SMALL_SECONDS:
            since = ran if self.behind_since is None else self.behind_since
            patience = math.inf if reading < NOT_BEFORE <= line.trusted else min(behind, DAY)
            if ran - since < patience:
                return replace(line, behind_since=since)
        return line._jumped(offset)

    def _jumped(self, offset: float) -> "Timeline":
        """Adds a jump of the clock. A jump back undoes every jump ahead that went further."""
        kept = [it for it in self.stretches if it.offset <= offset]
        undone = [it for it in self.stretches if it.offset > offset]
        kept += [Stretch(it.ran, offset) for it in undone[:1]]
        to_come = [it for it in undone if it.ran + it.offset > self.ran + offset]
        if to_come != undone:  # It fell into the middle of the past, so it may be the wrong one.
            to_come = [it for it in to_come if it.ran > self.ran - DAY]
        found = [
            ClockError(it.ran + it.offset, it.offset - offset)
            for it in to_come
            if it.offset - offset > SMALL_SECONDS
        ]
        stretches = self._pruned([*kept, Stretch(self.ran, offset)])
        return replace(self, stretches=stretches, mistakes=(*self.mistakes, *found))

    def _pruned(self, stretches: list[Stretch]) -> tuple[Stretch, ...]:
        """Drops the oldest and the smallest jumps, which only makes things seem newer."""
        while len(stretches) > 1 and stretches[1].ran < self.ran - REMEMBERED_SECONDS:
            del stretches[0]
        while len(stretches) > MAX_STRETCHES:
            inner = range(1, len(stretches) - 1)
            del stretches[
                min(inner, key=lambda n: abs(stretches[n].offset - stretches[n - 1].offset))
            ]
        return tuple(stretches)
