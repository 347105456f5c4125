"""What the server relies on, from SQLite and PostgreSQL alike."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlmodel import select

from edgefleet_common.errors import EdgefleetError
from edgefleet_server.store.columns import Table
from edgefleet_server.store.copying import copy_database
from edgefleet_server.store.database import Database, locate
from edgefleet_server.store.tables.access import AuditEntry
from edgefleet_server.store.tables.devices import Group
from edgefleet_server.store.tables.trust import Restoration


@pytest.fixture(params=["sqlite", "postgres"])
def connect(request, tmp_path):
    """Each call is as another process on the same database."""
    new = request.getfixturevalue("postgres").new() if request.param == "postgres" else {}
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(Database(locate(tmp_path, *new.values()))))


@pytest.fixture
def database(connect):
    (database := connect()).migrate()
    return database


@pytest.fixture
def spare(tmp_path):
    (tmp_path / "spare").mkdir()
    with closing(Database(locate(tmp_path / "spare"))) as database:
        database.migrate()
        yield database


def execute(database, statement):
    with database.write() as session:
        session.connection().exec_driver_sql(statement)


def test_the_migrations_make_the_schema_that_the_code_describes(database):
    with database.read() as session:
        context = MigrationContext.configure(session.connection())
        assert compare_metadata(context, Table.metadata) == []


def test_a_later_version_is_neither_opened_nor_copied(database, spare):
    execute(database, "UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(EdgefleetError, match="later version"):
        database.migrate()
    with pytest.raises(EdgefleetError, match="not from this version"):
        copy_database(database, spare)


def test_writers_take_turns_across_connections(database, connect):
    def count(own):
        for _ in range(25):
            with own.write() as session:
                session.get(Restoration, 0).root_version += 1

    with database.write() as session:
        session.add(Restoration(at=0, root_version=0))
    with ThreadPoolExecutor() as threads:
        list(threads.map(count, [connect() for _ in range(4)]))
    with database.read() as session:
        assert session.get(Restoration, 0).root_version == 100


def test_a_reader_sees_one_moment(database):
    with database.read() as reading:
        assert reading.exec(select(Group)).all() == []
        with database.write() as writing:
            writing.add(Group(name="late", select={}))
        assert reading.exec(select(Group)).all() == []


def test_any_text_is_stored_and_sorts_by_code_point(database):
    names = ["B", "a", "a-c", "ab", "y%s'\0z", "é"]
    with database.write() as session:
        session.add_all(Group(name=name, select={"k": name}) for name in reversed(names))
    with database.read() as session:
        groups = session.exec(select(Group).order_by(Group.name))
        assert [it.select["k"] for it in groups] == names
        assert session.get(Group, names[4])


@pytest.mark.slow
def test_a_copy_is_whole_and_numbering_goes_on(database, spare):
    entry = {"at": 1.25, "who": "a\0b", "action": "", "subject": ""}
    with spare.write() as session:
        session.add_all(AuditEntry(**entry) for _ in range(2500))
    copy_database(spare, database)
    with database.write() as session:
        session.add(AuditEntry(**entry))
    with database.read() as session:
        assert sorted(session.exec(select(AuditEntry.id))) == list(range(1, 2502))
    with pytest.raises(EdgefleetError, match="not empty"):
        copy_database(spare, database)
