"""Spools metrics, counts and vital signs, and runs the benchmarks that the server asks for."""

import os
import shutil
import statistics
import time
from contextlib import suppress
from pathlib import Path

import psutil

from edgefleet_agent import heap
from edgefleet_agent.monitoring.benchmark import Benchmarks
from edgefleet_agent.monitoring.counts import CountReporter
from edgefleet_agent.monitoring.feedback import LabelFeedback
from edgefleet_agent.serving.dispatcher import Dispatchers
from edgefleet_agent.settings import LiveSettings
from edgefleet_agent.state.spool import Spool
from edgefleet_ota.telemetry import Vitals
from edgefleet_targets.sensors import Readings, Sensors

SAMPLE_SECONDS = 5  # Of power, which swings with the work.
VITALS_EVERY_HEARTBEATS = 2


class Monitor:
    def __init__(
        self,
        folder: Path,
        settings: LiveSettings,
        dispatchers: Dispatchers,
        labels: LabelFeedback,
        spool: Spool,
        benchmarks: Benchmarks,
        counts: CountReporter,
    ) -> None:
        self._folder, self._settings, self._dispatchers = folder, settings, dispatchers
        self._labels, self._spool, self._benchmarks = labels, spool, benchmarks
        self._counts = counts
        self.period = min(SAMPLE_SECONDS, settings.now.heartbeat_seconds)
        self.vitals: Vitals | None = None
        self._sensors: Sensors | None = None
        self._watts: list[float] = []
        self._metrics_at = self._vitals_at = time.monotonic()
        self._cpu_seconds = _cpu_seconds()
        self._requests = 0

    def spool_metrics(self) -> None:
        self._counts.spool()
        self._spool_traffic()

    def _spool_traffic(self) -> None:
        for dispatcher in self._dispatchers.all.values():
            for metrics in dispatcher.take_metrics(summaries=self._settings.now.summaries):
                self._spool.add(metrics)
        for feedback in self._labels.take():
            self._spool.add(feedback)

    def run_once(self) -> None:
        now = time.monotonic()
        sensors = self._sensors = self._sensors or Sensors(self._settings.now.sensor_root)
        heartbeat = self._settings.now.heartbeat_seconds
        vitals_due = now - self._vitals_at >= VITALS_EVERY_HEARTBEATS * heartbeat
        readings = sensors.read() if vitals_due or sensors.measure_power else Readings()
        self._watts += [] if readings.watts is None else [readings.watts]
        if now - self._metrics_at >= heartbeat:
            self._metrics_at = now
            self._counts.spool_if_due()
            self._spool_traffic()
        if vitals_due:
            self.vitals = self._vitals(readings, now)
            self._spool.add(self.vitals)
        self._benchmarks.run_if_asked()
        heap.trim()

    def _vitals(self, readings: Readings, now: float) -> Vitals:
        seconds, cpu_seconds, memory = (
            now - self._vitals_at,
            _cpu_seconds(),
            psutil.virtual_memory(),
        )
        requests = sum(
            it.runs for s in self._dispatchers.all.values() for it in s.totals().values()
        )
        watts = statistics.fmean(self._watts) if self._watts else None
        answered = max(0, requests - self._requests)
        vitals = Vitals(
            seconds=round(seconds, 1),
            cpu=round(psutil.cpu_percent() / 100, 3),
            agent_cores=round(max(0, cpu_seconds - self._cpu_seconds) / seconds, 3),
            memory_bytes=memory.total,
            memory_free_bytes=memory.available,
            disk_free_bytes=shutil.disk_usage(self._folder).free,
            celsius=readings.celsius,
            gpu=readings.gpu,
            watts=None if watts is None else round(watts, 3),
            joules_per_inference=round(watts * seconds / answered, 4)
            if watts and answered
            else None,
        )
        self._vitals_at, self._cpu_seconds, self._requests = now, cpu_seconds, requests
        self._watts = []
        return vitals


def _cpu_seconds() -> float:
    """The CPU time of the agent with its children, living and dead."""
    total = sum(os.times()[:4])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total
