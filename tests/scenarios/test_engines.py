"""A fleet on PostgreSQL and S3: moving there and back, outages, and being pointed wrongly."""

import os
import shutil
import time
from unittest import mock

import httpx
import pytest

from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_server.maintenance.backup import back_up, restore
from edgefleet_server.maintenance.store_locations import move
from edgefleet_server.server import running
from tests.support.clocks import pass_time
from tests.support.engines import BUCKET, PASSWORD
from tests.support.processes import OPERATOR, call
from tests.support.releases import MODEL
from tests.support.waiting import eventually

FREE_PORTS = {"port": 0, "enroll_port": 0, "mqtt_port": 0}


@pytest.fixture
def stores(postgres, s3):
    return postgres.new() | s3.new()


@pytest.fixture
def grown(open_site, stores):
    return open_site(**stores)


def empty_the_cache(site):
    for path in site.data.glob("files/[!.]*"):
        path.unlink()


def largest_file(site):
    return max(site.data.glob("files/[!.]*"), key=lambda it: it.stat().st_size)


def rows(data):
    """Of a stopped server."""
    with running(data) as server, server.fleet.read() as work:
        count = "SELECT count(*) FROM {}".format
        tables = ("device", "release", "rollout", "member", "intent", "decision", "auditentry")
        return [work.db.connection().exec_driver_sql(count(it)).scalar() for it in tables]


def _listening_since(site):
    return site.server.fleet.listening_since(site.server.fleet.timekeeper.read())


@pytest.mark.slow
def test_a_fleet_moves_to_both_engines_and_back(open_site, stores):
    site = open_site(database="sqlite")
    agent = site.add()
    site.deploy("1")
    second = site.deploy("2")
    with pytest.raises(EdgefleetError, match="Another server"):
        move(site.data, **stores)
    site.stop()
    before = rows(site.data)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in stores.items()]
    assert PASSWORD not in call(OPERATOR, "move", "--data", site.data, *options).stdout
    assert not (site.data / "fleet.db").exists()
    assert rows(site.data) == before

    empty_the_cache(site)
    site.start()
    site.add("new").await_version("2")
    assert site.steer(second, "rollback")["state"] == "rolled-back"
    assert agent.serves() == "1"
    site.deploy("3")
    site.stop()

    empty_the_cache(site)
    move(site.data, database="sqlite", storage="folder")
    site.start()
    site.add("newer").await_version("3")
    assert [it["version"] for it in site.client.rollouts()] == ["3", "2", "1"]


def test_a_backup_of_both_engines_stands_alone(grown, stores, s3, tmp_path):
    grown.add()
    grown.deploy("1")
    empty_the_cache(grown)
    back_up(grown.data, backup := tmp_path / "backup", unencrypted=True)
    assert PASSWORD.encode() not in backup.read_bytes()
    grown.stop()
    shutil.rmtree(grown.data)
    for key in s3.keys(stores).values():
        s3.client.delete_object(Bucket=BUCKET, Key=key)
    restore(backup, grown.data)
    grown.start()
    grown.add("new")
    assert grown.roll_out("1")["counts"] == {"updated": 2}


@pytest.mark.slow
def test_a_rollout_outlasts_a_crash_of_the_database(grown, postgres):
    agent = grown.add()
    grown.deploy("1")
    grown.publish("2", ballast=300_000)
    grown.client.change_device("one", bytes_per_second=100_000)
    rollout = grown.start_rollout("2")
    eventually(lambda: grown.member(rollout)["bytes_received"])
    crashed = time.time()
    postgres.stop()
    try:
        for path in ("/healthz", "/", "/api/v1/devices"):
            reply = httpx.get(grown.client.url + path, trust_env=False)
            assert reply.status_code == 503
            assert "postgres" not in reply.text
        assert agent.serves() == "1"
        eventually(lambda: _listening_since(grown) > crashed)
    finally:
        postgres.start()
    assert grown.wait(rollout)["state"] == "completed"
    assert agent.serves() == "2"


@pytest.mark.slow
def test_a_download_waits_for_the_bucket(grown, s3, monkeypatch):
    agent = grown.add()
    grown.publish("1")
    grown.publish("2", ballast=100_000)
    (missing := largest_file(grown)).unlink()
    bucket = grown.server.fleet.blobs.bucket
    monkeypatch.setattr(bucket, "reading", reading := mock.Mock(wraps=bucket.reading))
    s3.stop()
    try:
        assert grown.roll_out("1")["state"] == "completed"  # From the cache.
        rollout = grown.start_rollout("2")
        eventually(lambda: reading.mock_calls.count(mock.call(missing.name)) > 1, 120)
        assert grown.member(rollout)["state"] == "downloading"
    finally:
        s3.start()
    assert grown.wait(rollout)["state"] == "completed"
    assert agent.serves() == "2"


@pytest.mark.slow
def test_publishing_again_repairs_the_bucket(grown, stores, s3):
    grown.publish("1", ballast=100_000)
    name = largest_file(grown).name
    s3.client.put_object(Bucket=BUCKET, Key=s3.keys(stores)[name], Body=b"damaged")
    empty_the_cache(grown)
    grown.server.fleet.blobs.fetch(name)
    assert not (grown.data / "files" / name).exists()
    grown.publish("1", ballast=100_000)
    empty_the_cache(grown)
    grown.add()
    assert grown.roll_out("1")["state"] == "completed"


@pytest.mark.slow
def test_collection_takes_only_its_own_and_the_cache_shrinks(grown, stores, s3):
    grown.publish("1", ballast=5_000_000)
    old = largest_file(grown)
    grown.publish("2", ballast=6_000_000)
    new = largest_file(grown)
    prefix = s3.keys(stores)["fleet"].removesuffix("fleet")
    strangers = {"notes.txt", f"below/{'0' * 64}"}
    for name in strangers:
        s3.client.put_object(Bucket=BUCKET, Key=prefix + name, Body=b"kept")
    os.utime(new, (0, 0))
    pass_time(grown, 2 * 86_400)
    assert grown.client.collect(older_than_seconds=0)["releases"] == [f"{MODEL}:1"]
    assert {new.name, *strangers} <= s3.keys(stores).keys()
    assert old.name not in s3.keys(stores)
    assert (old.exists(), new.exists()) == (False, False)


@pytest.mark.slow
def test_a_server_refuses_stores_that_are_not_its_own(grown, stores, postgres, s3, tmp_path):
    grown.publish("1")
    grown.stop()
    saved = {it: it.read_bytes() for it in (grown.data / "server.json", *grown.data.glob("keys/*"))}
    shared = {name: stores[name] for name in ("storage", "s3_endpoint")}
    for folder, changes, cause in [
        (grown.data, postgres.new(), "is empty"),
        (grown.data, {"database": "sqlite"}, "edgefleet move"),
        (grown.data, {"storage": "folder"}, "edgefleet move"),
        (grown.data, s3.new(), "edgefleet move"),
        (grown.data, {"database": stores["database"].replace(PASSWORD, "wrong")}, "password"),
        (tmp_path / "a", {"database": stores["database"]}, "keys are not in"),
        (tmp_path / "b", shared, "another fleet's"),
        (tmp_path / "c", shared | {"storage": "s3://absent"}, "NoSuchBucket"),
        (tmp_path / "d", {"database": "mysql://u:wrong@127.0.0.1/x"}, "postgresql://"),
        (tmp_path / "e", {"storage": "/srv/models"}, "s3://BUCKET"),
    ]:
        with (
            pytest.raises(EdgefleetError, match=cause) as refusal,
            running(folder, **FREE_PORTS, **changes),
        ):
            pass
        assert not any(secret in str(refusal.value) for secret in (PASSWORD, "p@ss", "wrong"))
    assert all(path.read_bytes() == content for path, content in saved.items())
    grown.start()


def test_a_lost_database_does_not_cost_the_keys(open_site):
    (site := open_site(database="sqlite")).stop()
    keys = sorted(site.data.glob("keys/*"))
    (site.data / "fleet.db").unlink()
    with pytest.raises(EdgefleetError, match="Restore a backup"):
        site.start()
    assert sorted(site.data.glob("keys/*")) == keys


def test_s3_needs_explicit_credentials(s3, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with (
        pytest.raises(InputError, match="AWS_SECRET_ACCESS_KEY"),
        running(tmp_path, **FREE_PORTS, **s3.new()),
    ):
        pass
