"""What the server keeps of a build's report. It is shown to operators, and decides nothing.

Timings differ from run to run, so they cannot be in a manifest, whose bytes must not.
"""

import msgspec
from msgspec.structs import replace

from edgefleet_ota.messages import Text

REPORT_FILE, REPORT_PAGE = "report.json", "report.html"
MAX_REPORT_BYTES = 4 * 2**20
MOST_REMARKS, LONGEST_REMARK = 50, 2000


class Timing(msgspec.Struct, frozen=True):
    p50_ms: float
    p95_ms: float
    method: Text
    stand_in: bool


class BuildFigures(msgspec.Struct, frozen=True):
    target: str
    status: str
    interval: tuple[float, float] | None = None  # Of the drop, in points: paired, at 95%.
    performance: Timing | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # Of the whole build. A report holds them once, at its top.


class BuildReport(msgspec.Struct):
    name: str
    version: str
    artifacts: tuple[BuildFigures, ...]
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """The server keeps figures by artifact, and a later build can add a target."""
        self.artifacts = tuple(
            replace(it, notes=_bounded(it.notes), warnings=_bounded(self.warnings))
            for it in self.artifacts
        )


def _bounded(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(it[:LONGEST_REMARK] for it in texts[:MOST_REMARKS])
