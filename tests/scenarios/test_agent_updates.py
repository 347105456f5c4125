"""A real daemon replaces itself, or finds that it should not."""

import random
import signal
import socket
import time
from contextlib import suppress

import psutil
import pytest

from edgefleet_ota.manifest import AGENT as NAME
from tests.support.agents import make_agent_release, write_wheel
from tests.support.processes import AGENT, AgentProcess, Traffic, call, call_json
from tests.support.waiting import eventually

PATIENCE = 300


@pytest.fixture
def agent(site, agent_process):
    """Serving a model."""
    agent_process.start()
    site.deploy("1")
    return agent_process


def start(site, version, plan=None, **options):
    site.client.publish(make_agent_release(site.folder, version, **options))
    return site.start_rollout(version, model=NAME, **plan or {})


def end(site, rollout):
    return site.client.wait_for_rollout(rollout["id"], timeout_seconds=PATIENCE)


def update(site, agent, version, **options):
    rollout = end(site, start(site, version, **options))
    assert rollout["state"] == "completed", agent.log
    return rollout


def refusal(site, agent, version, **options):
    rollout = end(site, start(site, version, **options))
    assert (rollout["state"], rollout["devices"][0]["state"]) == ("halted", "failed"), agent.log
    return rollout["devices"][0]["reason"]


def running(agent):
    """The version that answers on the device's port."""
    return agent.http.get(f"{agent.url}/v2").json()["version"]


def reported(site, name="one"):
    return site.client.device(name)["models"].get(NAME, {})


def cut_power(agent):
    family = agent.family()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    agent.process.wait()
    eventually(lambda: all(map(is_gone, family)))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def test_a_good_release_takes_over_and_goes_back_without_losing_a_request(site, agent):
    base = running(agent)
    helper = write_wheel(site.folder, "helper", "2.0", {"helper.py": ""}, "py3-none-any")
    with Traffic(agent.serves, threads=1) as traffic:
        rollout = update(site, agent, "7.0", requires=["helper>=2", "msgspec"], beside=[helper])
        assert running(agent) == site.client.device("one")["agent_version"] == "7.0"
        assert (reported(site)["version"], reported(site)["previous"]) == ("7.0", "base")
    assert (traffic.failures, set(traffic.answers)) == ([], {"1"})
    assert all("/environment/" in it.cmdline()[0] for it in agent.family()[1:])

    site.deploy("2")
    agent.stop()
    assert (running(agent.start()), agent.serves()) == ("7.0", "2")
    assert "Another agent is using" in call(AGENT, "run", "--state", agent.folder, status=1).stderr

    site.await_online("one")
    site.client.steer_rollout(rollout["id"], "rollback")
    eventually(lambda: site.member(rollout)["state"] == "rolled-back", PATIENCE)
    assert (running(agent), agent.serves()) == (base, "2")
    eventually(lambda: not list((agent.folder / "models" / NAME).iterdir()))


@pytest.mark.slow
def test_broken_releases_fail_their_rehearsal_while_the_old_agent_serves(site, agent):
    before = agent.family()
    with Traffic(agent.serves, threads=1) as traffic:
        assert "No module named 'left_out'" in refusal(site, agent, "7.1", fault="does not import")
        reason = refusal(site, agent, "7.2", fault="wrong answers")
    assert "colours:1 fails" in reason
    assert "said 'blue' (1.00), and should say 'red'" in reason
    assert (traffic.failures, agent.family()) == ([], before)
    assert reported(site)["version"] == "base"


@pytest.mark.slow
def test_a_release_that_never_reconnects_is_tried_twice_and_then_held(site, agent):
    base, plan = running(agent), {"limits": {"reconnect_seconds": 0.5}}
    reason = refusal(site, agent, "7.3", fault="never reconnects", plan=plan)
    assert "did not reach the server" in reason
    assert agent.log.count("Starting the agent 7.3, on trial") == 2
    assert (running(agent), agent.serves()) == (base, "1")

    agent.stop()
    status = call_json(AGENT, "status", "--state", agent.folder)["agent"]
    assert (status["phase"], status["failure"]["code"]) == ("steady", "not_reconnected")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fault": "broken API"}, "Its API answered a request to colours with 500"),
        ({"fault": "another format"}, "records that the old agent cannot read"),
        ({"requires": ["msgspec>=99"]}, "edgefleet needs msgspec>=99"),
        ({"fault": "crashes"}, "2 times. It exited with status 3."),
        ({"fault": "hangs", "plan": {"limits": {"load_seconds": 30}}}, "did not start within"),
        ({"fault": "wrong answers on trial"}, "colours:1 fails. The known answers differ"),
        ({"fault": "another format on trial"}, "records that the old agent cannot read"),
    ],
    ids=lambda it: it.get("fault", "needs more") if isinstance(it, dict) else "",
)
def test_other_faults_cost_no_request(site, agent, options, words):
    base = running(agent)
    with Traffic(agent.serves, threads=1) as traffic:
        assert words in refusal(site, agent, "7.4", **options)
    assert (traffic.failures, running(agent)) == ([], base)
    site.deploy("2")
    assert agent.serves() == "2"


@pytest.mark.slow
def test_power_cuts_are_no_evidence_against_a_release(site, agent):
    base, chance = running(agent), random.Random(1)
    rollout = start(site, "7.0", fault="waits for a file")
    stages = (
        "models/*/*/*/edgefleet.whl",
        "models/*/*/environment/bin",
        "rehearsal",
        "before-trial",
    )
    for stage in stages:
        eventually(lambda stage=stage: any(agent.folder.glob(stage)), PATIENCE)
        time.sleep(chance.uniform(0, 0.3))
        cut_power(agent)
        assert (agent.start().serves(), running(agent)) == ("1", base)

    eventually(lambda: "7.0, on trial" in agent.log and running(agent) == "7.0", PATIENCE)
    cut_power(agent)
    site.stop()
    assert (agent.start().serves(), running(agent)) == ("1", base)
    (agent.folder / "go").touch()
    site.start()
    assert end(site, rollout)["state"] == "completed"
    assert "rolled_back" not in site.events()
    cut_power(agent)
    site.stop()
    assert (agent.start().serves(), running(agent)) == ("1", "7.0")


@pytest.mark.slow
def test_an_outage_during_the_trial_is_no_evidence_either(site, agent):
    plan = {"limits": {"reconnect_seconds": 30}}
    rollout = start(site, "7.0", plan, fault="waits for a file")
    eventually(lambda: "7.0, on trial" in agent.log, PATIENCE)
    site.stop()
    (agent.folder / "go").touch()
    eventually(lambda: "Went back to the agent base" in agent.log, PATIENCE)
    site.start()
    assert (end(site, rollout)["state"], running(agent)) == ("completed", "7.0")


@pytest.mark.slow
def test_an_abort_calls_a_trial_off(site, agent):
    base, rollout = running(agent), start(site, "7.0", fault="waits for a file")
    eventually(lambda: "7.0, on trial" in agent.log, PATIENCE)
    site.client.steer_rollout(rollout["id"], "abort")
    (agent.folder / "go").touch()
    eventually(lambda: "Starting the agent base" in agent.log, PATIENCE)
    assert (running(agent), agent.serves()) == (base, "1")
    assert "failure" not in call_json(AGENT, "status", "--state", agent.folder)["agent"]


@pytest.mark.slow
def test_a_bad_release_stops_at_the_first_wave(site, agent, daemons):
    other = daemons(AgentProcess(site.enrol("two").folder)).start()
    eventually(lambda: site.client.device("two")["models"])
    plan = {"waves": ["1", "100%"], "roll_back": True}
    ended = end(site, start(site, "7.1", plan, fault="wrong answers"))
    assert ended["state"] == "rolled-back"
    assert sorted(it["state"] for it in ended["devices"]) == ["cancelled", "failed"]
    update(site, agent, "7.2", plan=plan)
    assert (running(agent), running(other)) == ("7.2", "7.2")


@pytest.mark.slow
def test_ways_back_from_a_release_that_passed_its_trial(site, agent):
    base = running(agent)

    def again():
        site.client.steer_rollout(rollout["id"], "retry")
        eventually(lambda: reported(site)["version"] == "7.1", PATIENCE)

    def is_back(words):
        eventually(lambda: words in site.member(rollout)["reason"], PATIENCE)
        return (running(agent), agent.serves()) == ("7.0", "1")

    whole = update(site, agent, "7.0")["devices"][0]["bytes_received"]
    rollout = update(site, agent, "7.1")
    assert rollout["devices"][0]["bytes_received"] < whole / 3

    assert call_json(AGENT, "rollback", NAME, "--state", agent.folder)["version"] == "7.0"
    assert is_back("Someone at the device asked")
    again()

    for _ in range(3):
        assert running(agent) == "7.1"
        (child := agent.family()[0].children()[0]).kill()
        eventually(lambda child=child: is_gone(child))
    assert is_back("crashed or hung 3 times")
    again()

    agent.stop()
    (about,) = agent.folder.glob("models/*/*/environment/lib/*/*/edgefleet-7.1.dist-info")
    next(about.parent.glob("edgefleet_agent/serving/__pycache__/worker_main.*")).write_bytes(b"")
    agent.start()
    assert is_back("damaged")

    site.client.withdraw(f"{NAME}:7.0")
    eventually(lambda: reported(site)["version"] == "base", PATIENCE)
    assert (running(agent), agent.serves()) == (base, "1")


@pytest.mark.slow
def test_systemd_hears_one_process_throughout(site, agent_process, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        systemd.bind(name := f"\0edgefleet-{tmp_path.name}-{id(systemd)}")
        systemd.settimeout(PATIENCE)
        agent_process.env = {"NOTIFY_SOCKET": f"@{name[1:]}", "WATCHDOG_USEC": "2000000"}
        rollout, heard = start(site, "7.0"), []
        agent_process.start()

        def listen():
            word, ((_, _, sender),), _, _ = systemd.recvmsg(99, 99)
            heard.append((word, int.from_bytes(sender[:4], "little")))

        while site.member(rollout)["state"] != "updated":
            listen()
        assert {word for word, _ in heard} == {b"READY=1", b"WATCHDOG=1"}
        family = agent_process.family()
        agent_process.process.send_signal(signal.SIGTERM)
        while heard[-1][0] != b"STOPPING=1":
            listen()
    assert {sender for _, sender in heard} == {agent_process.process.pid}
    assert agent_process.process.wait(60) == 0
    eventually(lambda: all(map(is_gone, family)))
