"""PostgreSQL, with SQLite's guarantees: writers take turns, and a reader sees one moment."""

from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event

WRITERS_LOCK = int.from_bytes(b"edgeflee")
# Without these, a database that vanishes from the network would hold a thread for a quarter hour.
_PATIENCE = {
    "connect_timeout": "10",
    "keepalives_idle": "20",
    "keepalives_interval": "5",
    "tcp_user_timeout": "40000",
}


def open_engine(url: URL) -> Engine:
    engine = create_engine(
        url.set(drivername="postgresql+psycopg", query={**_PATIENCE, **url.query}),
        pool_pre_ping=True,
        pool_size=10,
        max_overflow=50,
    )
    event.listen(engine, "begin", _begin)
    event.listen(engine, "before_cursor_execute", _without_nul, retval=True)
    return engine


def _begin(connection: Connection) -> None:
    if connection.get_execution_options().get("writes"):
        # Any stricter level would take its snapshot before the wait, and so miss the last writer.
        connection.exec_driver_sql(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
            f"SELECT pg_advisory_xact_lock({WRITERS_LOCK})",
            execution_options={"no_parameters": True},
        )
    else:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")


def _without_nul(
    _connection: object, _cursor: object, statement: str, parameters: Any, *_: object
) -> tuple[str, Any]:
    """PostgreSQL refuses that character, and one in a device's error must not cost its report."""

    def clean(row: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value.replace("\0", "\ufffd") if isinstance(value, str) else value
            for name, value in row.items()
        }

    if isinstance(parameters, dict):
        return statement, clean(parameters)
    return statement, parameters and [clean(row) for row in parameters]
