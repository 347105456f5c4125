"""Counts, stored as if a device had sent them."""

import secrets

import msgspec

from edgefleet_ota.counts import CameraReport, RuleCounts, Series
from edgefleet_ota.telemetry import Batch, Record
from edgefleet_server.devices import inventory
from edgefleet_server.intake import telemetry
from tests.support.releases import MODEL


def report(start, counts, version="1", setup="a", rule="exit", states=None):
    """One line's crossings to the right in each minute from `start`. None was not watched."""
    watched = tuple(0 if it is None else 60 for it in counts)
    rules = {rule: RuleCounts(setup, {"right": tuple(it or 0 for it in counts), "left": ()})}
    series = Series("door", MODEL, version, start, watched, rules)
    return CameraReport(series.end - 1, states or {}, (series,))


def record(body, age, restarted=False):
    return Record(secrets.token_hex(8), age, msgspec.Raw(msgspec.json.encode(body)), restarted)


def send(fleet, name, *records):
    with fleet.write() as work:
        return telemetry.store(work, [(inventory.find_device(work, name), Batch(records))])


def tell_counts(fleet, name, *reports):
    """From a device whose clock is right."""
    now = fleet.clock()
    send(fleet, name, *(record(it, max(0, now - it.clock)) for it in reports))


def backdate(fleet, name, seconds):
    with fleet.write() as work:
        inventory.find_device(work, name).enrolled -= seconds


def let_pass(fleet, seconds):
    """As if a server with no Site had run for so long."""
    keeper, clock = fleet.timekeeper, fleet.timekeeper.system_clock
    with keeper._lock:
        keeper._origin -= seconds
        keeper.system_clock = lambda: clock() + seconds
