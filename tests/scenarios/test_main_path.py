"""Publish, roll out, serve, report and roll back."""

import shutil

import pytest

from edgefleet_common.errors import EdgefleetError
from tests.support.marks import slow
from tests.support.processes import Traffic
from tests.support.releases import BLUE, MODEL
from tests.support.waiting import eventually


def test_a_release_goes_out_and_comes_back_without_a_failed_request(site_on_each_broker):
    site = site_on_each_broker
    agent = site.add()
    site.deploy("1", ballast=300_000)
    assert agent.ask(BLUE) == ("1", "blue")

    with Traffic(agent.serves) as traffic:
        second = site.deploy("2", ballast=300_000, seed=2)
        eventually(lambda: traffic.answers["2"])
        back = site.steer(second, "rollback")
        assert agent.serves() == "1"
    assert traffic.failures == []
    assert back["state"] == "rolled-back"
    assert back["devices"][0]["bytes_received"] == second["devices"][0]["bytes_received"] > 300_000

    def reported():
        return {it["version"]: it["requests"] for it in site.client.device("one")["traffic"]}

    asked = {"1": traffic.answers["1"] + 2, "2": traffic.answers["2"]}
    eventually(lambda: reported() == asked)
    assert site.client.devices()[0]["models"][MODEL]["version"] == "1"


def test_a_device_restarts_serves_and_rolls_back_with_the_server_gone(site):
    agent = site.add()
    site.deploy("1")
    rollout = site.deploy("2")
    site.stop()

    assert agent.restart().serves() == "2"
    agent.device.roll_back(MODEL)
    assert agent.restart().serves() == "1"

    site.start()
    eventually(lambda: site.member(rollout)["state"] == "failed")
    eventually(lambda: "rolled_back" in site.alerts())
    assert agent.serves() == "1"
    assert site.steer(rollout, "retry")["state"] == "completed"
    assert agent.serves() == "2"


@pytest.mark.slow
def test_only_what_changed_travels_from_whichever_release_is_held(site):
    site.add()
    first = site.deploy("1", ballast=1_000_000)
    site.publish("2", ballast=1_000_000, seed=2)
    third = site.deploy("3", ballast=1_000_000)
    assert first["devices"][0]["bytes_received"] > 1_000_000
    assert third["devices"][0]["bytes_received"] < 20_000


@pytest.mark.slow
def test_each_device_gets_the_best_artifact_that_suits_it(site):
    site.add("plain")
    site.add("stand-in", stand_in="jetson")
    site.deploy("1", targets=("cpu", "jetson"))
    models = {it["name"]: it["models"][MODEL] for it in site.client.devices()}
    assert (models["plain"]["target"], models["plain"]["stand_in"]) == ("cpu", False)
    assert (models["stand-in"]["target"], models["stand-in"]["stand_in"]) == ("jetson", True)

    site.publish("2", targets=("jetson",))
    skipped = site.member(site.roll_out("2"), "plain")
    assert skipped["state"] == "skipped"
    assert "jetson needs" in skipped["reason"]
    with pytest.raises(EdgefleetError, match="No selected device can take"):
        site.start_rollout("2", select={"name": "plain"})


@pytest.mark.slow
def test_a_device_that_turns_out_to_be_other_hardware_gets_its_own_artifact(site):
    agent = site.enrol("one")
    site.publish("1", targets=("cpu", "jetson"))
    rollout = site.start_rollout("1")
    agent.stand_in = "jetson"
    agent.start()
    assert site.wait(rollout)["devices"][0]["target"] == "jetson"


@pytest.mark.slow
def test_two_models_are_updated_apart(site):
    agent = site.add()
    site.deploy("1")
    site.deploy("7", name="shapes")
    site.deploy("2")
    assert {name: it.serving.version for name, it in agent.device.statuses().items()} == {
        MODEL: "2",
        "shapes": "7",
    }


@pytest.mark.parametrize("broker", ["mosquitto", slow("embedded")])
@pytest.mark.slow
def test_a_copied_state_folder_is_flagged_and_stands_down(open_site, broker):
    site = open_site(broker)
    original = site.add()
    site.deploy("1")
    original.stop()
    shutil.copytree(original.folder, site.folder / "copy", ignore=shutil.ignore_patterns("*.sock"))
    original.start()
    site.await_online("one")
    copy = site.agent_on(site.folder / "copy").start()

    eventually(lambda: "cloned" in site.alerts())
    eventually(lambda: "standing down" in copy.link.state)
    site.deploy("2")
    assert (original.serves(), copy.serves()) == ("2", "1")


@pytest.mark.slow
def test_restarts_are_not_taken_for_a_clone(site):
    agent = site.add()
    for _ in range(6):
        agent.stop()
        eventually(lambda: not site.client.device("one")["online"])
        agent.start()
        site.await_online("one")
    assert site.alerts() == []
