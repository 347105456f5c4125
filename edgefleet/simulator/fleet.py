"""Runs many agents, a few dozen to a process, each with its own key, state and connection."""

import multiprocessing
import os
import platform
import secrets
import signal
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from agent import daemon
from agent.core import Settings
from agent.link import enrolment
from agent.serving.wire import File
from agent.state.identity import identity_record
from device_targets.capabilities import Capabilities, Hardware
from device_targets.errors import EdgefleetError
from device_targets.profiles import Target, find_target, known_targets
from device_targets.runtimes import RuntimeInfo
from edgefleet.simulator.faults import Fault
from edgefleet.simulator.worker import Site
from ota.durable import make_folder
from ota.enrolment import parse_join_token

PER_PROCESS = 100  # paho waits with select(), which fails past a thousand open files.


@dataclass(frozen=True)
class Scenario:
    token: str
    targets: tuple[str, ...]
    labels: dict[str, str]
    faults: tuple[Fault, ...]
    rate: float
    heartbeat_seconds: float


def run(scenario: Scenario, count: int, state: Path | None, ready: Callable[[], None]) -> None:
    """Until a signal comes."""
    parse_join_token(scenario.token)
    for name in scenario.targets:
        find_target(name)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        folder = state or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="edgefleet-"))
        )
        batch, pipes = secrets.token_hex(2), []
        for first in range(0, count, PER_PROCESS):
            ours, theirs = context.Pipe()
            numbers = range(first, min(first + PER_PROCESS, count))
            process = context.Process(
                target=_host, args=(scenario, folder.absolute(), batch, numbers, theirs)
            )
            process.start()
            theirs.close()
            stack.callback(process.join)
            pipes.append(ours)
        for pipe in pipes:
            stack.callback(pipe.close)  # Which tells its process to stop.
        for pipe in pipes:
            if problem := pipe.recv():
                raise EdgefleetError(problem)
        ready()
        signal.pause()


def _host(
    scenario: Scenario, folder: Path, batch: str, numbers: Sequence[int], pipe: Connection
) -> None:
    os.setpgid(0, 0)  # Ctrl-C is for the parent.
    stop, threads = threading.Event(), []
    with suppress(EOFError, OSError):
        try:
            for number in numbers:
                if pipe.poll():
                    break
                live = _prepare(
                    scenario, folder / str(number), f"sim-{batch}-{number + 1:04}", number
                )
                threads.append(threading.Thread(target=live, args=(stop,)))
                threads[-1].start()
        except (EdgefleetError, OSError) as error:
            pipe.send(str(error))
        else:
            pipe.send(None)
        pipe.recv()
    stop.set()
    for thread in threads:
        thread.join()


def _prepare(
    scenario: Scenario, folder: Path, name: str, number: int
) -> Callable[[threading.Event], None]:
    names = scenario.targets or ("x86-cpu" if platform.machine() == "x86_64" else "arm-cpu",)
    capabilities = _hardware_of(find_target(names[number % len(names)]))
    make_folder(folder, 0o700)
    if not (known := identity_record(folder).load()) or not known.device:
        token, labels = parse_join_token(scenario.token), scenario.labels | {"simulated": "true"}
        request = enrolment.begin(folder, token, name, labels, capabilities)
        enrolment.finish(folder, token, enrolment.submit(token, request))
    site = Site(str(number), scenario.faults)
    settings = Settings(
        heartbeat_seconds=scenario.heartbeat_seconds,
        launch=site.launch,
        probe=lambda _: capabilities,
        sensor_root=folder,
    )
    return partial(_live, folder, settings, site, scenario.rate)


def _live(folder: Path, settings: Settings, site: Site, rate: float, stop: threading.Event) -> None:
    with daemon.running(folder, settings, None) as (device, _):
        while not stop.wait(min(site.chance.expovariate(rate), 5) if rate else 1):
            for station in device.core.stations.values():
                now = station.active.installed if station.active else None
                if now and "silence" in site.faults_of(now.version, now.target):
                    stop.wait(settings.heartbeat_seconds)  # The server has heard of the switch.
                    return
                if now and rate:
                    with suppress(EdgefleetError):
                        station.ask(File(), b"")


def _hardware_of(target: Target) -> Capabilities:
    """Just what the target needs, and the runtime of the `cpu` target beside it."""
    needs, every = target.needs, ("int8", "fp16", "fp32")
    hardware = Hardware(
        architecture=(needs.architectures or (platform.machine(),))[0],
        cpu_model=f"Simulated {target.name}",
        cpu_features=needs.cpu_features,
        memory_bytes=4 * 2**30,
        accelerators={needs.accelerator: "simulated"} if needs.accelerator else {},
    )
    runtimes = {known_targets()["cpu"].runtime: RuntimeInfo("simulated", {"cpu": every})}
    runtimes[target.runtime] = RuntimeInfo("simulated", {"cpu": every, target.processor: every})
    return Capabilities(hardware, runtimes)
