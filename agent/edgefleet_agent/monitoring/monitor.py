"""Spools metrics and the device's vital signs, and runs the benchmarks that the server asks for."""

import os
import shutil
import statistics
import time
from contextlib import suppress
from functools import partial

import psutil
from msgspec.structs import replace

from edgefleet_agent import heap
from edgefleet_agent.core import Core
from edgefleet_agent.device import Device
from edgefleet_agent.monitoring.benchmark import measure_all
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.telemetry import Vitals
from edgefleet_targets.sensors import Readings, Sensors

SAMPLE_SECONDS = 5  # Of power, which swings with the work.
VITALS_EVERY_HEARTBEATS = 2


class Monitor:
    def __init__(self, device: Device) -> None:
        self._core = device.core
        self._sensors: Sensors | None = None
        self._watts: list[float] = []
        self._metrics_at = self._vitals_at = time.monotonic()
        self._cpu_seconds = _cpu_seconds()
        self._requests = 0

    @staticmethod
    def period(core: Core) -> float:
        return min(SAMPLE_SECONDS, core.settings.heartbeat_seconds)

    def run_once(self) -> None:
        core, now = self._core, time.monotonic()
        sensors = self._sensors = self._sensors or Sensors(core.settings.sensor_root)
        heartbeat = core.settings.heartbeat_seconds
        vitals_due = now - self._vitals_at >= VITALS_EVERY_HEARTBEATS * heartbeat
        readings = sensors.read() if vitals_due or sensors.measure_power else Readings()
        self._watts += [] if readings.watts is None else [readings.watts]
        if now - self._metrics_at >= heartbeat:
            self._metrics_at = now
            core.spool_metrics()
        if vitals_due:
            core.vitals = self._vitals(readings, now)
            core.spool.add(core.vitals)
        self._benchmark_if_asked()
        heap.trim()

    def _vitals(self, readings: Readings, now: float) -> Vitals:
        seconds, cpu_seconds, memory = (
            now - self._vitals_at,
            _cpu_seconds(),
            psutil.virtual_memory(),
        )
        requests = sum(it.runs for s in self._core.stations.values() for it in s.totals().values())
        watts = statistics.fmean(self._watts) if self._watts else None
        answered = max(0, requests - self._requests)
        vitals = Vitals(
            seconds=round(seconds, 1),
            cpu=round(psutil.cpu_percent() / 100, 3),
            agent_cores=round(max(0, cpu_seconds - self._cpu_seconds) / seconds, 3),
            memory_bytes=memory.total,
            memory_free_bytes=memory.available,
            disk_free_bytes=shutil.disk_usage(self._core.folder).free,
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

    def _benchmark_if_asked(self) -> None:
        journal = self._core.journal
        if (asked := journal.state.benchmark_asked) != journal.state.benchmark_done:
            try:
                measure_all(self._core)
            except EdgefleetError as error:
                self._core.check_running()
                self._core.tell("benchmark_failed", f"The benchmark failed. {error}")
            journal.change(partial(replace, benchmark_done=asked), even_if_unsaved=True)


def _cpu_seconds() -> float:
    """Of the agent with its children, living and dead."""
    total = sum(os.times()[:4])
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total
