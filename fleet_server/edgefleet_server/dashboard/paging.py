"""One page of a long list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Query
from sqlalchemy import Select, func, select

from edgefleet_server.fleet import Work

T = TypeVar("T")
ROWS = 50

PageNumber = Annotated[int, Query(ge=1, le=10**7)]


@dataclass(frozen=True)
class Listing(Generic[T]):
    items: Sequence[T]
    total: int
    page: int
    rows: int

    @property
    def pages(self) -> int:
        return last_page(self.total, self.rows)

    @property
    def first(self) -> int:
        return (self.page - 1) * self.rows + 1


def of_query(work: Work, query: Select[Any], page: int, rows: int = ROWS) -> Listing[Any]:
    """Past the end it gives the last page, because a live list can shrink under its reader."""
    total = count(work, query)
    page = min(page, last_page(total, rows))
    items = work.db.exec(query.offset((page - 1) * rows).limit(rows)).all()  # type: ignore[call-overload]
    return Listing(items, total, page, rows)


def of_list(items: Sequence[T], page: int, rows: int = ROWS) -> Listing[T]:
    page = min(page, last_page(len(items), rows))
    return Listing(items[(page - 1) * rows : page * rows], len(items), page, rows)


def count(work: Work, query: Select[Any]) -> int:
    return work.db.scalar(select(func.count()).select_from(query.order_by(None).subquery())) or 0


def last_page(total: int, rows: int) -> int:
    return max(1, -(-total // rows))
