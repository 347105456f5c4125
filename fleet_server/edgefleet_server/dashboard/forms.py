"""What forms share: typed text as values, and the reply that tells a page what to do next."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from edgefleet_common.errors import InputError
from edgefleet_common.units import parse_pairs
from edgefleet_server.api import mistakes

T = TypeVar("T", bound=BaseModel)
MAX_TYPED = 8000


class Done(BaseModel):
    message: str = ""
    go: str | None = None
    reveal: str | None = None  # Shown once, to be copied.


def typed_pairs(text: str) -> dict[str, str]:
    """From `site=north, line=3`. A value ends only where the next key begins."""
    if len(text) > MAX_TYPED:
        raise InputError(f"Labels may take at most {MAX_TYPED} characters.")
    text = " ".join(text.split()).strip(",; ")
    return parse_pairs(re.split(r"[,; ]{1,3}(?=[\w./-]{1,63} ?=)", text) if text else [])


def checked(kind: type[T], **fields: Any) -> T:
    """The API's own body, under its own limits."""
    try:
        return kind(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(mistakes.in_words(first, first["loc"])) from error
