"""Telemetry, stored as if a device had sent it."""

import secrets

import msgspec

from edgefleet_ota.telemetry import Batch, Metrics, Record, Vitals, bucket_of
from edgefleet_server.devices import inventory
from edgefleet_server.intake import telemetry
from tests.support.releases import MODEL


def tell(site, name, *bodies, age=0):
    records = [
        Record(secrets.token_hex(8), age, msgspec.Raw(msgspec.json.encode(it))) for it in bodies
    ]
    with site.server.fleet.write() as work:
        batch = inventory.find_device(work, name), Batch(tuple(records))
        assert telemetry.store(work, [batch]) == len(bodies)


def metrics(milliseconds, requests, target="cpu"):
    return Metrics(
        MODEL, "1", target, "r", "cpu", 60, requests, 0, {bucket_of(milliseconds): requests}, 10**8
    )


def vitals(**more):
    usual = {
        "seconds": 100,
        "cpu": 0.5,
        "agent_cores": 1,
        "memory_bytes": 1,
        "memory_free_bytes": 1,
        "disk_free_bytes": 10**9,
    }
    return Vitals(**usual | more)
