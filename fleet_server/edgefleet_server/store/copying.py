"""Copies one moment of a database into an empty one, of either kind."""

from alembic.migration import MigrationContext
from sqlalchemy import Connection, MetaData, Table, func, select

from edgefleet_common.errors import EdgefleetError
from edgefleet_server.store import tables
from edgefleet_server.store.database import Database

BATCH_ROWS = 1000


def copy_database(source: Database, target: Database) -> None:
    """Copies all of a database, or nothing. Documents go as text, so that no field is lost."""
    target.migrate()
    with source.read() as reading, target.write() as writing:
        old, new = reading.connection(), writing.connection()
        if _revision(old) != _revision(new):
            raise EdgefleetError(
                f"{source.name} is not from this version. Use the Edgefleet that its server runs."
            )
        (schema := MetaData()).reflect(new, only=tables.names())
        if any(new.execute(select(it).limit(1)).first() for it in schema.sorted_tables):
            raise EdgefleetError(f"{target.name} is not empty. Give a new database.")
        for table in schema.sorted_tables:
            query = select(table).order_by(*table.primary_key)
            rows = old.execute(query.execution_options(yield_per=BATCH_ROWS)).mappings()
            for batch in rows.partitions():
                new.execute(table.insert(), [dict(row) for row in batch])
            if not target.is_file:
                _resume_numbering(new, table)


def _revision(connection: Connection) -> str | None:
    return MigrationContext.configure(connection).get_current_revision()


def _resume_numbering(connection: Connection, table: Table) -> None:
    if (column := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(f'"{table.name}"', column.name)
        connection.execute(select(func.setval(sequence, func.max(column))))
