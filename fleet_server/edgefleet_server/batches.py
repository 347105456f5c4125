"""Splits long changes into short transactions, so that other writers can go in between."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import Table, bindparam, select
from sqlmodel import SQLModel

from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store.bulk import AT_ONCE, table_of

T = TypeVar("T")

AIM_SECONDS = 0.2
# A transaction costs as much as dozens of items, so on a busy host smaller ones would never end.
MIN_SIZE = 25


def in_batches(
    fleet: Fleet, items: Sequence[T], step: Callable[[Work, Sequence[T]], int], most: int = 250
) -> int:
    """Runs `step` on batches of the items, each in a transaction, and sums what it returns.

    Each batch is sized by how long the last one took.
    """
    at, size, total = 0, min(MIN_SIZE, most), 0
    job_began = time.monotonic()
    while at < len(items):
        fleet.database.priority.give_way(job_began)
        with fleet.write() as work:
            began = time.monotonic()
            total += step(work, items[at : at + size])
        took = max(time.monotonic() - began, 1e-6)
        at, size = at + size, min(most, 2 * size, max(MIN_SIZE, int(size * AIM_SECONDS / took)))
        if at < len(items):
            time.sleep(took / 2)  # Devices and pages need the processor too.
    return total


def rest_between(steps: Iterator[None], stopping: threading.Event | None = None) -> bool:
    """Runs each step, and rests after it so that other writers can go.

    Returns False if it was stopped.
    """
    began, stopping = time.monotonic(), stopping or threading.Event()
    for _ in steps:
        if stopping.wait(min(time.monotonic() - began, 0.5)):
            return False
        began = time.monotonic()
    return True


def purge(fleet: Fleet, model: type[SQLModel], *conditions: Any) -> Iterator[None]:
    """Deletes any number of rows, in one short transaction for each step.

    The rows are looked for outside that transaction.
    """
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
    """Deletes rows by their keys, if they still meet the conditions."""
    same = (column == bindparam(f"key_{column.name}") for column in table.primary_key)
    keys = [{f"key_{it.name}": row[it.name] for it in table.primary_key} for row in rows]
    work.db.connection().execute(table.delete().where(*same, *conditions), keys)
