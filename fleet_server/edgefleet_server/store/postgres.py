"""PostgreSQL, with SQLite's guarantees: writers take turns, and a reader sees one moment.

Writers that keep to devices of their own may work side by side, as replicas do when they hear
devices. Each locks its devices in order, and the fleet's totals last, so none can deadlock.
"""

from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, func, select
from sqlalchemy.orm import Session

WRITERS_LOCK = int.from_bytes(b"edgeflee")
TOTALS_LOCK, LEADER_LOCK, FIRST_REPLICA_LOCK = (WRITERS_LOCK + it for it in (1, 2, 3))
# A replica that freezes, or vanishes from the network, must not keep its locks.
_SESSION = (
    "SET idle_in_transaction_session_timeout = '10min'; SET tcp_keepalives_idle = 10; "
    "SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"
)
# Without these, a database that vanishes from the network would hold a thread for a quarter hour.
_TIMEOUTS = {
    "connect_timeout": "10",
    "keepalives_idle": "20",
    "keepalives_interval": "5",
    "tcp_user_timeout": "40000",
}


def open_engine(url: URL) -> Engine:
    engine = create_engine(
        url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **url.query}),
        pool_pre_ping=True,
        pool_size=10,
        max_overflow=50,
    )
    event.listen(engine, "connect", _configure)
    event.listen(engine, "begin", _begin)
    event.listen(engine, "before_cursor_execute", _without_nul, retval=True)
    return engine


def take_turn_at_totals(session: Session) -> None:
    if session.get_bind().dialect.name == "postgresql":
        session.execute(select(func.pg_advisory_xact_lock(TOTALS_LOCK)))


def _configure(connection: Any, _: object) -> None:
    connection.execute(_SESSION)
    connection.commit()


def _begin(connection: Connection) -> None:
    options = connection.get_execution_options()
    if options.get("writes"):
        lock = "pg_advisory_xact_lock" + "_shared" * options.get("beside_others", False)
        # Any stricter level would take its snapshot before the wait, and so miss the last writer.
        connection.exec_driver_sql(
            f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT {lock}({WRITERS_LOCK})",
            execution_options={"no_parameters": True},
        )
    else:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")


def _without_nul(
    _connection: object, _cursor: object, statement: str, parameters: Any, *_: object
) -> tuple[str, Any]:
    """Replaces NUL characters, which PostgreSQL refuses and a device's error may hold."""

    def clean(row: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value.replace("\0", "\ufffd") if isinstance(value, str) else value
            for name, value in row.items()
        }

    if isinstance(parameters, dict):
        return statement, clean(parameters)
    return statement, parameters and [clean(row) for row in parameters]
