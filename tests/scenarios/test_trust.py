"""Rotation, renewal, revocation, withdrawal, and a server restored from a backup."""

import shutil
from types import SimpleNamespace

import pytest

from edgefleet_agent.state.identity import trust_record
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.trust.key_files import read_signer
from edgefleet_ota.trust.signing import ROLES
from edgefleet_server.maintenance.backup import back_up, restore
from edgefleet_server.trust import repository
from tests.support.releases import MODEL
from tests.support.waiting import eventually

DAY = 86_400


def test_every_key_rotates_under_a_connected_device(site_on_each_broker):
    site = site_on_each_broker
    agent, token = site.add(), site.client.create_token()["token"]
    site.deploy("0")
    before = {key["role"]: key["keyid"] for key in site.client.list_keys()}
    for role in ROLES:
        assert site.client.rotate_key(role)["keyid"] != before[role]
    site.deploy("1")
    assert agent.serves() == "1"
    kept = {path.stem for path in site.data.glob("keys/*")} & set(before.values())
    assert kept == {before["ca"]}  # For the reports of devices that have not heard.

    site.enrol("late", token=token).start()
    site.await_online("late")


@pytest.mark.slow
def test_root_and_release_keys_kept_off_the_server(site, tmp_path):
    agent, root, release = site.add(), tmp_path / "root.pem", tmp_path / "release.pem"
    site.deploy("1")
    site.client.rotate_key("release", out=release)
    site.client.rotate_key("root", out=root)
    assert len(list(site.data.glob("keys/*"))) == 4

    with pytest.raises(EdgefleetError, match="release key is kept off"):
        site.publish("2")
    assert len(site.client.releases()) == 1
    with pytest.raises(EdgefleetError, match="root key is kept off"):
        site.client.rotate_key("assignment", keys=[release])
    with pytest.raises(InputError, match="may be a key in use"):
        site.client.rotate_key("root", keys=[root], out=root)

    site.client.rotate_key("assignment", keys=[root])
    site.deploy("2", keys=[release])
    site.client.rotate_key("release", keys=[root], out=tmp_path / "second.pem")
    with pytest.raises(InputError, match="neither this fleet's root key nor"):
        site.publish("3", keys=[release])
    site.deploy("3", keys=[tmp_path / "second.pem"])
    assert agent.serves() == "3"

    site.skew = 700 * DAY
    eventually(lambda: "key_needed" in site.alerts())
    expires = {key["role"]: key["expires"] for key in site.client.list_keys()}
    assert site.client.renew_key("root", keys=[root])["expires"] >= expires["root"]
    site.skew = 0  # The alert ends with its cause.
    eventually(lambda: "key_needed" not in site.alerts())


@pytest.mark.slow
def test_certificates_and_metadata_renew_before_they_expire(site):
    agent = site.add()
    first, shown = (
        site.client.device("one")["certificate_expires"],
        site.server.tls.server.read_text(),
    )
    site.skew = 300 * DAY
    eventually(lambda: site.server.tls.server.read_text() != shown)
    eventually(lambda: "certificate_renewed" in site.events())
    assert site.client.device("one")["certificate_expires"] > first + 299 * DAY
    site.deploy("1")
    assert agent.serves() == "1"


@pytest.mark.slow
def test_a_fleet_moves_to_another_broker(site):
    agent = site.add()
    old = site.server.settings.mqtt_port
    site.stop()
    site.start(mqtt_port=0)
    assert site.server.settings.mqtt_port != old
    site.deploy("1")
    assert agent.serves() == "1"


@pytest.mark.slow
def test_a_revoked_device_is_silenced_and_keeps_serving(site_on_each_broker):
    site = site_on_each_broker
    agent, other = site.add(), site.add("other")
    site.deploy("1")
    revoked = site.client.revoke_device("one")
    seen = site.client.device(revoked["id"])["last_seen"]
    site.deploy("2")
    assert (agent.restart().serves(), other.serves()) == ("1", "2")
    site.deploy("3")
    assert site.client.device(revoked["id"])["last_seen"] == seen
    assert [device["name"] for device in site.client.devices()] == ["other"]


@pytest.mark.slow
def test_a_withdrawn_release_is_left_or_raises_an_alert(site):
    veteran = site.add("veteran")
    site.deploy("1")
    site.deploy("2")
    (newcomer := site.add("newcomer")).await_version("2")
    site.client.withdraw(f"{MODEL}:2")

    veteran.await_version("1")
    eventually(
        lambda: (
            ("newcomer", "cannot_roll_back")
            in [(alert["device"], alert["code"]) for alert in site.client.alerts()]
        )
    )
    assert newcomer.serves() == "2"
    with pytest.raises(EdgefleetError, match="withdrawn"):
        site.start_rollout("2")
    site.deploy("3")
    assert (veteran.status.previous, newcomer.status.previous) == ("1", None)


def test_a_verified_timestamp_outlasts_a_failed_refresh_and_its_replay_is_reported(
    site, monkeypatch
):
    agent, stored = site.add(), repository.stored
    site.deploy("1")
    old = agent.device.keystore.trust
    site.publish("2")
    offers = {"targets": None}

    def offered(work, role, version=None):
        return offers[role] if role in offers else stored(work, role, version)

    monkeypatch.setattr(
        "edgefleet_server.mqtt.objects.repository",
        SimpleNamespace(**vars(repository) | {"stored": offered}),
    )
    site.start_rollout("2")
    eventually(lambda: trust_record(agent.folder).load().snapshot != old.snapshot)
    kept = trust_record(agent.folder).load()
    assert (kept.timestamp != old.timestamp, kept.targets) == (True, old.targets)
    assert "metadata_replayed" not in site.events()

    offers["timestamp"] = SimpleNamespace(text=old.timestamp)
    agent.restart()
    eventually(lambda: "metadata_replayed" in site.events())
    del offers["targets"]
    agent.await_version("2")
    assert trust_record(agent.folder).load().timestamp == kept.timestamp
    assert site.events().count("metadata_replayed") == 1


def test_devices_accept_a_restored_server_and_keep_what_they_run(site, tmp_path):
    agent = site.add()
    site.deploy("1")
    back_up(site.data, backup := tmp_path / "backup", unencrypted=True)
    late = site.add("late")
    for role in ("assignment", "timestamp", "release"):
        site.client.rotate_key(role)
    site.deploy("2")

    for version in ("3", "4"):  # The same backup serves twice.
        running = agent.serves()
        site.stop()
        shutil.rmtree(site.data)
        restore(backup, site.data)
        site.start()
        eventually(lambda: [it["online"] for it in site.client.devices()] == [True, True])
        assert [it["version"] for it in site.client.releases()] == ["1"]
        assert site.client.device("late")["models"][MODEL]["version"] == running
        rollout = site.deploy(version)
        assert (agent.serves(), late.serves()) == (version, version)
    assert "metadata_replayed" not in site.events()
    assert site.steer(rollout, "rollback")["state"] == "rolled-back"
    assert agent.serves() == "3"


@pytest.mark.slow
def test_a_restore_keeps_a_removed_model_off_and_a_lost_one_on(site, tmp_path):
    one, two = site.add(), site.add("two")
    site.deploy("1")
    site.deploy("1", name="other")
    site.client.pin_device("two", MODEL)
    back_up(site.data, backup := tmp_path / "backup", unencrypted=True)
    site.client.remove_model(MODEL, device="one")
    eventually(lambda: MODEL not in one.device.statuses())
    site.stop()
    two.stop()
    for record in two.folder.glob("state.*"):
        record.write_text("damaged")
    shutil.rmtree(site.data)
    restore(backup, site.data)
    site.start()
    two.start().await_version("1")
    eventually(lambda: one.device.journal.state.serial[1] > DAY)  # The new server's, by its clock.
    assert list(one.device.statuses()) == list(site.client.device("one")["models"]) == ["other"]
    site.deploy("2")
    assert (one.serves(), two.serves()) == ("2", "1")


def test_a_restore_needs_an_empty_folder_a_whole_backup_and_the_root_key(site, tmp_path):
    site.client.rotate_key("root", out=(root := tmp_path / "root.pem"))
    back_up(site.data, backup := tmp_path / "backup", unencrypted=True)
    assert backup.stat().st_mode & 0o077 == 0
    (cut := tmp_path / "cut").write_bytes(backup.read_bytes()[:-100])

    with pytest.raises(EdgefleetError, match="not empty"):
        restore(backup, site.data)
    with pytest.raises(InputError, match="not a whole backup"):
        restore(cut, tmp_path / "new")
    with pytest.raises(EdgefleetError, match="root key is kept off"):
        restore(backup, tmp_path / "new")
    restore(backup, tmp_path / "new", [read_signer(root)])
    assert (tmp_path / "new/admin-token").read_text().strip() == site.token
