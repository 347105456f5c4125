"""Chooses the slot of llama.cpp's cache for a prompt, so that a shared prefix is computed once."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from edgefleet_targets.chat.spec import ChatSpec


class Slots:
    """One slot for each caller, and a last one for the known answers."""

    def __init__(self, spec: ChatSpec) -> None:
        self._spec = spec
        # The last prompt of each slot that is free, with the one that was used longest ago first.
        self._free: dict[int, Sequence[int]] = dict.fromkeys(range(spec.concurrency), ())
        self._changed = threading.Condition()

    @contextmanager
    def lend(self, prompt: Sequence[int], *, one_token: bool) -> Iterator[int]:
        if one_token and len(prompt) < self._spec.known_tokens:
            yield self._spec.concurrency  # llama.cpp queues those who want it at once.
            return
        with self._changed:
            self._changed.wait_for(lambda: self._free)
            del self._free[slot := max(self._free, key=lambda it: _worth(self._free[it], prompt))]
        try:
            yield slot
        finally:
            with self._changed:
                self._free[slot] = prompt
                self._changed.notify()


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of their common beginning."""
    differing = (at for at, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(a), len(b)))


def _worth(held: Sequence[int], prompt: Sequence[int]) -> int:
    """The tokens that a slot would save, unless it would lose far more of another chat."""
    shared = shared_length(held, prompt)
    return shared if 4 * shared >= len(held) else 0
