"""Opens the database, brings its schema up to date, and hands out transactions."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.exc import DatabaseError
from sqlmodel import Session

from device_targets.errors import EdgefleetError

FILE = "fleet.db"


class Database:
    def __init__(self, path: Path) -> None:
        url = URL.create("sqlite", database=str(path))
        self.engine = create_engine(url, connect_args={"timeout": 30}, max_overflow=-1)
        self._writing = threading.Lock()  # Fairer and quicker than SQLite's polling.
        event.listen(self.engine, "connect", _configure)
        event.listen(self.engine, "begin", _begin)
        try:
            with self.write() as session:
                command.upgrade(migration_config(session.connection()), "head")
        except CommandError as error:
            raise EdgefleetError(f"{path} is from a later version. Upgrade Edgefleet.") from error
        except DatabaseError as error:
            raise EdgefleetError(f"Cannot open {path}: {error.orig}. Restore a backup.") from error

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Commits if the block succeeds. Writers take turns, so none acts on a stale read."""
        engine = self.engine.execution_options(writes=True)
        with self._writing, Session(engine, expire_on_commit=False) as session, session.begin():
            yield session

    def close(self) -> None:
        self.engine.dispose()


def migration_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "fleet_server.store:migrations")
    return config


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # The driver would begin too late; `_begin` does it instead.
    # FULL, because a sequence number that a power cut took back would be used twice.
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
    )


def _begin(connection: Connection) -> None:
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
