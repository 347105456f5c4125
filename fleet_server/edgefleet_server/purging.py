"""Deletes any number of rows without holding up other writers."""

import threading
import time
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Table, bindparam, select
from sqlmodel import SQLModel

from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store.bulk import AT_ONCE, table_of


def rest_between(steps: Iterator[None], stopping: threading.Event | None = None) -> bool:
    """Takes each step, then rests so that other writers get a turn. False if it was stopped."""
    began, stopping = time.monotonic(), stopping or threading.Event()
    for _ in steps:
        if stopping.wait(min(time.monotonic() - began, 0.5)):
            return False
        began = time.monotonic()
    return True


def purge(fleet: Fleet, model: type[SQLModel], *conditions: Any) -> Iterator[None]:
    """One short transaction at a time. The rows are looked for outside it."""
    table = table_of(model)
    query = select(*table.primary_key).where(*conditions).limit(AT_ONCE)
    while True:
        with fleet.read() as work:
            keys = [dict(it) for it in work.db.connection().execute(query).mappings()]
        if not keys:
            return
        with fleet.write() as work:
            delete_rows(work, table, keys, *conditions)
        yield


def delete_rows(work: Work, table: Table, rows: list[dict[str, Any]], *conditions: Any) -> None:
    """By their keys, if they still meet the conditions."""
    same = (column == bindparam(f"key_{column.name}") for column in table.primary_key)
    keys = [{f"key_{it.name}": row[it.name] for it in table.primary_key} for row in rows]
    work.db.connection().execute(table.delete().where(*same, *conditions), keys)
