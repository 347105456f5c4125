from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from sqlalchemy import text

from edgefleet_server.store import priority
from edgefleet_server.store.database import Database, locate


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setattr(priority, "MAX_PAUSE_SECONDS", 600)
    yield (opened := Database(locate(tmp_path)))
    opened.close()


def ask(open_session):
    with open_session() as session:
        return session.scalar(text("SELECT 7"))


def test_only_the_long_reads_of_other_threads_wait_for_a_rollback(database, monkeypatch):
    with ThreadPoolExecutor() as pool:
        with database.priority.claimed():
            monkeypatch.setattr(priority, "LONG_SECONDS", 600)
            assert pool.submit(ask, database.read).result(30) == 7
            monkeypatch.setattr(priority, "LONG_SECONDS", -1)
            long_read = pool.submit(ask, database.read)
            assert (ask(database.read), pool.submit(ask, database.write).result(30)) == (7, 7)
            assert not wait([long_read], 0.2).done
        assert long_read.result(30) == 7


def test_a_rollback_that_lasts_holds_nobody_for_ever(database, monkeypatch):
    monkeypatch.setattr(priority, "LONG_SECONDS", -1)
    monkeypatch.setattr(priority, "MAX_PAUSE_SECONDS", 0.05)
    with ThreadPoolExecutor() as pool, database.priority.claimed():
        assert pool.submit(ask, database.read).result(30) == 7
