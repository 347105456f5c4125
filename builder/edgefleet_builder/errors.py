"""The error that stops one target or one recipe, but not the whole build."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgefleet_common.errors import EdgefleetError


class RefusedError(EdgefleetError):
    """This artifact cannot be made. Other precisions and other targets are still tried."""

    code = "refused"


@contextmanager
def refuse_on_error(what: str) -> Iterator[None]:
    """Turns any error of a vendor's tool into RefusedError. Such errors share no base class."""
    try:
        yield
    except (EdgefleetError, OSError):
        raise
    except Exception as error:
        raise RefusedError(f"{what}: {one_line(str(error) or repr(error))}") from error


def one_line(text: str, limit: int = 400) -> str:
    """Shortens a tool's message to one line. The end is kept, as it usually names the cause."""
    line = " ".join(text.split())
    return line if len(line) <= limit else f"{line[: limit // 4]} ... {line[-limit * 3 // 4 :]}"
