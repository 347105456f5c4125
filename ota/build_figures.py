"""What the server keeps of a build's report. It is shown to operators, and decides nothing.

Timings differ from run to run, so they cannot be in a manifest, whose bytes must not.
"""

import msgspec

from ota.messages import Text

REPORT_FILE, REPORT_PAGE = "report.json", "report.html"
MAX_REPORT_BYTES = 4 * 2**20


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


class BuildReport(msgspec.Struct, frozen=True):
    name: str
    version: str
    artifacts: tuple[BuildFigures, ...]
