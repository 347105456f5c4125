"""The log of the daemon and of its launcher."""

import logging
import os
import time
from collections import Counter

from edgefleet_agent.config import Config

MAX_REPEATS, REPEAT_SECONDS = 5, 60


class RepeatFilter(logging.Filter):
    """Lets a thread repeat a warning only a few times a minute, so no fault fills the disk."""

    def __init__(self) -> None:
        super().__init__()
        self._since = time.monotonic()
        self._seen: Counter[object] = Counter()
        self._left_out: Counter[object] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if (now := time.monotonic()) - self._since > REPEAT_SECONDS:
            self._since, self._seen = now, Counter()
        self._seen[place := (record.threadName, record.pathname, record.lineno)] += 1
        if self._seen[place] > MAX_REPEATS:
            self._left_out[place] += 1
            return False
        if count := self._left_out.pop(place, 0):
            record.msg = f"{record.msg} ({count} more like this were left out.)"
        return True


def configure(config: Config) -> None:
    # The journal adds its own time.
    layout = "%(message)s" if "JOURNAL_STREAM" in os.environ else "%(asctime)s %(message)s"
    (handler := logging.StreamHandler()).addFilter(RepeatFilter())
    logging.basicConfig(level=logging.WARNING, format=layout, handlers=[handler])
    logging.getLogger("edgefleet_agent").setLevel(config.log_level.upper())
