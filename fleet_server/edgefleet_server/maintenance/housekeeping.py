"""The server's regular work on its own stores: keeping the time, and tidying."""

import logging
import threading

from edgefleet_common.units import duration
from edgefleet_server.alerting import webhook_sender
from edgefleet_server.batches import rest_between
from edgefleet_server.commands import queue, uploads
from edgefleet_server.domain.timeline import DAY, Timeline
from edgefleet_server.fleet import Fleet
from edgefleet_server.governance import audit
from edgefleet_server.intake import telemetry
from edgefleet_server.maintenance import redating
from edgefleet_server.monitoring import device_alerts, retention
from edgefleet_server.registry import collection, file_cleanup
from edgefleet_server.samples import erasing

log = logging.getLogger(__name__)

SAVE_SECONDS = 60  # Running time that a crash loses only makes things seem newer.


class Housekeeping:
    def __init__(self, fleet: Fleet, stopping: threading.Event) -> None:
        self._fleet, self._stopping = fleet, stopping
        self._saved: Timeline | None = None
        self._strays_dropped = 0.0

    def save_time(self) -> None:
        with self._fleet.write(devices=()) as work:
            self._fleet.timekeeper.save(work.db)
        self._saved = work.time

    def save_time_if_due(self) -> None:
        now, saved = self._fleet.timekeeper.read(), self._saved
        if (
            saved is None
            or now.ran - saved.ran > SAVE_SECONDS
            or (now.stretches[-1].ran, now.mistakes) != (saved.stretches[-1].ran, saved.mistakes)
        ):
            self.save_time()

    def correct_dates(self) -> None:
        """Corrects the dates that were stored while the clock was ahead, once it is back."""
        mistakes = self._fleet.timekeeper.read().mistakes
        if mistakes and rest_between(redating.steps(self._fleet, mistakes), self._stopping):
            ahead = duration(max(it.ahead for it in mistakes))
            message = (
                f"The clock was {ahead} ahead. The dates stored meanwhile have been put right."
            )
            log.warning("%s", message)
            with self._fleet.write() as work:
                audit.record(work, audit.SERVER, "clock", message)
            self._fleet.timekeeper.forget(mistakes)

    def tidy(self) -> None:
        fleet = self._fleet
        for steps in (
            device_alerts.watch_connections,
            retention.compact,
            telemetry.forget_old_records,
            collection.forget_permits,
            webhook_sender.give_up_old,
            queue.forget_old,
            erasing.expire,
        ):
            if not rest_between(steps(fleet), self._stopping):
                return
        file_cleanup.sweep_files(fleet)
        uploads.delete_old(fleet)
        if abs(fleet.clock() - self._strays_dropped) > DAY:  # It lists every sample's files.
            erasing.drop_strays(fleet)
            self._strays_dropped = fleet.clock()
