"""The alerts about the server itself: its clock and its disk."""

import shutil

from sqlmodel import col, select

from edgefleet_common.units import duration
from edgefleet_server.alerting.alerts import raise_alert, resolve
from edgefleet_server.domain.timeline import DAY, Timeline
from edgefleet_server.fleet import Fleet
from edgefleet_server.store.tables.alerts import Alert

AHEAD_SECONDS, BEHIND_SECONDS = 30 * DAY, 300  # A server is often off for a night or a holiday.
LOW_DISK_BYTES, ENOUGH_DISK_BYTES = 500 * 10**6, 1000 * 10**6
CODES = ("clock", "server_disk")


def watch_server(fleet: Fleet) -> None:
    """Raises and ends the server's own alerts. It writes only when something has changed."""
    with fleet.read() as work:
        query = select(Alert.code).where(col(Alert.resolved).is_(None), col(Alert.code).in_(CODES))
        raised = set(work.db.exec(query))
    free = min(shutil.disk_usage(it).free for it in (fleet.folder, fleet.blobs.folder))
    low = free < (ENOUGH_DISK_BYTES if "server_disk" in raised else LOW_DISK_BYTES)
    advice = "Make room, or run `edgefleet release collect`."
    problems = {
        "clock": _clock_problem(fleet.timekeeper.read(), fleet.timekeeper.system_clock()),
        "server_disk": f"The server has {free / 1e6:.0f} MB of disk free. {advice}"
        if low
        else None,
    }
    for code, problem in problems.items():
        if bool(problem) != (code in raised):
            with fleet.write() as work:
                if problem:
                    raise_alert(work, code, problem, subject="server", lasting=True)
                else:
                    resolve(work, code)


def _clock_problem(time: Timeline, reading: float) -> str | None:
    if time.behind_since is not None and (behind := time.now - reading) > BEHIND_SECONDS:
        return (
            f"The server's clock has gone back by {duration(behind)}, so the server counts the "
            "time by itself for now. Check the clock."
        )
    if (ahead := time.now - time.trusted) > AHEAD_SECONDS:
        return (
            f"The server's clock has moved ahead by {duration(ahead)}. If the server was switched "
            "off for that long, this passes in a day. If not, set the clock: nothing is lost."
        )
    return None
