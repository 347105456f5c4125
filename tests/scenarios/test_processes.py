"""Real processes that are killed, doubled, or given the wrong time."""

import psutil
import pytest

from edgefleet.client import Client
from tests.support.marks import slow
from tests.support.processes import AGENT, OPERATOR, AgentProcess, Daemon, call, call_json
from tests.support.releases import MODEL, make_release
from tests.support.soak import kill_during_updates, switch_under_load
from tests.support.waiting import eventually

FREE_PORTS = ("--port", 0, "--enroll-port", 0, "--mqtt-port", 0)


@pytest.mark.parametrize("kills", [4, slow(200)])
@pytest.mark.timeout(3600)
def test_kill_9_at_random_moments_of_updates(site, agent_process, kills):
    outcome = kill_during_updates(site, agent_process, kills, seed=1)
    assert sum(outcome.killed_in.values()) == kills
    assert outcome.wrong == []


@pytest.mark.slow
def test_switches_drop_no_request_and_leak_nothing(site, agent_process):
    switches = 50
    outcome = switch_under_load(site, agent_process, switches)
    assert outcome.failures == []
    assert set(outcome.answers) == {"a", "b"}
    early, late = outcome.early, outcome.late
    assert late.processes == early.processes
    assert late.threads <= early.threads + 2
    assert late.open_files <= early.open_files + 3
    assert late.memory_bytes < early.memory_bytes + 10e6
    assert late.disk_bytes < early.disk_bytes + 100e3


@pytest.mark.slow
def test_a_second_agent_on_one_folder_is_refused(site, agent_process):
    agent_process.start()
    site.deploy("1")
    second = call(AGENT, "run", "--state", agent_process.folder, "--port", 0, status=1)
    assert "Another agent is using" in second.stderr
    assert agent_process.serves() == "1"
    assert call_json(AGENT, "status", "--state", agent_process.folder)["running"]


@pytest.mark.slow
def test_workers_die_with_their_agent(site, agent_process):
    agent_process.start()
    site.deploy("1")
    _, *workers = agent_process.family()
    agent_process.kill()
    assert workers
    eventually(lambda: all(map(_is_gone, workers)))


@pytest.mark.slow
def test_the_clock_at_1970_then_ten_years_ahead_then_jumping(site, daemons, wrong_clock):
    folder, env = site.folder / "one", wrong_clock("1970")
    token = site.client.create_token()["token"]
    call(AGENT, "enroll", token, "--name", "one", "--state", folder, env=env)
    agent = daemons(AgentProcess(folder, env)).start()
    assert agent.log.startswith("1970")
    site.deploy("1")

    wrong_clock(3650)
    site.client.change_device("one", bytes_per_second=100_000)
    site.publish("2", ballast=300_000)
    rollout = site.start_rollout("2")
    jumps = iter([-7300, 3650, 1] * 10_000)
    eventually(lambda: wrong_clock(next(jumps)) and site.member(rollout)["state"] == "updated")
    agent.stop()
    wrong_clock(3650)
    assert agent.start().serves() == "2"
    site.deploy("3")
    times = [event["at"] for event in site.client.device("one")["events"]]
    assert max(times) - min(times) < 3600


@pytest.fixture
def real_server(tmp_path, daemons):
    server = daemons(Daemon([*OPERATOR, "server", "--data", tmp_path / "data"], tmp_path / "log"))
    client = Client(server.start(*FREE_PORTS).url, (tmp_path / "data/admin-token").read_text())
    call(
        AGENT,
        "enroll",
        client.create_token()["token"],
        "--name",
        "one",
        "--state",
        tmp_path / "one",
    )
    return server, client, daemons(AgentProcess(tmp_path / "one"))


def _start(client, folder, version, **options):
    client.publish(make_release(folder, version, **options))
    return client.start_rollout(f"{MODEL}:{version}", soak_seconds=0, min_samples=0)["id"]


@pytest.mark.slow
def test_the_server_killed_in_mid_rollout(tmp_path, real_server):
    server, client, agent = real_server
    agent.start("--bandwidth", "1M")
    rollout = _start(client, tmp_path, "1", ballast=3_000_000)
    eventually(lambda: client.rollout(rollout)["devices"][0]["bytes_received"] > 500_000)
    _, broker = server.family()
    server.kill()
    eventually(lambda: _is_gone(broker))
    server.start()
    assert client.wait_for_rollout(rollout, timeout_seconds=90)["state"] == "completed"
    assert agent.serves() == "1"


@pytest.mark.slow
def test_400_days_offline_through_two_rotations_and_an_expiry(tmp_path, real_server, wrong_clock):
    server, client, agent = real_server
    agent.start()
    client.wait_for_rollout(_start(client, tmp_path, "1"), timeout_seconds=90)
    agent.stop()
    expired = client.device("one")["certificate_expires"]
    for role in ("root", "release", "snapshot", "timestamp", "assignment", "ca") * 2:
        client.rotate_key(role)
    server.stop()

    server.env = agent.env = wrong_clock(400)
    assert agent.start().serves() == "1"
    server.start()
    ended = client.wait_for_rollout(_start(client, tmp_path, "2"), timeout_seconds=90)
    assert (ended["state"], agent.serves()) == ("completed", "2")
    assert ended["created"] > expired
    assert client.device("one")["certificate_expires"] > expired + 390 * 86_400


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
