"""What forms share: checking typed values, and the reply that tells a page what to do next."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from edgefleet_common.errors import InputError
from edgefleet_server.api import validation

T = TypeVar("T", bound=BaseModel)


class Done(BaseModel):
    message: str = ""
    go: str | None = None
    reveal: str | None = None  # Shown once, to be copied,
    note: str = ""  # with this above it.


def checked(kind: type[T], **fields: Any) -> T:
    """Builds one of the API's request bodies, and explains a value that it refuses."""
    try:
        return kind(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(validation.in_words(first, first["loc"])) from error
