"""Against files laid out as Jetsons and Linux's hwmon do. None of this has met a real board."""

import os
import threading

import pytest

from edgefleet_targets.sensors import Readings, Sensors


def _board(root, files):
    for name, text in files.items():
        (root / "class" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "class" / name).write_text(f"{text}\n")
    return root


def _zone(number, name, reading):
    return {
        f"thermal/thermal_zone{number}/type": name,
        f"thermal/thermal_zone{number}/temp": reading,
    }


def _rail(number, name, millivolts, milliamps):
    values = {
        f"in{number}_label": name,
        f"in{number}_input": millivolts,
        f"curr{number}_input": milliamps,
    }
    return {f"hwmon/hwmon1/{file}": value for file, value in values.items()}


def test_a_jetson_with_zones_that_lie_or_fail(tmp_path):
    files = (
        _zone(0, "cpu-thermal", 48_250)
        | _zone(1, "cv0-thermal", -256_000)
        | _zone(2, "gpu-thermal", "")
    )
    files |= (
        _zone(3, "PMIC-Die", 100_000)
        | _rail(1, "VDD_IN", 5000, 1400)
        | _rail(2, "VDD_SOC", 5000, 300)
    )
    files |= {"devfreq/17000000.gpu/device/load": 425}
    assert Sensors(_board(tmp_path, files)).read() == Readings({"cpu-thermal": 48.25}, 7.0, 0.425)


def test_rails_add_up_where_there_is_no_total(tmp_path):
    files = (
        _rail(1, "VDD_GPU_SOC", 20_000, 100)
        | _rail(2, "VIN_SYS_5V0", 5000, 600)
        | _rail(3, "NC", 5000, 999)
    )
    assert Sensors(_board(tmp_path, files)).read().watts == 5.0


@pytest.mark.parametrize("label", [{"label": "VIN"}, {}])
def test_a_thors_input_is_its_total(tmp_path, label):
    files = _rail(1, "VDD_GPU", 12_000, 1000) | _rail(2, "VDD_CPU_SOC_MSS", 12_000, 500)
    whole = {"name": "ina238", "power1_input": 31_000_000, "curr1_input": 1100} | label
    files |= {"hwmon/hwmon1/name": "ina3221"} | {f"hwmon/hwmon2/{k}": v for k, v in whole.items()}
    assert Sensors(_board(tmp_path, files)).read().watts == 31.0


def test_hwmon(tmp_path):
    chip = {
        "name": "coretemp",
        "temp1_label": "Package id 0",
        "temp1_input": 61_000,
        "power1_input": 9_500_000,
    }
    sensors = Sensors(_board(tmp_path, {f"hwmon/hwmon0/{name}": it for name, it in chip.items()}))
    assert sensors.read() == Readings({"coretemp Package id 0": 61.0}, 9.5)


def test_a_zone_that_hangs_costs_one_thread_and_no_other_reading(tmp_path):
    _board(tmp_path, _zone(0, "stuck", 0) | _zone(1, "cpu", 40_000))
    (stuck := tmp_path / "class/thermal/thermal_zone0/temp").unlink()
    os.mkfifo(stuck)
    sensors, before = Sensors(tmp_path), set(threading.enumerate())
    assert [sensors.read().celsius for _ in range(5)] == [{"cpu": 40.0}] * 5
    assert len(set(threading.enumerate()) - before) == 1
    stuck.write_text("0")


def test_a_board_without_sensors(tmp_path):
    assert Sensors(tmp_path).read() == Readings()
