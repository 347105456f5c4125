import pytest

from edgefleet_common.errors import EdgefleetError
from tests.support.clocks import pass_time
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker


@pytest.fixture
def trio(site):
    agents = {
        name: site.add(name, {"side": name[0]}, launch=ThreadWorker) for name in ("a1", "a2", "b1")
    }
    site.deploy("1")
    return agents


def _versions(agents):
    return sorted(agent.status.serving.version for agent in agents.values())


def _await(site, rollout, **wanted):
    def look():
        now = site.client.rollout(rollout["id"])
        return all(str(value) in str(now[key]) for key, value in wanted.items()) and now

    return eventually(look, show=lambda: site.client.rollout(rollout["id"]))


@pytest.mark.slow
def test_a_wave_waits_for_its_soak_and_its_requests_across_a_restart(site, trio):
    site.publish("2")
    plan = {"waves": ["1", "100%"], "soak_seconds": 300, "min_samples": 3}
    rollout = site.start_rollout("2", gates={"latency": None}, **plan)  # Three times are noise.
    _await(site, rollout, reason="0 of 3 live inputs")
    (first,) = [it for it in trio.values() if it.dispatcher.shadow]
    for count in (1, 2, 3):
        eventually(lambda: first.dispatcher.shadow.wants_input)
        first.ask()
        eventually(lambda count=count: first.status.agreement.compared == count)
    _await(site, rollout, reason="soaks")
    site.stop()
    site.start()
    pass_time(site, 301)
    _await(site, rollout, reason="0 of 3")
    assert _versions(trio) == ["1", "1", "2"]
    for agent in list(trio.values()) * 3:
        agent.serves()
    _await(site, rollout, wave=2, reason="soaks")
    assert site.steer(rollout, "promote")["state"] == "completed"
    assert _versions(trio) == ["2"] * 3


def test_a_failure_in_the_first_wave_spares_the_rest(site, trio):
    site.publish("2", fault="swapped")
    rollout = site.roll_out("2", waves=["1", "100%"])
    assert (rollout["state"], site.alerts()) == ("halted", ["halted"])
    assert sorted(it["bytes_received"] > 0 for it in rollout["devices"]) == [False, False, True]
    assert _versions(trio) == ["1"] * 3


@pytest.mark.slow
def test_a_rollback_takes_each_device_to_what_it_had(site, trio):
    site.publish("2")
    site.roll_out("2", select={"side": "a"})
    third = site.deploy("3")
    assert site.steer(third, "rollback")["state"] == "rolled-back"
    assert {name: it.serves() for name, it in trio.items()} == {"a1": "2", "a2": "2", "b1": "1"}


@pytest.mark.slow
def test_rollbacks_can_go_back_step_by_step_but_never_undo_a_later_rollout(site):
    agent = site.add(launch=ThreadWorker)
    first, second, third = (site.deploy(version) for version in "123")
    assert site.steer(second, "rollback")["counts"] == {"superseded": 1}
    assert agent.serves() == "3"
    site.steer(third, "rollback")
    site.steer(second, "rollback")
    assert agent.serves() == "1"
    assert "no earlier release" in site.steer(first, "rollback")["devices"][0]["reason"]
    assert agent.serves() == "1"


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["abort", "pause", "rollback"])
def test_a_device_that_was_away_does_not_get_what_was_called_off(site, verb):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    agent.stop()
    site.publish("2")
    rollout = site.start_rollout("2")
    site.client.steer_rollout(rollout["id"], verb)
    agent.start(launch=ThreadWorker)
    site.deploy("7", name="shapes")
    assert (agent.serves(), site.member(rollout)["bytes_received"]) == ("1", 0)
    if verb == "pause":
        assert site.steer(rollout, "resume")["state"] == "completed"
    else:
        with pytest.raises(EdgefleetError, match="cannot be resumed"):
            site.client.steer_rollout(rollout["id"], "resume")


@pytest.mark.slow
def test_an_offline_device_holds_up_only_the_end(site, trio):
    trio["b1"].stop()
    eventually(lambda: not site.client.device("b1")["online"])
    site.publish("2")
    rollout = site.start_rollout("2", waves=["1", "2", "3"])
    _await(site, rollout, wave=3, reason="b1, offline")
    trio["b1"].start(launch=ThreadWorker)
    assert site.wait(rollout)["counts"] == {"updated": 3}
