"""The server's clock is wrong for a while, or the server was switched off for months."""

import time

import httpx
import pytest
from sqlmodel import select

from edgefleet.client import Client
from edgefleet_agent.bundle_install import install_bundle
from edgefleet_agent.state.identity import trust_record
from edgefleet_common.errors import EdgefleetError
from edgefleet_server.devices import inventory
from edgefleet_server.monitoring import device_alerts
from edgefleet_server.store.tables.telemetry import Rollup
from edgefleet_server.trust import certificates
from tests.support.clocks import pass_time
from tests.support.releases import MODEL
from tests.support.reports import metrics, tell
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

DAY, YEAR = 86_400, 365 * 86_400


def restart(site, skew):
    site.stop()
    site.skew = skew
    site.start()
    site.server.housekeeping.tidy()


def rollups(site):
    """Each one's span and requests."""
    with site.server.fleet.read() as work:
        return sorted((it.span, it.stats.requests) for it in work.db.exec(select(Rollup)))


def is_valid(site, token):
    try:
        with Client(site.client.url, token) as client:
            return client.releases() is not None
    except EdgefleetError:
        return False


def test_a_start_with_the_clock_two_years_ahead_costs_nothing(site):
    agent = site.add(launch=ThreadWorker, heartbeat_seconds=9999)
    site.deploy("1")
    site.publish("spare")
    site.publish("2")
    tell(site, "one", metrics(10, 60))
    events, stray = site.events(), site.data / "files" / ("0" * 64)
    stray.write_bytes(b"an upload")
    token = site.client.create_api_token("before", "viewer")["token"]

    restart(site, 2 * YEAR)
    assert (rollups(site), site.events()[: len(events)]) == ([(60, 60)], events)
    assert (site.client.collect()["releases"], stray.exists()) == ([], True)
    assert site.roll_out("2")["state"] == "completed"
    assert trust_record(agent.folder).load().time <= time.time()  # By which bundles expire.
    agent.stop()
    short = site.client.create_api_token("during", "viewer", expires_in_seconds=600)["token"]
    site.client.create_token(expires_in_seconds=600)
    site.enrol("late")
    site.publish("3")
    tell(site, "late", metrics(10, 7))
    with site.server.fleet.write() as work:
        device_alerts.mute(work, inventory.find_device(work, "one"))

    restart(site, 0)
    soon = time.time() + 61
    assert rollups(site) == [(60, 7), (60, 60)]
    assert sum(it["requests"] for it in site.client.traffic(seconds=3600)) == 67
    with site.server.fleet.read() as work:
        assert inventory.find_device(work, "late").enrolled < soon
    assert site.client.release(f"{MODEL}:3")["published"] < soon
    assert max(it["created"] for it in site.client.rollouts()) < soon
    assert [it["action"] for it in site.client.audit(who="server")] == ["clock"]
    expires = {it["role"]: it["expires"] for it in site.client.list_keys()}
    assert expires["timestamp"] < soon + 14 * DAY
    assert expires["release"] < soon + 2 * YEAR
    assert certificates.expiry(site.server.tls.server.read_text()) < soon + YEAR
    assert (is_valid(site, token), is_valid(site, short)) == (True, True)

    pass_time(site, 700)
    assert (is_valid(site, token), is_valid(site, short)) == (True, False)
    assert all(it["expires"] < soon + 30 * DAY for it in site.client.tokens())
    agent.start(launch=ThreadWorker)  # No longer muted.
    assert site.roll_out("3", select={"name": "one"})["state"] == "completed"


@pytest.mark.slow
def test_a_jump_expires_no_bundle_and_leaves_no_certificate_too_long_a_life(site):
    agent = site.enrol("far")
    for version in "123":
        site.publish(version)
    site.client.export(f"{MODEL}:2", site.folder / "unexpired")
    site.skew = 2 * YEAR
    assert site.client.collect(older_than_seconds=0, dry_run=True)["releases"] == [f"{MODEL}:1"]
    site.client.export(f"{MODEL}:1", during := site.folder / "during")
    site.enrol("one")
    site.skew = 0
    site.client.export(f"{MODEL}:2", after := site.folder / "after")

    def expires():
        return site.client.device("one")["certificate_expires"]

    assert expires() > time.time() + 2 * YEAR
    site.agents[-1].start(launch=ThreadWorker)
    eventually(lambda: expires() < time.time() + YEAR + DAY)
    site.stop()
    agent.start(launch=ThreadWorker)
    for bundle, version in ((during, "1"), (after, "2")):
        install_bundle(agent.device, bundle)
        assert agent.serves() == version


@pytest.mark.slow
def test_a_clock_at_1970_revives_nothing_and_misdates_nothing(site):
    token = site.client.create_api_token("ci", "viewer", expires_in_seconds=60)["token"]
    invitation = site.client.create_token(expires_in_seconds=60)["token"]
    site.enrol("one")
    pass_time(site, 120)

    restart(site, -time.time())
    assert not is_valid(site, token)
    with pytest.raises(EdgefleetError, match="has expired"):
        site.enrol("two", token=invitation)
    site.publish("1")
    tell(site, "one", metrics(10, 5))
    assert site.client.device(site.enrol("three").folder.name)["certificate_expires"] > time.time()

    restart(site, 130)
    assert rollups(site) == [(60, 5)]
    assert site.client.collect()["releases"] == []
    assert site.client.release(f"{MODEL}:1")["published"] == pytest.approx(
        time.time() + 120, abs=60
    )


@pytest.mark.slow
def test_after_months_switched_off_it_works_at_once_and_tidies_by_itself(site):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    tell(site, "one", metrics(10, 60))
    token = site.client.create_api_token("ci", "viewer")["token"]

    restart(site, 200 * DAY)
    assert not is_valid(site, token)
    site.deploy("2")
    assert agent.serves() == "2"
    agent.stop()
    for seconds, span in ((4 * 3600, 3600), (7 * DAY, DAY)):
        pass_time(site, seconds)
        eventually(lambda span=span: {it for it, _ in rollups(site)} == {span})
    with site.server.fleet.read() as work:
        assert work.time.trusted == work.now


@pytest.mark.slow
def test_a_jump_makes_no_device_seem_lost_and_a_restart_none_offline(site):
    agent = site.add(heartbeat_seconds=9999)
    pass_time(site, 200)
    site.skew += 20 * DAY
    site.server.housekeeping.tidy()
    assert site.alerts() == []
    site.skew -= 20 * DAY
    site.stop()
    agent.stop()  # So that it cannot be by reconnecting that it is online.
    site.start()
    assert site.client.device("one")["online"]
    assert httpx.get(f"{site.client.url}/healthz", trust_env=False).json()["ok"]
