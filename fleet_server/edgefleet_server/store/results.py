"""The rows that a query finds, for callers that must not write or change SQL."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from sqlmodel import Session, func, select
from sqlmodel.sql.expression import SelectOfScalar

T = TypeVar("T")


class Results(Generic[T]):
    """A query that has not run yet. Use it within the transaction that made it."""

    def __init__(self, db: Session, query: SelectOfScalar[T]) -> None:
        self._db, self._query = db, query

    def count(self) -> int:
        unordered = self._query.order_by(None).subquery()
        return self._db.exec(select(func.count()).select_from(unordered)).one()

    def page(self, offset: int, limit: int) -> Sequence[T]:
        return self._db.exec(self._query.offset(offset).limit(limit)).all()

    def first(self, limit: int) -> Sequence[T]:
        return self._db.exec(self._query.limit(limit)).all()

    def all(self) -> Sequence[T]:
        return self._db.exec(self._query).all()
