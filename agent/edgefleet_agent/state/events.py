"""Reports what happens on the device, to its log and to the server."""

import logging
from collections.abc import Callable

from edgefleet_agent.state.spool import Spool
from edgefleet_ota.messages import MAX_TEXT
from edgefleet_ota.telemetry import CAMERA_FAULTS, Body, Event

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # A command that keeps no log says for itself what happened.

# Every other event tells of trouble, and is logged as a warning.
_ORDINARY = {
    *CAMERA_FAULTS.values(),  # Their ends.
    *("certificate_renewed", "committed", "output_back", "restarting", "sealed", "tpm_back"),
    *("handing_over", "shadowing", "stopping_first", "switched", "switching", "snapshot_sent"),
}


class Events:
    def __init__(self, spool: Spool, wake_link: Callable[[], None]) -> None:
        self._spool, self._wake_link = spool, wake_link

    def report(
        self,
        code: str,
        message: str,
        model: str | None = None,
        version: str | None = None,
        camera: str | None = None,
    ) -> None:
        """Log an event, and queue it for the server."""
        level = logging.INFO if code in _ORDINARY else logging.WARNING
        release = f"{model}:{version}: " if version else ""
        log.log(level, "%s%s", release, message, extra={"subject": (code, model, camera)})
        self.send(Event(code, message[:MAX_TEXT], model, version, camera))

    def send(self, record: Body) -> None:
        """Queue a record for the server, to go at once if the device is connected."""
        self._spool.add(record)
        self._wake_link()
