"""Parts of sentences that many messages share."""

from collections.abc import Sequence


def name_some(names: Sequence[str], most: int, *, total: int | None = None) -> str:
    """Lists the first names and counts the rest. Give `total` if `names` is not all of them."""
    shown = names[:most]
    rest = (len(names) if total is None else total) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest > 0 else "")


def quote_some(names: Sequence[str], most: int = 8) -> str:
    """The same, for names from a user's file, which may be odd or long."""
    return name_some([repr(it[:60]) for it in names[:most]], most, total=len(names))
