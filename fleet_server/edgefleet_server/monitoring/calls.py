"""What callers got, as the API and the report show it."""

from pydantic import BaseModel

from edgefleet_ota.telemetry import Outcome
from edgefleet_server.domain.stats import Stats


class Calls(BaseModel):
    """Requests by their outcome, each counted once.

    A device of 0.1.0 counts only those that reached a model.
    """

    requests: int
    errors: int  # Sound requests that got no answer: the sum of the next four.
    failed: int  # 500.
    busy: int  # 503, because the queue was full.
    unavailable: int  # 503, because no worker was loaded.
    abandoned: int  # The caller gave up waiting.
    bad_input: int  # 4xx.
    model_failures: int  # Failed runs, whether or not another worker then answered.


def calls_of(stats: Stats) -> dict[str, int]:
    """Returns the fields of `Calls`."""
    got = {it.value: stats.by_outcome.get(it, 0) for it in Outcome if it is not Outcome.ANSWERED}
    return got | {
        "requests": stats.calls,
        "errors": stats.unanswered,
        "model_failures": stats.errors,
    }
