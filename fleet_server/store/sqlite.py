"""SQLite, set up so that a commit survives a power cut and a reader sees one moment."""

import sqlite3

from sqlalchemy import URL, Connection, Engine, create_engine, event


def open_engine(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": 30}, max_overflow=-1)
    event.listen(engine, "connect", _configure)
    event.listen(engine, "begin", _begin)
    return engine


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # The driver would begin too late; `_begin` does it instead.
    # FULL, because a sequence number that a power cut took back would be used twice.
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
    )


def _begin(connection: Connection) -> None:
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
