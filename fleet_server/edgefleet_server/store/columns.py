"""What the tables share."""

from typing import Any

import msgspec
from sqlalchemy import BigInteger, Dialect, Integer, Text, TypeDecorator
from sqlmodel import Field, SQLModel

LAST_ID = 2**31 - 1  # PostgreSQL refuses even to compare an id with more.


class Table(SQLModel):
    model_config = SQLModel.model_config | {"arbitrary_types_allowed": True}


class _Document(TypeDecorator[Any]):
    impl = Text
    cache_ok = True

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self.kind, self._decode = kind, msgspec.json.Decoder(kind).decode

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else msgspec.json.encode(value).decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else self._decode(value)


def document(kind: Any, **options: Any) -> Any:
    """Declares a column that stores a `kind` as JSON. To change it, assign a new value."""
    column: Any = _Document(kind)
    return Field(sa_type=column, **options)


def large(**options: Any) -> Any:
    """Declares an integer column that may need 64 bits."""
    column: Any = BigInteger().with_variant(Integer, "sqlite")  # Only that type numbers its rows.
    return Field(sa_type=column, **options)
