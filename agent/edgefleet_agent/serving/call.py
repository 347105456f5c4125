"""One caller's request, from its arrival to its outcome."""

import re
import secrets
import time
from dataclasses import dataclass, field

from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.messages import Installed
from edgefleet_ota.telemetry import Outcome

PREDICTION_ID = re.compile(r"([0-9a-f]{12})-(\d{1,9}|none)-[0-9a-f]{16}")


class NotServingError(EdgefleetError):
    code = "not_serving"


class BusyError(NotServingError):
    code = "busy"


class AbandonedError(NotServingError):
    """The caller has gone, so nobody reads this."""

    code = "abandoned"


@dataclass(eq=False)
class Call:
    camera: str = ""
    arrived: float = field(default_factory=time.monotonic)
    queued: float = field(default_factory=time.monotonic)  # Once its body was whole.
    taken: float | None = None  # By its first worker.
    is_gone: bool = False
    answered_by: Installed | None = None
    outcome: Outcome | None = None


def prediction_id(installed: Installed, best: tuple[int, float] | None) -> str:
    return f"{installed.manifest[:12]}-{best[0] if best else 'none'}-{secrets.token_hex(8)}"


def outcome_of(error: BaseException) -> Outcome:
    kinds = {
        InputError: Outcome.BAD_INPUT,
        BusyError: Outcome.BUSY,
        AbandonedError: Outcome.ABANDONED,
        NotServingError: Outcome.UNAVAILABLE,
    }
    return next((it for kind, it in kinds.items() if isinstance(error, kind)), Outcome.FAILED)
