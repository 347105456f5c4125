"""Reports the progress of a build to a callback."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    subject: str  # A target, or the source model.
    activity: str
    done: int = 0
    total: int | None = None


class Progress:
    def __init__(self, watch: Callable[[Step], None] | None = None) -> None:
        self._watch = watch or (lambda step: None)
        self.subject = "source"

    def within(self, part: str) -> "Progress":
        """The progress of one model of several."""
        return Progress(lambda step: self._watch(replace(step, subject=f"{step.subject}, {part}")))

    def say(self, activity: str) -> None:
        self._watch(Step(self.subject, activity))

    def track(self, items: Collection[T], activity: str) -> Iterator[T]:
        for done, item in enumerate(items):
            self._watch(Step(self.subject, activity, done, len(items)))
            yield item
