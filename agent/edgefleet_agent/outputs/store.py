"""Keeps the newest events in SQLite, with their pictures and how far each output has got.

An event gets its id as it is stored, and goes nowhere before that. So an id always means one event.
What its camera must remember is stored in the same transaction, so no restart repeats it.
"""

import logging
import shutil
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_agent.threads import Wakeup
from edgefleet_common.encryption import DecryptionError, is_encrypted

log = logging.getLogger(__name__)

MAX_EVENTS = 100_000  # About 20 MB.
MAX_IN_MEMORY = 1000  # While the disk refuses them.
SPARE_BYTES = 200 * 10**6  # With less room on the disk, no picture is kept: updates need it.
_SCHEMA = """
    PRAGMA synchronous = EXTRA;
    PRAGMA secure_delete = FAST;
    CREATE TABLE IF NOT EXISTS events (id INTEGER PRIMARY KEY AUTOINCREMENT, body BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS outputs (name TEXT PRIMARY KEY, sent INTEGER NOT NULL);
    CREATE TABLE IF NOT EXISTS cameras (name TEXT PRIMARY KEY, memory BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS pictures (
        id INTEGER PRIMARY KEY, camera TEXT NOT NULL, total INTEGER NOT NULL, jpeg BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS pictures_by_total ON pictures (camera, total);
"""
# A picture's `total` is the bytes of its camera's pictures so far, without its own.
_TOTAL = "SELECT total + length(jpeg) FROM pictures WHERE camera = ? ORDER BY total DESC LIMIT 1"
_TRIM = "DELETE FROM pictures WHERE camera = ? AND total < ?"
_PICTURE = "SELECT jpeg FROM pictures WHERE id = ?"
_LAST_ID = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence"
_PLACES = "SELECT name, sent FROM outputs"

T = TypeVar("T")
Stored = dict[str, object]


class NewEvent(NamedTuple):
    document: Stored
    picture: bytes | None = None
    picture_quota: int = 0  # For all of its camera's.


class EventStore:
    def __init__(
        self,
        folder: Path,
        capacity: int = MAX_EVENTS,
        device: Callable[[], str] | None = None,
        vault: Vault | None = None,
    ) -> None:
        """`device` gives the name that its events carry, since ids are only the device's own."""
        self._device, self._vault = device, vault or Vault(folder)
        self._path, self._capacity = folder / "events.db", capacity
        self._damaged = self._path.with_suffix(".damaged")
        self._waiting: deque[NewEvent] = deque(maxlen=MAX_IN_MEMORY)
        self._memories: dict[str, bytes] = {}  # Those that wait with them.
        self._lock = threading.RLock()
        # These two outlast the file, and are put into any new one.
        self._last_id, self._outputs = 0, frozenset[str]()
        self._is_wiped = False
        self._within: Mapping[str, int] | None = None  # The quotas that all pictures keep.
        self.on_news = Wakeup()

    @property
    def exists(self) -> bool:
        return self._path.exists()

    def add(self, events: Iterable[NewEvent], memories: dict[str, bytes] | None = None) -> None:
        with self._lock:
            if self._is_wiped:
                return
            self._waiting.extend(events)
            self._memories |= memories or {}
            self.flush()

    def flush(self) -> None:
        with self._lock:
            if not (self._waiting or self._memories):
                return
            if (last := self._transact(self._insert)) is not None:
                self._waiting.clear()
                self._memories, self._last_id = {}, last
                self.on_news.set()
            else:
                bare = (it._replace(picture=None) for it in self._waiting)
                self._waiting = deque(bare, maxlen=MAX_IN_MEMORY)

    def after(self, last: int, most: int) -> list[Stored] | None:
        """The events after an id, oldest first. None if the disk cannot be read."""
        query = """SELECT id, body, id IN (SELECT id FROM pictures) FROM events
            WHERE id > ? ORDER BY id LIMIT ?"""

        def read(database: sqlite3.Connection) -> list[Stored]:
            source = {"device": self._device()} if self._device else {}
            return [
                {"id": number, **source, **msgspec.json.decode(body)}
                | ({"picture": f"/v1/events/{number}/picture"} if has_picture else {})
                for number, body, has_picture in database.execute(query, (last, most))
            ]

        return self._transact(read) if self.exists else []

    def picture(self, event: int) -> bytes | None:
        """Raises LockedError for one that is sealed, until the TPM answers."""
        if stored := self._blob(_PICTURE, event):
            self._vault.wait()
            with suppress(DecryptionError):
                return self._vault.from_store(stored)
        return None

    def convert(self) -> None:
        def rewrite(number: int, database: sqlite3.Connection) -> bool:
            for (stored,) in database.execute(_PICTURE, (number,)).fetchall():
                if is_encrypted(stored) != self._vault.is_sealing:
                    with suppress(DecryptionError):
                        jpeg = self._vault.to_store(self._vault.from_store(stored))
                        database.execute(
                            "UPDATE pictures SET jpeg = ? WHERE id = ?", (jpeg, number)
                        )
            return True

        if not self.exists:
            return
        rows = self._transact(lambda it: it.execute("SELECT id FROM pictures").fetchall())
        is_done = rows is not None and all(self._transact(partial(rewrite, it)) for (it,) in rows)
        # Pictures that were deleted earlier may still lie between the rows.
        if not is_done or self._transact(lambda it: it.execute("VACUUM")) is None:
            raise OSError("The events' pictures cannot be rewritten for now.")

    def memory(self, camera: str) -> bytes | None:
        return self._blob("SELECT memory FROM cameras WHERE name = ?", camera)

    def keep_outputs(
        self, names: Collection[str], *, forget_others: bool = True
    ) -> dict[str, int] | None:
        """The last id that each output has had. A new one gets no events from before it."""

        def edit(database: sqlite3.Connection) -> dict[str, int]:
            self._prepare(database)
            for name in dict(database.execute(_PLACES)).keys() - names if forget_others else ():
                database.execute("DELETE FROM outputs WHERE name = ?", (name,))
            return dict(database.execute(_PLACES))

        self._outputs = frozenset(names)
        return self._transact(edit) if names or self.exists else {}

    def limit_pictures(self, quotas: Mapping[str, int]) -> None:
        """Drops those beyond their camera's quota, and all of a camera that has none."""

        def edit(database: sqlite3.Connection) -> Mapping[str, int]:
            for (camera,) in database.execute("SELECT DISTINCT camera FROM pictures").fetchall():
                (total,) = database.execute(_TOTAL, (camera,)).fetchone()
                database.execute(_TRIM, (camera, total - quotas.get(camera, 0)))
            return quotas

        with self._lock:
            if quotas != self._within:
                self._within = self._transact(edit) if self.exists else quotas

    def note_sent(self, name: str, last: int) -> None:
        """If this is lost, the output only gets some events twice."""
        query = "UPDATE outputs SET sent = ? WHERE name = ?"
        self._transact(lambda it: it.execute(query, (last, name)))

    def wipe(self) -> None:
        """Only the last id stays: if the device joins again, its receivers still know the old."""
        with self._lock:
            self._waiting.clear()
            self._memories, self._outputs, self._is_wiped = {}, frozenset(), True
            if self.exists:
                self._transact(self._prepare)
            for path in (self._path, self._damaged):
                path.unlink(missing_ok=True)
            if self._last_id:
                self._transact(self._prepare)

    def _blob(self, query: str, key: object) -> bytes | None:
        row = self.exists and self._transact(lambda it: it.execute(query, (key,)).fetchone())
        return bytes(row[0]) if row else None

    def _prepare(self, database: sqlite3.Connection) -> None:
        """Has ids go on from the last that is known, and gives each output a place."""
        (stored,) = database.execute(_LAST_ID).fetchone()
        if stored < self._last_id:
            database.execute("DELETE FROM sqlite_sequence")
            database.execute("INSERT INTO sqlite_sequence VALUES ('events', ?)", (self._last_id,))
        self._last_id = max(stored, self._last_id)
        for name in self._outputs - dict(database.execute(_PLACES)).keys():
            database.execute("INSERT INTO outputs VALUES (?, ?)", (name, self._last_id))

    def _insert(self, database: sqlite3.Connection) -> int:
        """Returns the last id."""
        self._prepare(database)
        for event in self._waiting:
            row = (msgspec.json.encode(event.document),)
            number = database.execute("INSERT INTO events (body) VALUES (?)", row).lastrowid
            camera = event.document.get("camera")
            (total,) = database.execute(_TOTAL, (camera,)).fetchone() or (0,)
            if event.picture and self._can_keep_pictures():
                picture = number, camera, total, (jpeg := self._vault.to_store(event.picture))
                database.execute("INSERT INTO pictures VALUES (?, ?, ?, ?)", picture)
                total += len(jpeg)
            database.execute(_TRIM, (camera, total - event.picture_quota))
            if event.picture and event.picture_quota != (self._within or {}).get(str(camera)):
                self._within = None  # It was on its way as the settings changed.
        for table in ("pictures", "events"):
            database.execute(f"DELETE FROM {table} WHERE id <= ({_LAST_ID}) - ?", (self._capacity,))
        database.executemany("REPLACE INTO cameras VALUES (?, ?)", self._memories.items())
        return int(database.execute(_LAST_ID).fetchone()[0])

    def _can_keep_pictures(self) -> bool:
        is_locked = self._vault.is_sealing and not self._vault.is_open
        return not is_locked and shutil.disk_usage(self._path.parent).free > SPARE_BYTES

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        """None if it failed. The file is set aside only if it is surely damaged."""
        with self._lock:
            try:
                return self._run(work)
            except (sqlite3.OperationalError, MemoryError) as error:
                log.warning("The cameras' events cannot use the disk for now: %s", error)
            except (sqlite3.DatabaseError, msgspec.MsgspecError, UnicodeDecodeError):
                log.error("The store of events is damaged, and starts again.")
                self._path.replace(self._damaged)
                # Past any id that receivers have seen.
                self._last_id = max(self._last_id, int(time.time() * 1000))
                with suppress(sqlite3.Error, MemoryError):
                    self._run(self._prepare)
            return None

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with closing(sqlite3.connect(self._path)) as database, database:
            if not self._path.stat().st_size:
                database.execute("PRAGMA auto_vacuum = FULL")  # Or a lower quota frees no room.
            database.executescript(_SCHEMA)
            return work(database)
