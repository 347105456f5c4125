"""SQLite, set up so that a commit survives a power cut and a reader sees one moment."""

import os
import sqlite3
from contextlib import closing, suppress

from sqlalchemy import URL, Connection, Engine, create_engine, event


def open_engine(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": 30}, max_overflow=-1)
    event.listen(engine, "do_connect", lambda *_: _create_privately(str(url.database)))
    event.listen(engine, "connect", _configure)
    event.listen(engine, "begin", _begin)
    return engine


def empty_log(path: str) -> bool:
    """Empties the log, which holds old pages. It gives up at once if a reader still needs them."""
    with (
        closing(sqlite3.connect(path, timeout=0)) as connection,
        suppress(sqlite3.OperationalError),
    ):
        return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
    return False


def _create_privately(path: str) -> None:
    """Creates the file for its owner only. SQLite's log and shared memory take the same mode."""
    # Only a new file is opened, because closing any descriptor drops this process's locks on it.
    with suppress(OSError):  # If it is not there after this, SQLite says why.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # The driver would begin too late; `_begin` does it instead.
    # FULL, because a sequence number that a power cut took back would be used twice.
    # What is deleted is overwritten, because it may be an erased sample's.
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; "
        "PRAGMA secure_delete = ON;"
    )


def _begin(connection: Connection) -> None:
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
