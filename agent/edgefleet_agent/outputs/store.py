"""Keeps the newest events in SQLite, with how far each output has got.

An event gets its id as it is stored, and goes nowhere before that. So an id always means one event.
"""

import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import msgspec

from edgefleet_agent.threads import Wakeup

log = logging.getLogger(__name__)

MAX_EVENTS = 100_000  # About 20 MB.
MAX_IN_MEMORY = 1000  # While the disk refuses them.
_SCHEMA = """
    PRAGMA synchronous = EXTRA;
    CREATE TABLE IF NOT EXISTS events (id INTEGER PRIMARY KEY AUTOINCREMENT, body BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS outputs (name TEXT PRIMARY KEY, sent INTEGER NOT NULL);
"""
_NEWEST = "SELECT coalesce(max(id), 0) FROM events"

T = TypeVar("T")
Stored = dict[str, object]


class EventStore:
    def __init__(self, folder: Path, capacity: int = MAX_EVENTS) -> None:
        self._path, self._capacity = folder / "events.db", capacity
        self._waiting: deque[bytes] = deque(maxlen=MAX_IN_MEMORY)
        self._lock = threading.RLock()
        self._first_id: int | None = None
        self.on_news = Wakeup()

    @property
    def exists(self) -> bool:
        return self._path.exists()

    def add(self, events: Iterable[Stored]) -> None:
        with self._lock:
            self._waiting.extend(map(msgspec.json.encode, events))
            self.flush()

    def flush(self) -> None:
        def insert(database: sqlite3.Connection) -> bool:
            rows = zip([self._first_id, *[None] * MAX_IN_MEMORY], self._waiting, strict=False)
            database.executemany("INSERT INTO events VALUES (?, ?)", rows)
            database.execute(f"DELETE FROM events WHERE id <= ({_NEWEST}) - ?", (self._capacity,))
            return True

        with self._lock:
            if len(self._waiting) > 0 and self._transact(insert):
                self._waiting.clear()
                self._first_id = None
                self.on_news.set()

    def after(self, last: int, most: int) -> list[Stored] | None:
        """The events after an id, oldest first. None if the disk cannot be read."""
        query = "SELECT id, body FROM events WHERE id > ? ORDER BY id LIMIT ?"

        def read(database: sqlite3.Connection) -> list[Stored]:
            rows = database.execute(query, (last, most))
            return [{"id": number, **msgspec.json.decode(body)} for number, body in rows]

        return self._transact(read) if self.exists else []

    def keep_outputs(self, names: Collection[str]) -> dict[str, int] | None:
        """The last id that each output has had. A new one gets no events from before it."""

        def edit(database: sqlite3.Connection) -> dict[str, int]:
            known = dict(database.execute("SELECT name, sent FROM outputs"))
            for name in known.keys() - names:
                database.execute("DELETE FROM outputs WHERE name = ?", (name,))
            for name in names - known.keys():
                database.execute(f"INSERT INTO outputs VALUES (?, ({_NEWEST}))", (name,))
            return dict(database.execute("SELECT name, sent FROM outputs"))

        return self._transact(edit) if names or self.exists else {}

    def note_sent(self, name: str, last: int) -> None:
        """If this is lost, the output only gets some events twice."""
        query = "UPDATE outputs SET sent = ? WHERE name = ?"
        self._transact(lambda it: it.execute(query, (last, name)))

    def wipe(self) -> None:
        with self._lock:
            self._waiting.clear()
            self._path.unlink(missing_ok=True)

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        """None if it failed. The file is set aside only if it is surely damaged."""
        with self._lock:
            try:
                with closing(sqlite3.connect(self._path)) as database, database:
                    database.executescript(_SCHEMA)
                    return work(database)
            except (sqlite3.OperationalError, MemoryError) as error:
                log.warning("The cameras' events cannot use the disk for now: %s", error)
            except (sqlite3.DatabaseError, msgspec.MsgspecError, UnicodeDecodeError):
                log.error("The store of events is damaged, and starts again.")
                self._path.replace(self._path.with_suffix(".damaged"))
                self._first_id = int(time.time() * 1000)  # Past any id that receivers have seen.
            return None
