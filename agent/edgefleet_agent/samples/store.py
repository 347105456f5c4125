"""Keeps samples in SQLite. One counts as kept only once it is on the disk.

Each method raises StoreError if the disk refuses or the key is missing, and has then changed
nothing. A sample's data, description and fingerprint are sealed together, or all plain.
"""

import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from edgefleet_agent.serving.call import NotServingError
from edgefleet_agent.sharing import Limits
from edgefleet_agent.state.sealing.vault import LockedError, Vault
from edgefleet_common.encryption import DecryptionError, is_encrypted
from edgefleet_ota.formats import digest_of
from edgefleet_ota.messages import CaptureStatus
from edgefleet_ota.samples import Answer, Sample

COMPARED = 2000  # The latest samples with the same answer, among which a duplicate is looked for.
_SCHEMA = """
    PRAGMA synchronous = EXTRA;
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS samples (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, model TEXT NOT NULL,
        rule TEXT NOT NULL, size INTEGER NOT NULL, digest TEXT NOT NULL, gist TEXT NOT NULL,
        labelled INTEGER NOT NULL, revision INTEGER NOT NULL, sent INTEGER NOT NULL,
        may_leave INTEGER NOT NULL, fingerprint BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS samples_by_digest ON samples (model, digest);
    CREATE INDEX IF NOT EXISTS samples_by_gist ON samples (model, gist);
    CREATE TABLE IF NOT EXISTS contents (number INTEGER PRIMARY KEY, about BLOB, data BLOB);
    CREATE TRIGGER IF NOT EXISTS with_contents AFTER DELETE ON samples
        BEGIN DELETE FROM contents WHERE number = old.number; END;
    CREATE TABLE IF NOT EXISTS taken (model, run, rule, count, PRIMARY KEY (model, run, rule));
    CREATE TABLE IF NOT EXISTS spent (model, rule, day, bytes, PRIMARY KEY (model, rule));
"""
_UNSENT = -1  # As the revision that the server has.
_WAITING = "may_leave AND sent < revision"


class StoreError(NotServingError):
    code = "disk"


class NoRoomError(StoreError):
    pass


class Moment(msgspec.Struct, frozen=True):
    boot: str
    uptime: float
    clock: float

    @classmethod
    def now(cls) -> "Moment":
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return cls(boot, time.clock_gettime(time.CLOCK_BOOTTIME), time.time())

    @property
    def age(self) -> float:
        """It rests on the clock only if the device has started again since."""
        now = Moment.now()
        passed = now.uptime - self.uptime if now.boot == self.boot else now.clock - self.clock
        return round(min(max(0, passed), 1e10), 1)


class About(msgspec.Struct, frozen=True):
    sample: Sample  # Without its data.
    taken: Moment
    limits: Limits | None  # On sharing, as they were then. None if nothing could leave.


class Kept(NamedTuple):
    about: About
    data: bytes
    was_sent: bool  # In some revision.


class Room(NamedTuple):
    for_rule: int  # Bytes.
    spare: int  # What must stay free on the disk.


class SampleStore:
    def __init__(
        self, folder: Path, report_loss: Callable[[str], None], vault: Vault | None = None
    ) -> None:
        self._vault = vault or Vault(folder)
        self._path, self._report_loss = folder / "samples.db", report_loss
        self._damaged = self._path.with_suffix(".damaged")
        self._lock = threading.RLock()
        self.changes = 0  # It rises with each, so that readers can keep what they have read.

    @property
    def exists(self) -> bool:
        return self._path.exists()

    def add(
        self, about: About, data: bytes, gist: str, fingerprint: bytes, run: str, room: Room
    ) -> None:
        """Keeps a sample. To make room for it, those that the server has go, labelled ones last."""
        sample, encoded = about.sample, msgspec.msgpack.encode(about)
        size, whose = len(data) + len(encoded), (sample.model, sample.rule)
        self._vault.wait()
        # Twice, for SQLite's journal.
        if shutil.disk_usage(self._path.parent).free < room.spare + 2 * size:
            raise NoRoomError("The disk is nearly full, and updates need the rest.")
        with self._writing() as database:
            query = """SELECT number, size, sent = revision FROM samples
                WHERE model = ? AND rule = ? ORDER BY labelled, number"""
            rows = database.execute(query, whose).fetchall()
            excess = sum(it[1] for it in rows) + size - room.for_rule
            for number, freed, is_sent in rows:
                if excess > 0 and is_sent:
                    database.execute("DELETE FROM samples WHERE number = ?", (number,))
                    excess -= freed
            if excess > 0:
                raise NoRoomError(f"The rule {sample.rule} has filled its limit of disk.")
            seal = self._vault.to_store
            state = sample.truth is not None, sample.revision, _UNSENT, about.limits is not None
            number = database.execute(
                "INSERT INTO samples VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (sample.id, *whose, size, digest_of(data), gist, *state, seal(fingerprint)),
            ).lastrowid
            contents = number, seal(encoded), seal(data)
            database.execute("INSERT INTO contents VALUES (?, ?, ?)", contents)
            database.execute("DELETE FROM taken WHERE model = ? AND run != ?", (sample.model, run))
            database.execute(
                "INSERT INTO taken VALUES (?, ?, ?, 1) "
                "ON CONFLICT (model, run, rule) DO UPDATE SET count = count + 1",
                (sample.model, run, sample.rule),
            )

    def label(self, model: str, name: str, truth: Answer, by: str) -> bool:
        """False if there is no such sample."""
        with self._lock:
            if (about := self.about(model, name)) is None:
                return False
            if (about.sample.truth, about.sample.labelled_by) == (truth, by):
                return True
            revision = about.sample.revision + 1
            sample = replace(about.sample, truth=truth, labelled_by=by, revision=revision)
            encoded = msgspec.msgpack.encode(replace(about, sample=sample))
            with self._writing() as database:
                self._convert_one(database, name)
                query = "UPDATE samples SET labelled = 1, revision = ? WHERE id = ?"
                database.execute(query, (revision, name))
                database.execute(
                    "UPDATE contents SET about = ? "
                    "WHERE number = (SELECT number FROM samples WHERE id = ?)",
                    (self._vault.to_store(encoded), name),
                )
            return True

    def about(self, model: str, name: str) -> About | None:
        query = "SELECT about FROM samples JOIN contents USING (number) WHERE model = ? AND id = ?"
        rows = self._rows(query, model, name)
        return self._about(rows[0][0]) if rows else None

    def get(self, model: str, name: str) -> Kept | None:
        """None also for one that the disk has damaged, which is deleted."""
        query = """SELECT about, data, digest, sent FROM samples JOIN contents USING (number)
            WHERE model = ? AND id = ?"""
        for encoded, stored, digest, sent in self._rows(query, model, name):
            data = self._plain(stored) if is_encrypted(encoded) else stored
            if (about := self._about(encoded)) and digest_of(data) == digest:
                return Kept(about, data, sent != _UNSENT)
            self._report_loss(f"A sample of {model} was damaged on the disk, and is deleted.")
            self.delete(model, name)
        return None

    def page(self, model: str, after: int, most: int) -> list[tuple[int, About]]:
        query = """SELECT number, about FROM samples JOIN contents USING (number)
            WHERE model = ? AND number > ? ORDER BY number LIMIT ?"""
        rows = self._rows(query, model, after, most)
        return [(number, about) for number, it in rows if (about := self._about(it))]

    def with_digest(self, model: str, digest: str) -> str | None:
        rows = self._rows("SELECT id FROM samples WHERE model = ? AND digest = ?", model, digest)
        return str(rows[0][0]) if rows else None

    def fingerprints(self, model: str, gist: str) -> list[bytes]:
        query = """SELECT fingerprint FROM samples WHERE model = ? AND gist = ?
            ORDER BY number DESC LIMIT ?"""
        return [
            plain
            for (it,) in self._rows(query, model, gist, COMPARED)
            if (plain := self._plain(it))
        ]

    def labelled(self, model: str) -> list[str]:
        """Their ids, newest first."""
        query = "SELECT id FROM samples WHERE model = ? AND labelled ORDER BY number DESC"
        return [it for (it,) in self._rows(query, model)]

    def waiting(self, model: str) -> list[tuple[str, str]]:
        """The id and the rule of each that the server lacks and may get, oldest first."""
        query = f"SELECT id, rule FROM samples WHERE model = ? AND {_WAITING} ORDER BY number"
        return self._rows(query, model)

    def note_sent(self, revisions: Mapping[str, int]) -> None:
        if revisions and self.exists:
            with self._writing() as database:
                query = (
                    "UPDATE samples SET sent = ?2 WHERE id = ?1 AND ?2 BETWEEN sent AND revision"
                )
                database.executemany(query, revisions.items())

    def note_lost(self, name: str) -> None:
        """The server no longer has it."""
        with self._writing() as database:
            database.execute("UPDATE samples SET sent = ? WHERE id = ?", (_UNSENT, name))

    def taken(self, model: str, run: str) -> dict[str, int]:
        return dict(
            self._rows("SELECT rule, count FROM taken WHERE model = ? AND run = ?", model, run)
        )

    def spent(self, model: str, rule: str) -> tuple[int, int]:
        """The last day on which a rule's samples were sent, and the bytes."""
        rows = self._rows("SELECT day, bytes FROM spent WHERE model = ? AND rule = ?", model, rule)
        return rows[0] if rows else (0, 0)

    def note_spent(self, model: str, rule: str, day: int, size: int) -> None:
        with self._writing() as database:
            database.execute("REPLACE INTO spent VALUES (?, ?, ?, ?)", (model, rule, day, size))

    def totals(self) -> dict[str, CaptureStatus]:
        query = f"""SELECT model, count(*), sum(labelled), sum({_WAITING}), sum(size)
            FROM samples GROUP BY model"""
        return {model: CaptureStatus({}, *sums) for model, *sums in self._rows(query)}

    def delete(self, model: str, name: str | None = None) -> int:
        """Erases one sample or all of a model's, and returns how many."""
        if name is None:  # It may hold some of them, and cannot be read.
            with suppress(OSError):
                self._damaged.unlink()
        if not self.exists:
            return 0
        with self._writing() as database:
            query = "DELETE FROM samples WHERE model = ?1 AND (id = ?2 OR ?2 IS NULL)"
            return database.execute(query, (model, name)).rowcount

    def wipe(self) -> None:
        with self._lock:
            for path in (self._path, self._damaged, self._path.with_name("samples.db-journal")):
                path.unlink(missing_ok=True)
            self.changes += 1

    def convert(self) -> None:
        """One at a time, so that it needs little room and holds nobody up."""
        for (name,) in self._rows("SELECT id FROM samples"):
            with self._writing() as database:
                self._convert_one(database, name)

    def _convert_one(self, database: sqlite3.Connection, name: str) -> None:
        query = """SELECT number, about, data, fingerprint FROM samples JOIN contents USING (number)
            WHERE id = ?"""
        for number, *stored in database.execute(query, (name,)).fetchall():
            if (was_sealed := is_encrypted(stored[0])) != self._vault.is_sealing:
                about, data, fingerprint = map(
                    self._plain if was_sealed else self._vault.to_store, stored
                )
                query = "UPDATE contents SET about = ?, data = ? WHERE number = ?"
                database.execute(query, (about, data, number))
                query = "UPDATE samples SET fingerprint = ? WHERE number = ?"
                database.execute(query, (fingerprint, number))

    def _plain(self, stored: bytes) -> bytes:
        """Empty if it is damaged."""
        self._vault.wait()
        try:
            return self._vault.from_store(stored)
        except DecryptionError:
            return b""
        except LockedError as error:
            raise StoreError(str(error)) from error

    def _about(self, stored: bytes) -> About | None:
        try:
            return msgspec.msgpack.decode(self._plain(stored), type=About)
        except (msgspec.MsgspecError, UnicodeDecodeError):
            return None

    def _rows(self, query: str, *values: object) -> list[Any]:
        if not self.exists:
            return []
        with self._opened() as database:
            return database.execute(query, values).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            with self._opened() as database:
                yield database
            self.changes += 1

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """One transaction. The file is set aside only if it is surely damaged."""
        with self._lock:
            try:
                if not self.exists:
                    self._path.touch(0o600)
                with closing(sqlite3.connect(self._path)) as database, database:
                    if not self._path.stat().st_size:
                        database.execute("PRAGMA auto_vacuum = FULL")  # Or deleting frees no room.
                    database.executescript(_SCHEMA)
                    yield database
            except LockedError as error:
                raise StoreError(str(error)) from error
            except (sqlite3.OperationalError, OSError, MemoryError) as error:
                raise StoreError(f"Samples cannot use the disk for now: {error}.") from error
            except sqlite3.IntegrityError:
                raise
            except sqlite3.DatabaseError as error:
                self._report_loss("The store of samples is damaged, and starts again.")
                self._path.replace(self._damaged)
                self.changes += 1
                raise StoreError("The store of samples was damaged.") from error
