"""Temperatures, power and GPU load, from a board's files under /sys.

Some sensors fail, some lie and some never return. Each is read in a thread of its own, and one
that is still out is not asked again.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from edgefleet_targets.sensors.discovery import Sensor, find_sensors

PATIENCE_SECONDS = 0.5
BOARD_RAILS = ("VIN", "VDD_IN", "POM_5V_IN")  # On a Jetson, one of these carries all the others.
_BELIEVABLE = {"celsius": (-55, 150), "watts": (0, 2000), "gpu": (0, 1)}


class Readings(msgspec.Struct, frozen=True, omit_defaults=True):
    celsius: dict[str, float] = {}
    watts: float | None = None  # The board's, or else the sum of the rails that are measured.
    gpu: float | None = None  # Its load, from 0 to 1.


class Sensors:
    def __init__(self, root: Path = Path("/sys")) -> None:
        self._sensors = find_sensors(root)
        self._readers: dict[Sensor, threading.Thread] = {}
        self.measure_power = any(sensor.kind == "watts" for sensor in self._sensors)

    def read(self) -> Readings:
        values = self._sample()

        def of(kind: str) -> dict[str, float]:
            return {sensor.name: value for sensor, value in values if sensor.kind == kind}

        rails = of("watts")
        board = [rails[name] for name in BOARD_RAILS if name in rails]
        # The other rails are no substitute for a total that failed: they are only part of it.
        has_total = any(sensor.name in BOARD_RAILS for sensor in self._sensors)
        counted = board[:1] if has_total else list(rails.values())
        watts = round(sum(counted), 3) if counted else None
        return Readings(of("celsius"), watts, max(of("gpu").values(), default=None))

    def _sample(self) -> list[tuple[Sensor, float]]:
        values: list[tuple[Sensor, float]] = []
        started = list(self._start_readers(values))
        deadline = time.monotonic() + PATIENCE_SECONDS
        for reader in started:
            reader.join(max(0, deadline - time.monotonic()))
        return list(values)

    def _start_readers(self, values: list[tuple[Sensor, float]]) -> Iterator[threading.Thread]:
        for sensor in self._sensors:
            if sensor not in self._readers or not self._readers[sensor].is_alive():
                reader = threading.Thread(target=_read, args=(sensor, values), daemon=True)
                self._readers[sensor] = reader
                reader.start()
                yield reader


def _read(sensor: Sensor, values: list[tuple[Sensor, float]]) -> None:
    # A block that is powered down answers EAGAIN, which Python gives as None.
    with suppress(OSError, TypeError, ValueError):
        value = sensor.scale
        for path in sensor.factors:
            value *= int(path.read_bytes())
        low, high = _BELIEVABLE[sensor.kind]
        if low <= value <= high:
            values.append((sensor, round(value, 3)))
