"""Runs one process's light devices on an event loop."""

import asyncio
import gc
import resource
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from multiprocessing.connection import Connection
from pathlib import Path

from edgefleet.simulator.light.device import LightDevice
from edgefleet.simulator.scenario import DeviceGroup, Scenario
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.messages import Hello

PER_PROCESS = 5000
SPARE_FILES = 200
HANDSHAKES_AT_ONCE = 8
LAST_RECEIPTS_SECONDS = 60  # With no device finishing, after which the rest are given up.
TURNS = 10  # Each second is split in so many turns, to spread the devices' messages.


def run_devices(group: DeviceGroup, parent: Connection, ready: Callable[[], None]) -> Counter[str]:
    """Run until the parent says to stop. The result counts what the devices sent."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most < (needed := len(group.numbers) + SPARE_FILES):
        raise EdgefleetError(f"That takes {needed} open files, and `ulimit -Hn` allows {most}.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.set_threshold(100_000)  # Or it would spend its time looking through the devices.
    numbers = takewhile(lambda _: not parent.poll(), group.numbers)
    enrolled = [group.enrol(number) for number in numbers]
    return asyncio.run(_run(group.scenario, enrolled, parent, ready))


async def _run(
    scenario: Scenario,
    enrolled: list[tuple[Path, Hello]],
    parent: Connection,
    ready: Callable[[], None],
) -> Counter[str]:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(HANDSHAKES_AT_ONCE))
    sent: Counter[str] = Counter(reports=0, requests=0, events=0)
    devices = [LightDevice(folder, hello, scenario, sent) for folder, hello in enrolled]
    connections = [asyncio.create_task(it.stay_connected()) for it in devices]
    connections.append(asyncio.create_task(_tick(devices)))
    reporting = [asyncio.create_task(it.keep_reporting()) for it in devices]
    ready()
    while not parent.poll():
        await asyncio.sleep(0.2)
    for task in reporting:
        task.cancel()
    for device in devices:
        device.models.close()
    left, heard = 0, time.monotonic()
    while count := sum(bool(it.reports.waiting) for it in devices):
        if count != left:
            left, heard = count, time.monotonic()
        elif time.monotonic() - heard > LAST_RECEIPTS_SECONDS:
            break
        await asyncio.sleep(0.2)
    sent["unacknowledged"] = sum(len(it.reports.waiting) for it in devices)
    return sent


async def _tick(devices: list[LightDevice]) -> None:
    while True:
        for turn in range(TURNS):
            for device in devices[turn::TURNS]:
                device.send_what_is_due()
            await asyncio.sleep(1 / TURNS)
