"""One page of a long list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from fastapi import Query

from edgefleet_server.store.results import Results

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


def of_results(results: Results[T], page: int, rows: int = ROWS) -> Listing[T]:
    """Returns one page. Past the end it is the last, because a live list can shrink."""
    total = results.count()
    page = min(page, last_page(total, rows))
    return Listing(results.page((page - 1) * rows, rows), total, page, rows)


def of_list(items: Sequence[T], page: int, rows: int = ROWS) -> Listing[T]:
    page = min(page, last_page(len(items), rows))
    return Listing(items[(page - 1) * rows : page * rows], len(items), page, rows)


def last_page(total: int, rows: int) -> int:
    return max(1, -(-total // rows))
