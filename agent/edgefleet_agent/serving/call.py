"""Sessions and their calls, as the agent sees them: from an input's arrival to its results."""

import itertools
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from edgefleet_agent.serving.wire import Answer, Infer, Payload, Request
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.messages import Installed
from edgefleet_ota.telemetry import Outcome
from edgefleet_targets.tasks import Tuning

PREDICTION_ID = re.compile(r"([0-9a-f]{12})-(\d{1,9}|none)-[0-9a-f]{16}")


class UnknownModelError(EdgefleetError):
    code = "unknown_model"


class NotServingError(EdgefleetError):
    code = "not_serving"


class BusyError(NotServingError):
    code = "busy"


class AbandonedError(NotServingError):
    """The caller has gone, so nobody reads this."""

    code = "abandoned"


@dataclass(eq=False)
class Session:
    """Inputs that belong together, such as a camera's frames. A program may keep state for them.

    The state lives in the worker. In any other worker that its inputs reach, it starts afresh.
    """

    id: int = field(default_factory=itertools.count().__next__)
    has_ended: bool = False

    def close(self) -> None:
        """Never waits. Each worker hears of it before its next request."""
        self.has_ended = True


class Reply(NamedTuple):
    """One result. The agent passes its body on without reading it."""

    id: str
    installed: Installed
    answer: Answer
    body: memoryview

    @classmethod
    def of(cls, installed: Installed, answer: Answer, body: memoryview) -> "Reply":
        best = answer.signals.best
        identity = f"{installed.manifest[:12]}-{best[0] if best else 'none'}-{secrets.token_hex(8)}"
        return cls(identity, installed, answer, body)

    def document(self, model: str) -> dict[str, object]:
        """The reply as /v1 gives it."""
        about = {"model": model, "version": self.installed.version, "id": self.id}
        if not self.answer.key:
            return {**about, **msgspec.json.decode(self.body)}
        return {**about, self.answer.key: msgspec.Raw(self.body)}


class Served(NamedTuple):
    """An input with its last result."""

    model: str
    camera: str
    request: Request
    data: Payload
    reply: Reply

    @property
    def predictions(self) -> bytes:
        """The release's own, as JSON. Through /v2 they must have been asked for."""
        return self.reply.answer.predictions or bytes(self.reply.body)

    @property
    def is_raw(self) -> bool:
        return isinstance(self.request, Infer)

    @property
    def size(self) -> int:
        return len(self.data) + len(self.reply.body)


def sample_id(prediction_id: str) -> str:
    return prediction_id.rpartition("-")[2]


@dataclass(eq=False)
class Call:
    """One input of a session."""

    camera: str = ""
    session: Session | None = None  # Without one, the input has a session to itself.
    on_result: Callable[[Reply], None] | None = None  # Takes each result before the last.
    version: str | None = None  # The only one that may answer.
    tuning: Tuning | None = None  # The caller's or the camera's, over the model's.
    is_raw: bool = False  # It came through /v2.
    arrived: float = field(default_factory=time.monotonic)
    queued: float = field(default_factory=time.monotonic)  # Once its body was whole.
    taken: float | None = None  # By its first worker.
    streamed: float | None = None  # When `on_result` was last called.
    is_gone: bool = False  # Set this to cancel it.
    answered_by: Installed | None = None
    outcome: Outcome | None = None


def outcome_of(error: BaseException) -> Outcome:
    kinds = {
        InputError: Outcome.BAD_INPUT,
        BusyError: Outcome.BUSY,
        AbandonedError: Outcome.ABANDONED,
        NotServingError: Outcome.UNAVAILABLE,
    }
    return next((it for kind, it in kinds.items() if isinstance(error, kind)), Outcome.FAILED)
