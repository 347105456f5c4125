"""The one failure that costs a build only a target, or only a recipe."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgefleet_common.errors import EdgefleetError


class RefusedError(EdgefleetError):
    """This artifact cannot be made. Other precisions and other targets are still tried."""

    code = "refused"


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns whatever a vendor's tool raises into a refusal: their errors share no base."""
    try:
        yield
    except (EdgefleetError, OSError):
        raise
    except Exception as error:
        raise RefusedError(f"{what}: {brief(str(error) or repr(error))}") from error


def brief(text: str, limit: int = 400) -> str:
    """A tool's message on one line. Its end usually names the cause."""
    line = " ".join(text.split())
    return line if len(line) <= limit else f"{line[: limit // 4]} ... {line[-limit * 3 // 4 :]}"
