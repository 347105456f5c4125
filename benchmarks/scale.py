"""A fleet of light simulated devices over mutual TLS, on Mosquitto and PostgreSQL or SQLite.

Everything shares this machine. Name cases to run only those, as `postgres:10000 sqlite:1000`.
"""

import operator
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.scale_rig import Rig
from edgefleet.simulator.light import models
from tests.support.engines import Postgres, postgres_programs
from tests.support.simulation import stored

CASES = ("postgres:100", "postgres:1000", "postgres:10000", "sqlite:1000")
UPDATED_DEVICES, UPDATE_BYTES, MINUTE = 1000, 10**6, 60
FLOODING_DEVICES = 10_000
MEMBERS = "SELECT count(*) FROM member WHERE rollout = :rollout AND "
REPORTS = "SELECT count(*) FROM received"
TARGETS = {
    "postgres:10000": {
        "server, peak MB": (operator.lt, 500),
        "reports stored a second": (operator.ge, 2000),
        "wave notified, s": (operator.lt, 30),
        "1 MB update, s": (operator.lt, 60),
        "API p95 meanwhile, ms": (operator.lt, 300),
        "broker restart, s": (operator.lt, 180),
    },
    "sqlite:1000": {"server, peak MB": (operator.lt, 250)},
}


def enrol(rig):
    start = time.time()
    rig.simulation.begin(seconds=3600)
    yield "enrolled, s", time.time() - start
    yield "then connected, s", rig.seconds_until_all_speak(time.time())


def first_wave(rig):
    """A device is notified when it has verified and saved its assignment."""
    time.sleep(MINUTE / 2)  # The last to connect have yet to describe themselves.
    rig.publish("1.0.0")
    start = time.time()
    rollout = rig.start_rollout("1.0.0", waves=["100%"])
    while len(saved := list(rig.simulation.folder.glob(f"*/{models.FILE}"))) < rig.devices:
        time.sleep(5)
    yield "wave notified, s", max(it.stat().st_mtime for it in saved) - start
    done = MEMBERS + "state = 'updated'"
    yield "wave installed, s", rig.seconds_until(rig.devices, done, start, rollout=rollout)


def steady(rig):
    """At the agent's defaults: a status and a report every 30 s, and vital signs every 60."""
    time.sleep(MINUTE / 2)
    before = rig.cpu_seconds()
    time.sleep(MINUTE)
    for part, seconds in rig.cpu_seconds().items():
        yield f"steady {part}, % of a core", 100 * (seconds - before[part]) / MINUTE


def update(rig):
    rig.publish("1.1.0", ballast=UPDATE_BYTES)
    count, start = min(UPDATED_DEVICES, rig.devices), time.time()
    name = rig.ask("SELECT min(name) FROM device")
    paths = ["devices?limit=50", f"devices/{name}", "rollouts", "releases", "alerts?limit=50"]
    with rig.operator(paths) as times:
        rollout = rig.start_rollout("1.1.0", waves=[str(count), "100%"], approve=True)
        done = MEMBERS + f"state = 'updated' AND bytes_now >= {UPDATE_BYTES}"
        yield "1 MB update, s", rig.seconds_until(count, done, start, rollout=rollout)
    yield "API p95 meanwhile, ms", np.percentile(times, 95)
    if count < rig.devices:
        rig.client.steer_rollout(rollout, "abort")


def broker_restart(rig):
    """Each device makes an event as it loses its connection."""
    start = time.time()
    rig.broker.kill()
    query = "SELECT count(DISTINCT device) FROM deviceevent WHERE code = 'disconnected' AND at > :t"
    yield "broker restart, s", rig.seconds_until(rig.devices, query, start, t=start - 10)


def flood(rig):
    """Each device reports every five seconds, with a summary each time."""
    rig.simulation.end()
    start = time.time()
    rig.simulation.begin("--report-every", "5s", "--rate", 4, seconds=3600)
    rig.seconds_until_all_speak(start)
    time.sleep(MINUTE)  # For what they made while they connected.
    start, before = time.time(), rig.ask(REPORTS)
    time.sleep(2 * MINUTE)
    seconds = time.time() - start
    yield "reports stored a second", (rig.ask(REPORTS) - before) / seconds


def totals(rig):
    memory, start = rig.megabytes(), time.time()
    sent = rig.simulation.end()
    yield "last receipt and stop, s", time.time() - start
    with rig.database.read() as session:
        held = stored(session.connection())
    assert held == sent, f"Sent {sent}, and stored {held}."
    yield "reports sent, and stored", sent["reports"]
    yield "events sent, and stored", sent["events"]
    yield "server, peak MB", memory["server"]
    yield "broker, MB", memory["broker"]
    yield "database's processes, MB", memory["database"]
    yield "database on disk, MB", rig.database_megabytes()
    for table, size in rig.bytes_a_row(("device", "rollup", "usage", "received")).items():
        yield f"a row of {table}, bytes", size


def measure(case):
    engine, devices = case.split(":")
    with ExitStack() as stack:
        folder, postgres = Path(stack.enter_context(tempfile.TemporaryDirectory())), None
        if engine == "postgres":
            postgres = stack.enter_context(Postgres(postgres_programs()))
        rig = Rig(stack, folder, int(devices), postgres)
        flooding = [flood] if rig.devices >= FLOODING_DEVICES else []
        for step in (enrol, first_wave, steady, update, broker_restart, *flooding, totals):
            yield from step(rig)
        assert "Traceback" not in rig.server.log, rig.server.log


def main():
    missed = False
    for case in sys.argv[1:] or CASES:
        print(case)
        for name, figure in measure(case):
            verdict = ""
            if target := TARGETS.get(case, {}).get(name):
                missed |= not (met := target[0](figure, target[1]))
                verdict = f"  target {target[1]}: {'met' if met else 'MISSED'}"
            print(f"  {name:32}{figure:12,.1f}{verdict}", flush=True)
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
