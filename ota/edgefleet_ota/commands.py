"""One-off commands from the server to a device.

A command is signed for one run of the agent, and names a status that the agent has sent. So the
agent can tell its age with no calendar, and nobody can keep one to play it again later.
"""

from datetime import datetime, timezone
from enum import Enum
from typing import Annotated

import msgspec

from edgefleet_common.units import printable
from edgefleet_ota.formats import Count, format_field

MAX_RESULT_BYTES = 2**21
MAX_LINES = 5000


class Action(str, Enum):
    LOGS = "logs"  # Uploads a list of LogLine, as JSON in zstd.
    DIAGNOSE = "diagnose"  # Uploads a ZIP file.
    RESTART = "restart"
    SNAPSHOT = "snapshot"  # Uploads a JPEG file, if the device shares its inputs.


class LogQuery(msgspec.Struct, frozen=True, omit_defaults=True):
    lines: Annotated[int, msgspec.Meta(ge=1, le=MAX_LINES)] = 200  # The newest.
    since_seconds: Annotated[float, msgspec.Meta(ge=0)] | None = None
    after: int | None = None  # A line's `at`. The device then waits a little for a later one.


class LogLine(msgspec.Struct, frozen=True, array_like=True):
    at: Annotated[
        int, msgspec.Meta(ge=0, le=2**57)
    ]  # Microseconds since 1970, by the device's clock.
    level: str
    text: str

    def __str__(self) -> str:
        moment = datetime.fromtimestamp(self.at / 1e6, timezone.utc)
        return f"{moment:%Y-%m-%d %H:%M:%S}Z {self.level:7} {printable(self.text)}"


class Command(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: int = format_field()
    requires: tuple[str, ...] = ()
    device: str
    number: Count  # Rises for each device. It is also the ticket for the result's upload.
    action: str
    instance: str
    counter: Count  # Of a status of that instance,
    seconds: float  # after which it is valid for so long.
    query: LogQuery = LogQuery()
    camera: str = ""
