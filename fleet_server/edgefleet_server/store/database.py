"""Opens the database, brings its schema up to date, and hands out transactions."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, event, make_url
from sqlalchemy.exc import DatabaseError, OperationalError
from sqlmodel import Session

from edgefleet_common.errors import EdgefleetError
from edgefleet_server.errors import StoreError
from edgefleet_server.settings import SQLITE
from edgefleet_server.store import postgres, sqlite
from edgefleet_server.store.priority import Priority

FILE = "fleet.db"


class _FairLock:
    """A lock that goes to whoever has waited longest, so that a run of batches starves nobody."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: deque[object] = deque()

    @contextmanager
    def taken(self) -> Iterator[None]:
        ticket = object()
        try:
            with self._changed:
                self._line.append(ticket)
                self._changed.wait_for(lambda: self._line[0] is ticket)
            yield
        finally:
            with self._changed:
                self._line.remove(ticket)
                self._changed.notify_all()


class Database:
    def __init__(self, url: URL) -> None:
        self.is_file = url.drivername == SQLITE
        self.name = name_of(url)
        self.engine = (sqlite if self.is_file else postgres).open_engine(url)
        self.priority = Priority()
        self._writing = _FairLock()
        event.listen(self.engine, "before_cursor_execute", self._give_way)

    def migrate(self) -> None:
        try:
            with self.write() as session:
                command.upgrade(migration_config(session.connection()), "head")
        except CommandError as error:
            raise EdgefleetError(
                f"{self.name} is from a later version. Upgrade Edgefleet."
            ) from error
        except DatabaseError as error:
            advice = " Restore a backup." if self.is_file else ""
            raise EdgefleetError(f"Cannot open {self.name}: {_cause(error)}.{advice}") from error

    @contextmanager
    def read(self) -> Iterator[Session]:
        engine = self.engine.execution_options(reading_since=time.monotonic())
        with self._explaining(), Session(engine) as session:
            yield session

    @contextmanager
    def write(self, *, beside_others: bool = False) -> Iterator[Session]:
        """Opens a transaction that commits if the block succeeds.

        Writers take turns, so none acts on a stale read.
        """
        engine = self.engine.execution_options(writes=True, beside_others=beside_others)
        with (
            self._explaining(),
            self._writing.taken(),
            Session(engine, expire_on_commit=False) as session,
            session.begin(),
        ):
            session.connection()  # Take the turn now, not at the first statement.
            yield session

    def empty_log(self, tries: int = 1) -> None:
        """Leaves no copy of deleted rows beside a SQLite file. PostgreSQL's log is its keeper's."""
        for attempt in range(tries if self.is_file else 0):
            time.sleep(0.05 * attempt)
            with self._writing.taken():
                if sqlite.empty_log(str(self.engine.url.database)):
                    return

    def close(self) -> None:
        self.engine.dispose()

    def _give_way(self, connection: Connection, *_: object) -> None:
        if began := connection.get_execution_options().get("reading_since"):
            self.priority.give_way(began)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OperationalError as error:
            raise StoreError(f"Cannot use the database {self.name}: {_cause(error)}.") from error


def locate(folder: Path, setting: str = SQLITE) -> URL:
    if setting == SQLITE:
        return URL.create(SQLITE, database=str(folder / FILE))
    return make_url(setting)


def name_of(url: URL) -> str:
    """Names a database for messages, with no password."""
    return str(url.database if url.drivername == SQLITE else url.set(query={}))


def migration_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "edgefleet_server.store:migrations")
    return config


def _cause(error: DatabaseError) -> str:
    return str(error.orig).partition("\n")[0].rstrip(".")
