"""Rollouts that advance, or stop, on what real agents see of real traffic."""

import itertools

import numpy as np
import pytest

from edgefleet_agent.serving.wire import Infer
from tests.builder.models import classifier_project
from tests.support.marks import slow
from tests.support.processes import OPERATOR, Daemon, Traffic, call_json
from tests.support.releases import MODEL, SIDE, picture
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

DIM = [picture(colour) for colour in ((60, 9, 9), (9, 60, 9), (9, 9, 60))]


def _dim_traffic(*agents):
    turns = itertools.cycle(itertools.product(DIM, agents))
    return Traffic(lambda: (turn := next(turns))[1].ask(turn[0])[0], threads=1)


@pytest.mark.slow
def test_a_release_that_collapses_where_no_agent_shadows_is_caught_by_the_gates(site, monkeypatch):
    agents = [site.add(name, launch=ThreadWorker, heartbeat_seconds=0.2) for name in "abc"]
    site.deploy("1")
    site.publish("2", fault="needs light")
    monkeypatch.setattr("edgefleet_agent.update.comparison.shadow_rules", lambda *_: None)
    with _dim_traffic(*agents) as traffic:
        eventually(lambda: sum(it["requests"] for it in site.client.traffic()) > 600)
        ended = site.roll_out(
            "2", waves=["1", "100%"], min_samples=300, roll_back=True, gates={"latency": None}
        )
    assert (ended["state"], ended["counts"]) == ("rolled-back", {"cancelled": 2, "rolled-back": 1})
    assert {it["gate"] for it in ended["gates"] if it["outcome"] == "fail"} <= {
        "predictions",
        "confidence",
    }
    (halt,) = [it for it in site.client.decisions(ended["id"]) if it["action"] == "halt"]
    assert halt["sentence"] == ended["reason"]
    assert all(it in ended["gates"] for it in halt["gates"] if it["outcome"] != "wait")
    assert (traffic.failures, [agent.serves() for agent in agents]) == ([], ["1"] * 3)

    site.publish("3")
    with _dim_traffic(*agents):
        ended = site.roll_out("3", waves=["1", "100%"], min_samples=100, gates={"latency": None})
    assert ended["state"] == "completed"


@pytest.mark.parametrize(("fault", "serving"), [slow(None, "2"), ("needs light", "1")])
def test_a_shadow_takes_over_only_if_it_agrees_even_offline(site, fault, serving):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    site.publish("2", fault=fault)
    rollout = site.start_rollout("2", min_agreement=0.9)
    eventually(lambda: "0 of 20" in site.member(rollout)["reason"])
    site.stop()
    agent.restart(launch=ThreadWorker)
    eventually(lambda: agent.status.phase == "shadowing")
    with _dim_traffic(agent) as traffic:
        eventually(lambda: agent.status.phase != "shadowing")
    assert (agent.serves(), traffic.failures) == (serving, [])
    assert traffic.answers["1"] >= (3 if fault else 20)
    assert not (fault and traffic.answers["2"])
    site.start()
    (gate,) = [it for it in site.wait(rollout)["gates"] if it["gate"] == "agreement"]
    assert gate["outcome"] == ("fail" if fault else "pass")


@pytest.mark.slow
def test_v2_requests_are_shadowed_too(site):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    site.publish("2")
    site.start_rollout("2", min_agreement=1)
    body = np.random.default_rng(0).random((2, 3, SIDE, SIDE), np.float32).tobytes()
    eventually(lambda: agent.dispatcher.ask(Infer(0, MODEL), body).installed.version == "2")
    assert agent.status.agreement.mean == 1


@pytest.mark.slow
def test_a_device_without_room_for_a_shadow_says_so(site):
    agent = site.add()
    site.deploy("1")
    agent.restart(memory_budget=int(1.2 * agent.dispatcher.active.worker.memory_bytes())).serves()
    site.publish("2")
    assert "MB of memory" in site.roll_out("2", min_agreement=0.9)["devices"][0]["reason"]


@pytest.mark.slow
def test_a_rehearsal_with_simulated_devices(site, daemons, tmp_path):
    faults = [
        "--fault",
        "slow@2/jetson",
        "--fault",
        "wrong-answers@3",
        "--target",
        "jetson",
        "--target",
        "arm-cpu",
    ]
    command = [*OPERATOR, "simulate", site.client.create_token(6)["token"], "--devices", 6, *faults]
    simulator = daemons(
        Daemon([*command, "--rate", 50, "--heartbeat", "0.5s"], tmp_path / "log")
    ).start(wait=False)
    eventually(lambda: [it["online"] for it in site.client.devices()] == [True] * 6)
    site.deploy("1", targets=("jetson", "arm-cpu"))
    eventually(lambda: sum(it["requests"] for it in site.client.traffic()) > 300)
    for version, gate in (("2", "latency"), ("3", "installs")):
        site.publish(version, targets=("jetson", "arm-cpu"))
        ended = site.roll_out(version, waves=["1", "100%"], soak_seconds=600, roll_back=True)
        failed = [it for it in ended["gates"] if it["outcome"] == "fail"]
        assert (ended["state"], ended["wave"], failed[0]["gate"]) == ("rolled-back", 1, gate)
        assert version == "3" or [it["target"] for it in failed] == ["jetson"]
    simulator.stop()


@pytest.mark.slow
def test_deploy_builds_for_the_fleets_own_targets(site, tmp_path):
    site.add("stand-in", stand_in="jetson")
    site.add("other", stand_in="arm-cpu")
    env = {
        "EDGEFLEET_URL": site.client.url,
        "EDGEFLEET_TOKEN": site.token,
        "EDGEFLEET_CACHE": str(tmp_path / "cache"),
    }
    (tmp_path / "project").mkdir()
    spec = classifier_project(tmp_path / "project")
    ended = call_json(
        OPERATOR, "deploy", spec, "--soak", "0s", "--min-samples", 0, "--wait", env=env
    )
    assert [(it["target"], it["state"]) for it in ended["devices"]] == [
        ("arm-cpu", "updated"),
        ("jetson", "updated"),
    ]
    assert len(site.client.releases()[0]["artifacts"]) == 2
