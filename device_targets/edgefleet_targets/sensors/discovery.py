"""Finds a board's sensors. Only their names are read here, which never hangs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

MAX_OF_A_KIND = 24
_NOT_RAILS = ("NC", "sum of shunt voltages")
_GPU = re.compile(r"gpu|g[amvpb]\d\d[a-z]")  # As Jetsons name theirs: gv11b, ga10b.


@dataclass(frozen=True)
class Sensor:
    kind: str  # celsius, watts or gpu.
    name: str
    factors: tuple[Path, ...]  # Its value is the product of these files and the scale.
    scale: float


def find_sensors(root: Path) -> list[Sensor]:
    found: dict[tuple[str, str], Sensor] = {}
    chips = sorted(root.glob("class/hwmon/*"))
    zones = list(_thermal_zones(root))
    for sensor in (*zones, *_temperatures(chips, zones), *_rails(chips), *_gpus(root)):
        kindred = sum(kind == sensor.kind for kind, _ in found)
        if (sensor.kind, sensor.name) in found:
            sensor = replace(sensor, name=f"{sensor.name} {kindred}")
        if kindred < MAX_OF_A_KIND:
            found[sensor.kind, sensor.name] = sensor
    return list(found.values())


def _thermal_zones(root: Path) -> Iterator[Sensor]:
    for zone in sorted(root.glob("class/thermal/thermal_zone*")):
        # The first Jetsons' power chip has no sensor, and always claims 50 or 100 degrees.
        if (name := _text(zone / "type") or zone.name) != "PMIC-Die":
            yield Sensor("celsius", name, (zone / "temp",), 1e-3)


def _temperatures(chips: list[Path], zones: list[Sensor]) -> Iterator[Sensor]:
    mirrored = {zone.name.replace("-", "_") for zone in zones}  # The kernel shows zones here too.
    for chip in chips:
        if (name := _text(chip / "name")) not in mirrored:
            for path in sorted(chip.glob("temp*_input")):
                yield Sensor("celsius", f"{name} {_label(path)}".strip()[:48], (path,), 1e-3)


def _rails(chips: list[Path]) -> Iterator[Sensor]:
    kinds = {chip: _text(chip / "name") for chip in chips}
    for chip, kind in kinds.items():
        # On a Jetson Thor an INA238 measures the whole input, and an INA3221 its parts.
        is_input = kind == "ina238" and "ina3221" in kinds.values()
        chip_name = _text(chip / "label") or ("VIN" if is_input else kind)
        meters = sorted(chip.glob("power*_input"))
        for path in meters:  # Microwatts.
            yield Sensor("watts", _label(path) or chip_name, (path,), 1e-6)
        for current in sorted(chip.glob("curr*_input")) if not meters else ():
            voltage = current.with_name(current.name.replace("curr", "in"))
            if (name := _label(voltage)) and name not in _NOT_RAILS:  # Millivolts and milliamps.
                yield Sensor("watts", name, (voltage, current), 1e-6)


def _gpus(root: Path) -> Iterator[Sensor]:
    for load in sorted(root.glob("class/devfreq/*/device/load")):
        if _GPU.search(name := load.parts[-3]):
            yield Sensor("gpu", name, (load,), 1e-3)


def _label(reading: Path) -> str:
    return _text(reading.with_name(reading.name.replace("_input", "_label")))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()[:48]
    except OSError:
        return ""
