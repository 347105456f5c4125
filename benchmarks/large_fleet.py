"""Fills a server's database as a week of a large fleet would: make-believe devices, real rows.

1.0.0 is everywhere, and 1.1.0 is soaking in its second wave. Rollouts are made by the server's
own code. Telemetry is inserted in bulk, at the spans to which the server would have rolled it up.
"""

import math
from collections import Counter

import msgspec
import numpy as np
from sqlmodel import select

from edgefleet_ota.messages import Hello, Installed, ModelStatus, Problem, Status
from edgefleet_ota.telemetry import bucket_of
from edgefleet_server.alerting import alerts
from edgefleet_server.devices import assignments, inventory
from edgefleet_server.domain.stats import Stats
from edgefleet_server.monitoring.rollups import DAY, HOUR, KEPT_FOR, MINUTE
from edgefleet_server.rollouts import driver, reconciler
from edgefleet_server.store.bulk import slices
from edgefleet_server.store.tables.access import AuditEntry
from edgefleet_server.store.tables.devices import Device, Intent
from edgefleet_server.store.tables.rollouts import Member, Rollout
from edgefleet_server.store.tables.telemetry import DeviceEvent, Total
from edgefleet_targets.probe import probe
from tests.support.releases import MODEL

TARGETS = {"arm-cpu": 48, "intel-npu": 8, "jetson": 4}  # With the usual milliseconds.
OLD, NEW = "1.0.0", "1.1.0"
PER_MINUTE = 30
FAILING = 200  # One device in so many refuses the new release.
chance = np.random.default_rng(7)


def fill(site, count):
    for version in (OLD, NEW):
        site.publish(version, targets=TARGETS)
    fleet = site.server.fleet
    for some in slices(range(count)):
        with fleet.write() as work:
            _enrol(work, some)
    first = roll_out(site, OLD, waves=["100%"])
    site.client.steer_rollout(first, "promote")
    second = roll_out(site, NEW, soak_seconds=DAY)
    site.client.steer_rollout(second, "promote")
    obey(fleet, second)
    with fleet.write() as work:
        work.db.get_one(Rollout, first).created = work.now - 7 * DAY
        (rollout := work.db.get_one(Rollout, second)).created = work.now - HOUR
        _report(work, rollout)


def roll_out(site, version, **plan):
    rollout = site.client.start_rollout(f"{MODEL}:{version}", **plan)["id"]
    obey(site.server.fleet, rollout)
    return rollout


def obey(fleet, rollout):
    while driver.sweep_once(fleet) is not None:
        pass
    with fleet.read() as work:
        ids = work.db.exec(select(Intent.device).filter_by(rollout=rollout)).all()
    for some in slices(ids):
        with fleet.write() as work:
            _obey(work, some)


def _enrol(work, numbers):
    kinds = [probe(target) for target in TARGETS]
    for n in numbers:
        name = f"camera-{n:05}"
        labels = {"site": ("north", "harbour", "clinic", "mill")[n % 4], "line": str(n % 7 + 1)}
        hello = Hello(name, labels, "0.1.0", ("shadow",), kinds[n % len(kinds)])
        device = Device(id=f"{n:016x}", name=name, labels=labels, hello=hello, public_key=name)
        device.enrolled, device.certificate_expires = work.now - 8 * DAY, work.now + 300 * DAY
        device.last_seen, device.online_until = work.now, work.now + DAY
        work.db.add(device)
        work.db.add(AuditEntry(at=device.enrolled, who="server", action="enrol", subject=name))


def _obey(work, ids):
    for device in inventory.load(work, ids):
        intent = assignments.intent_of(work, device, MODEL)
        order, choice = intent.order, intent.order.choices[0]
        serving, failure = Installed(order.version, choice.target, choice.manifest), None
        if order.version == NEW and int(device.id, 16) % FAILING == FAILING - 1:
            serving, failure = device.serving(MODEL), Problem("disk", "The disk is read-only.")
            alerts.raise_alert(work, "low_disk", failure.message, device)
        model = ModelStatus(
            "committed", serving, attempt=order.attempt, wanted=order.version, failure=failure
        )
        device.status = Status(
            instance="",
            connection="",
            counter=0,
            heartbeat_seconds=60,
            serial=(0, device.sequence),
            root=(1, ""),
            hello_digest="",
            models={MODEL: model},
        )
        reconciler.reconcile(work, device, MODEL)
        message = f"It serves {serving.version}."
        work.db.add(DeviceEvent(device=device.id, at=work.now, code="switched", message=message))


def _stats(target, requests):
    def spread(values, weights):
        counts = chance.multinomial(requests, np.divide(weights, sum(weights))).tolist()
        return {value: count for value, count in zip(values, counts, strict=True) if count}

    middle = bucket_of(TARGETS[target])
    latency = spread(
        range(middle - 6, middle + 18), [math.exp(-abs(n - 6) / 2.5) for n in range(24)]
    )
    return Stats(
        periods=max(1, requests // PER_MINUTE),
        requests=requests,
        errors=int(chance.binomial(requests, 0.001)),
        latency=latency,
        model_latency=latency,
        memory_bytes=96_000_000,
        summarised=requests,
        classes=spread(range(3), [5, 3, 1]),
        confidence=spread(range(5, 10), [1, 2, 4, 9, 14]),
    )


def _report(work, rollout):
    for member in work.db.exec(select(Member).where(Member.rollout == rollout.id)):
        member.past = _stats(member.target, 1440 * PER_MINUTE)
        setattr(member, "new" if member.state == "updated" else "old", _stats(member.target, 1800))
    work.db.flush()
    recent = int(work.now - KEPT_FOR[MINUTE]) // HOUR * HOUR
    periods = [(HOUR, at) for at in range(recent - 7 * DAY + 5 * HOUR, recent, HOUR)]
    periods += [(MINUTE, at) for at in range(recent, int(work.now), MINUTE)]
    run = work.db.connection().exec_driver_sql
    run("CREATE TEMP TABLE period (target, span, start, stats, PRIMARY KEY (target, span, start))")
    groups = run("SELECT target, version, count(*) FROM standing GROUP BY 1, 2").all()
    for span, start in periods:
        each = int(PER_MINUTE * span / MINUTE * (1 + 0.5 * math.sin(2 * math.pi * start / DAY)))
        for target in TARGETS:
            stats = msgspec.json.encode(_stats(target, each)).decode()
            run("INSERT INTO period VALUES (?, ?, ?, ?)", (target, span, start, stats))
        devices = Counter()
        for target, version, count in groups:
            devices[target, version if start > rollout.created else OLD] += count
        for (target, version), count in devices.items():
            key = {"model": MODEL, "version": version, "target": target}
            work.db.add(Total(start=start, span=span, stats=_stats(target, each * count), **key))
    run("PRAGMA cache_size = -1000000")
    run(_TRAFFIC, (rollout.created, OLD))
    run(_USAGE)


_TRAFFIC = """
    INSERT INTO rollup (device, span, start, model, version, target, stats)
    SELECT device, span, start, model, iif(start > ?, version, ?), target, stats
    FROM standing CROSS JOIN period USING (target)"""
_USAGE = """
    INSERT INTO usage (device, span, start, seconds, cpu_seconds, powered_seconds, joules, celsius)
    SELECT device, span, start, span, span / 4, 0, 0, 55 + start / span % 5
    FROM standing CROSS JOIN period USING (target)"""
