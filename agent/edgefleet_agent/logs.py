"""The log of the daemon and of its launcher, and a bounded ring of it for the server.

The ring holds no input and no password. An exception's own message may quote either, so only its
type and its place are kept.
"""

import logging
import os
import re
import threading
import time
import traceback
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

import msgspec

from edgefleet_agent.config import Config
from edgefleet_ota.commands import MAX_LINES, LogLine, LogQuery
from edgefleet_targets.runtimes import read_system_file

MAX_REPEATS, REPEAT_SECONDS = 5, 60
MAX_FILE_BYTES, MAX_LINE = 2**18, 2000  # There are two files.
_LEFT_OUT = "more like this were left out."  # Each handler has a filter, and they share records.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LOGIN = re.compile(r"(?<=://)\S+@")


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
        place = record.threadName, record.pathname, record.lineno, getattr(record, "subject", None)
        self._seen[place] += 1
        if self._seen[place] > MAX_REPEATS:
            self._left_out[place] += 1
            return False
        if (count := self._left_out.pop(place, 0)) and _LEFT_OUT not in str(record.msg):
            record.msg = f"{record.msg} ({count} {_LEFT_OUT})"
        return True


class _Entry(LogLine, frozen=True):
    """A line with the time since the board booted, which no setting of the clock moves."""

    boot: str = ""
    uptime: float = 0


class LogRing(logging.Handler):
    """Keeps the latest lines on disk to outlast a crash, and in memory to outlast a full disk."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._files = folder / "log.old", folder / "log"
        self._lines: deque[_Entry] = deque(maxlen=MAX_LINES)
        self._bytes, self._boot = 0, read_system_file(_BOOT_ID)[:8]
        self._added = threading.Condition()
        for path in self._files:
            with suppress(OSError):
                for row in path.read_bytes().splitlines():
                    with suppress(msgspec.MsgspecError, UnicodeDecodeError):  # Cut short.
                        self._keep(msgspec.json.decode(row, type=_Entry))

    def emit(self, record: logging.LogRecord) -> None:
        text = _LOGIN.sub("***@", record.getMessage()[: 2 * MAX_LINE])
        if record.exc_info and (kind := record.exc_info[0]):
            frames = traceback.extract_tb(record.exc_info[2])[-6:]
            places = (f"{Path(it.filename).name}:{it.lineno}" for it in reversed(frames))
            text = f"{text.strip()} {kind.__name__} at {', '.join(places)}"
        text = text[:MAX_LINE].encode(errors="replace").decode()
        at = max(0, int(record.created * 1e6))
        line = _Entry(at, record.levelname.lower(), text, self._boot, round(_uptime(), 3))
        with self._added:
            self._keep(line)
            self._added.notify_all()
        with suppress(OSError):
            self._write(line)

    def read(self, query: LogQuery, wait_seconds: float = 0) -> list[LogLine]:
        with self._added:
            self._added.wait_for(lambda: self._after(query.after), wait_seconds)
            lines = self._after(query.after)
        if query.since_seconds is not None:
            lines = [it for it in lines if self._age(it) <= query.since_seconds]
        return [LogLine(it.at, it.level, it.text) for it in lines[-query.lines :]]

    def wipe(self) -> None:
        with self._added:
            self._lines.clear()
            self._bytes = 0
        for path in self._files:
            path.unlink(missing_ok=True)

    def _age(self, line: _Entry) -> float:
        """In seconds. Only for a line from an earlier boot does it need the clock."""
        if line.boot and line.boot == self._boot:
            return _uptime() - line.uptime
        return max(time.time() - line.at / 1e6, _uptime() if line.boot else 0)

    def _after(self, at: int | None) -> list[_Entry]:
        """Goes by the line's place, because the clock may have been set back since."""
        lines = list(self._lines)
        places = (n for n in range(len(lines), 0, -1) if lines[n - 1].at == at)
        if place := next(places, 0):
            return lines[place:]
        return [it for it in lines if at is None or it.at > at]

    def _keep(self, line: _Entry) -> None:
        self._bytes += len(line.text)
        while self._lines and (self._bytes > 2 * MAX_FILE_BYTES or len(self._lines) == MAX_LINES):
            self._bytes -= len(self._lines.popleft().text)
        self._lines.append(line)

    def _write(self, line: _Entry) -> None:
        """Opens the file each time, so that none is held open when the disk must be remounted."""
        old, new = self._files
        with open(new, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(b"\n" + msgspec.json.encode(line))
            is_full = file.tell() > MAX_FILE_BYTES
        if is_full:
            new.replace(old)


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def configure(config: Config) -> LogRing:
    # The journal adds its own time.
    layout = "%(message)s" if "JOURNAL_STREAM" in os.environ else "%(asctime)s %(message)s"
    handlers = logging.StreamHandler(), (ring := LogRing(config.folder))
    for handler in handlers:
        handler.addFilter(RepeatFilter())
    logging.basicConfig(level=logging.WARNING, format=layout, handlers=handlers)
    logging.getLogger("edgefleet_agent").setLevel(config.log_level.upper())
    return ring
