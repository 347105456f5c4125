"""Layers, checks and waves of settings, with agents that run no model."""

from contextlib import suppress

import pytest

from edgefleet_agent.bundle_install import install_bundle
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_server.maintenance import backup
from tests.support.marks import slow
from tests.support.releases import MODEL
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

TOP = f"models.{MODEL}.top_k"
DOOR = {"cameras.door.model": MODEL, "cameras.door.enabled": False}
SOURCE = "rtsp://admin:{secrets.door}@{labels.camera}/{name}"


def _set(site, values, **scope):
    made = site.client.set_settings(values, **scope)
    return site.client.wait_for_settings(made["change"]["id"], timeout_seconds=60)


def _top(agent):
    tuning = agent.device.settings.now.models.get(MODEL)
    return tuning and tuning.top_k


def test_the_nearest_layer_wins_and_follows_labels_groups_and_rollbacks(site):
    site.publish("1")
    north, south = (site.add(it, {"site": it}) for it in ("north", "south"))
    site.client.save_group("cold", {"site": "north"})
    own = _set(site, {TOP: 1}, device="north")
    _set(site, {TOP: 2}, group="cold")
    fleet = _set(site, {TOP: 3})
    assert (_top(north), _top(south), fleet["counts"]) == (1, 3, {"applied": 1})
    shown = site.client.device_settings("north")["values"]
    assert shown[TOP] == {"value": 1, "source": "this device", "change": own["id"]}
    assert shown["log_level"]["source"] == "the default"

    site.client.wait_for_settings(site.client.roll_back_settings(own["id"])["id"])
    assert _top(north) == 2
    site.client.save_group("cold", {"site": "south"})
    eventually(lambda: (_top(north), _top(south)) == (3, 2))
    site.client.change_device("north", labels={"site": "south"})
    late = site.add("late")
    eventually(lambda: (_top(north), _top(late)) == (2, 3))
    with pytest.raises(EdgefleetError, match="has settings"):
        site.client.delete_group("cold")
    said = " ".join(it["sentence"] for it in site.client.audit())
    assert f"changed {TOP} for the group cold, in change 2" in said


def test_a_mistake_is_refused_with_its_cause_and_nothing_is_recorded(site):
    site.publish("1")
    site.add(given={"threads": 1}, hold=("threads",))
    eventually(lambda: site.client.device_settings("one")["holds"])
    for values, scope, cause in (
        ({"models.colors.top_k": 1}, {}, f"Did you mean {MODEL}"),
        ({f"models.{MODEL}.class_thresholds.rde": 0.5}, {}, "Did you mean red"),
        ({"cameras.dor.max_fps": 2}, {}, "None of these devices has cameras.dor"),
        ({"cameras.door.source": "rtsp://a/1"}, {}, "needs cameras.door.model"),
        (DOOR | {"cameras.door.source": "rtsp://{labels.camera}/"}, {}, "one .* no label camera"),
        (DOOR | {"cameras.door.source": "{name}"}, {}, "own agent.toml"),
        (DOOR | {"cameras.door.source": "rtsp://a:***@b/"}, {}, "Give the password"),
        ({"secrets.a": "1", "log_level": "{secrets.a}"}, {}, "cannot use a secret"),
        ({"threads": 2}, {"device": "one"}, "holds threads"),
        ({TOP: 1}, {"select": {"site": "nowhere"}}, "No device matches"),
    ):
        with pytest.raises(EdgefleetError, match=cause):
            site.client.set_settings(values, **scope)
    with pytest.raises(InputError, match="is not set for the fleet"):
        site.client.unset_settings([TOP])
    assert site.client.settings_history() == []
    assert site.client.set_settings({"threads": 2}, dry_run=True)["holding"] == 1


@pytest.mark.parametrize(
    ("for_north", "for_all"),
    [
        slow({"cameras.door.source": "rtsp://admin:hunter2@b/"}, {}),
        ({"secrets.door": "hunter2"}, {"cameras.door.source": "rtsp://admin:{secrets.door}@b/"}),
    ],
)
def test_a_label_that_a_device_gave_itself_earns_no_password(site, for_north, for_all):
    site.publish("1")
    token = site.client.create_token(labels={"site": "north"})["token"]
    site.enrol("ours", token=token).start(launch=ThreadWorker)
    site.await_online("ours")
    site.client.save_group("north", {"site": "north"})
    _set(site, for_north | {TOP: 1} | ({} if for_all else DOOR), group="north")
    if for_all:
        _set(site, for_all | DOOR)

    stranger = site.add("stranger", {"site": "north"}, launch=ThreadWorker)
    eventually(lambda: _top(stranger) == 1)
    assert "hunter2" not in str(stranger.device.settings.state.values)
    assert "gave itself that label" in str(site.client.alerts())
    site.client.change_device("stranger", labels={"site": "north"})
    eventually(lambda: "hunter2" in str(stranger.device.settings.state.values))


@pytest.mark.slow
def test_a_file_serves_every_site_and_its_passwords_reach_only_the_devices(site, tmp_path, caplog):
    site.publish("1")
    agent = site.add(labels={"camera": "10.0.0.5:554"})
    _set(site, {"secrets.door": "hunter2/@", "threads": 2})
    (file := tmp_path / "sites.toml").write_text(
        f"[models.{MODEL}]\ntop_k = 1\n[cameras.door]\nsource = '{SOURCE}'\n"
        f"model = '{MODEL}'\nenabled = false"
    )
    site.client.wait_for_settings(site.client.apply_settings(file)["change"]["id"])
    source = "rtsp://admin:hunter2%2F%40@10.0.0.5:554/one"
    assert agent.device.settings.state.values["cameras.door.source"] == source
    assert site.client.apply_settings(file)["change"] is None

    file.write_text(file.read_text().replace("top_k = 1", "").replace("{secrets.door}", "hunter2"))
    site.client.wait_for_settings(site.client.apply_settings(file)["change"]["id"])
    assert (_top(agent), agent.device.settings.now.threads) == (None, 2)
    site.client.export(f"{MODEL}:1", bundle := tmp_path / "bundle", unencrypted=True)
    client = site.client
    seen = (client.settings(), client.settings_history(), client.device_settings("one"))
    assert seen[2]["values"]["cameras.door.source"]["value"] == "rtsp://admin:***@10.0.0.5:554/one"
    assert "hunter2" not in f"{seen}{site.stored_text()}{caplog.text}{bundle.read_bytes()}"

    site.client.change_device("one", labels={"camera": ""})  # The camera then stays as it is.
    eventually(lambda: site.client.device_settings("one")["state"] != "waiting")
    assert "settings_refused" in site.alerts()
    assert "10.0.0.5" in agent.device.settings.state.values["cameras.door.source"]


@pytest.mark.slow
def test_they_travel_in_a_bundle_and_last_offline(site, tmp_path):
    agent = site.add()
    site.deploy("1")
    agent.stop()
    eventually(lambda: not site.client.device("one")["online"])
    assert _set(site, {TOP: 1})["counts"] == {"waiting": 1}
    pending = site.client.device_settings("one")
    assert (TOP in pending["values"], pending["pending"][0]["new"]) == (False, 1)
    site.client.export(f"{MODEL}:1", tmp_path / "bundle")
    site.stop()
    install_bundle(agent.start().device, tmp_path / "bundle")
    assert len(agent.restart().predictions()) == 1


@pytest.mark.slow
def test_a_restore_leaves_devices_their_settings_until_the_next_change(site, tmp_path):
    site.publish("1")
    agent = site.add(launch=ThreadWorker)
    _set(site, DOOR | {TOP: 1, "cameras.door.source": "rtsp://a:hunter2@b/"})
    backup.back_up(site.data, tmp_path / "backup", unencrypted=True)
    _set(site, {TOP: 2})
    site.stop()
    backup.restore(tmp_path / "backup", restored := tmp_path / "restored")
    site.data = restored
    site.start()
    eventually(lambda: site.client.device_settings("one")["state"] == "unknown")
    site.client.export(f"{MODEL}:1", tmp_path / "bundle")
    install_bundle(agent.device, tmp_path / "bundle")
    assert _top(agent) == 2
    assert _set(site, {TOP: 3})["counts"] == {"applied": 1}
    assert agent.device.settings.state.values["cameras.door.source"] == "rtsp://a:hunter2@b/"
    assert _top(agent) == 3


@pytest.mark.slow
def test_a_rollback_takes_back_what_a_later_file_only_repeats_and_says_what_it_cannot(
    site, tmp_path
):
    site.publish("1")
    agent, client, file = site.add(), site.client, tmp_path / "fleet.toml"
    for text in (f"{TOP} = 1", f"{TOP} = 1\nlog_level = 'warning'"):
        file.write_text(text)
        client.wait_for_settings(client.apply_settings(file)["change"]["id"])
    client.wait_for_settings(client.roll_back_settings(1)["id"])
    assert (_top(agent), agent.device.settings.now.log_level) == (None, "warning")

    secret = _set(site, {"secrets.recorder": "rtsp://a:hunter2@b"})
    _set(site, DOOR | {"cameras.door.source": "{secrets.recorder}/door"})
    assert client.device_settings("one")["values"]["cameras.door.source"]["value"] == "***/door"
    undone = client.wait_for_settings(client.roll_back_settings(secret["id"])["id"])
    assert "no secrets.recorder is set" in undone["problems"]["one"]
    assert _set(site, {TOP: 2})["counts"] == {"applied": 1}  # That fault is not this change's.


@pytest.mark.slow
def test_a_group_is_kept_until_its_settings_have_left_its_devices(site):
    site.publish("1")
    agents = [site.add(it, {"site": "north"}) for it in "ab"]
    site.client.save_group("north", {"site": "north"})
    _set(site, {TOP: 1}, group="north")
    for agent in agents:
        agent.stop()
    made = site.client.unset_settings([TOP], group="north")
    with suppress(EdgefleetError):  # Refused, unless the change has already gone out.
        site.client.delete_group("north")
    site.client.wait_for_settings(made["change"]["id"], timeout_seconds=60)
    for agent in agents:
        agent.start()
    eventually(lambda: not any(map(_top, agents)))
