"""Logs, diagnoses and restarts from afar, and taking models and devices away."""

import os
import threading
import zipfile

import pytest

from edgefleet.client import remote
from edgefleet_agent.decisions.command_rules import CommandFilter
from edgefleet_agent.decisions.conversation import Reporter
from edgefleet_agent.link import remote_commands
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.commands import MAX_RESULT_BYTES, Command
from edgefleet_server.maintenance import backup
from edgefleet_server.trust import repository
from tests.support.processes import OPERATOR, Traffic, call
from tests.support.proxy import Proxy
from tests.support.releases import MODEL
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

SECRET = {"cameras.door.source": "rtsp://a:hunter2@b/", "cameras.door.model": MODEL}
SECRET |= {"cameras.door.enabled": False}


def _remove(site, **scope):
    return site.client.wait_for_removal(
        site.client.remove_model(MODEL, **scope)["id"], timeout_seconds=60
    )


def _files(agent):
    return [it for it in agent.folder.glob("models/**/*") if it.is_file()]


@pytest.mark.slow
def test_a_log_a_diagnosis_and_a_restart_that_refuses_no_connection(site, agent_process, tmp_path):
    agent, client = agent_process.start(), site.client
    site.deploy("1")
    client.wait_for_settings(client.set_settings(SECRET)["change"]["id"])
    env = {"EDGEFLEET_URL": client.url, "EDGEFLEET_TOKEN": site.token}
    assert f"{MODEL}:1: Serving cpu" in call(OPERATOR, "device", "logs", "one", env=env).stdout
    assert client.device_logs("one", since_seconds=0) == []
    client.diagnose_device("one", tmp_path / "one.zip")
    with zipfile.ZipFile(tmp_path / "one.zip") as archive:
        whole = b"".join(map(archive.read, archive.namelist())).decode()
    assert "onnxruntime" in whole
    assert "rtsp://a:***@b/" in whole
    assert not any(it in whole for it in ("hunter2", "PRIVATE KEY"))

    following = client.follow_device_logs("one", lines=1)
    next(following)
    with Traffic(agent.serves) as traffic:
        client.restart_device("one")
    assert traffic.failures == []
    assert "asked the agent to restart" in next(following)["text"]  # The ring outlasts the run.
    assert next(it for it in following if "is serving on" in it["text"])
    eventually(lambda: site.events().count("restarting") == 1)
    actions = [it["action"] for it in client.audit() if it["action"].startswith("command")]
    assert sorted(set(actions)) == ["command_diagnose", "command_logs", "command_restart"]
    agent.stop()


def test_a_command_is_taken_once_by_one_run_while_it_is_fresh(site):
    (reporter := Reporter(30)).sent_at[7] = 1000
    commands = CommandFilter("one", reporter)

    def take(now=1001, **changes):
        fields = {"number": 1, "instance": reporter.instance, "counter": 7, "seconds": 60}
        with site.server.fleet.read() as work:
            sealed = repository.sealed(
                work, Command(device="one", action="restart", **fields | changes)
            )
            return commands.take(sealed, repository.trust(work).fleet, now)

    assert not any((take(now=1061), take(instance="other"), take(counter=8)))
    assert (bool(take()), take()) == (True, None)


@pytest.mark.slow
def test_a_command_for_a_device_that_is_away_expires(site):
    agent = site.add()
    agent.stop()
    with pytest.raises(EdgefleetError, match="did not answer within 1 s"):
        site.client.restart_device("one", timeout_seconds=1)
    agent.start()
    site.await_online("one")
    with pytest.raises(EdgefleetError, match="simulated device keeps no log"):
        site.client.device_logs("one")
    assert agent.link.reporter.command.problem.message.endswith("keeps no log.")


def test_a_file_goes_on_from_where_it_was_and_one_past_the_limit_is_refused(
    site, monkeypatch, tmp_path
):
    agent, data, offsets = site.add(), os.urandom(400_000), []
    monkeypatch.setattr(remote_commands, "_diagnosis", lambda device: data)
    exchange = remote_commands.RemoteCommands._exchange

    def lossy(commands, piece):
        offsets.append(piece.offset)
        if len(offsets) == 4:
            site.server.broker.restart()
        return None if (reply := exchange(commands, piece)) and len(offsets) == 2 else reply

    monkeypatch.setattr(remote_commands.RemoteCommands, "_exchange", lossy)
    site.client.diagnose_device("one", tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == data
    assert (offsets == sorted(offsets), offsets.count(0)) == (True, 1)
    data = bytes(MAX_RESULT_BYTES + 1)
    with pytest.raises(EdgefleetError, match="past the limit of 2 MiB"):
        site.client.diagnose_device("one", tmp_path / "file")
    agent.stop()


@pytest.mark.slow
def test_a_file_crosses_a_slow_link_about_once(site, monkeypatch, tmp_path):
    data = os.urandom(100_000)
    monkeypatch.setattr(remote_commands, "_diagnosis", lambda device: data)
    with Proxy([site.server.settings.mqtt_port], "me:mine") as proxy:
        agent = site.add(proxy=proxy.url, heartbeat_seconds=30, reply_timeout_seconds=8)
        proxy.bytes, proxy.bytes_per_second = 0, 3000
        site.client.diagnose_device("one", tmp_path / "file", timeout_seconds=75)
        assert ((tmp_path / "file").read_bytes(), proxy.bytes < 1.3 * len(data)) == (data, True)
        agent.stop()


@pytest.mark.slow
def test_following_a_log_outlasts_the_server(site, agent_process, monkeypatch):
    monkeypatch.setattr(remote, "FOLLOW_SECONDS", 0.2)
    agent_process.start()
    site.await_online("one")
    delays, texts = [], []
    with remote.Remote(site.client.url, site.token) as client:
        following = client.follow_device_logs("one", lines=1, on_delay=delays.append)
        next(following)
        site.stop()
        (reader := threading.Thread(target=lambda: texts.append(next(following)["text"]))).start()
        eventually(lambda: delays or not reader.is_alive())
        site.start()
        reader.join(90)
    assert (delays, texts) == (["The server cannot be reached."], ["The device is offline."])


def test_those_who_follow_a_log_lock_out_no_restart_and_are_not_on_the_page(site):
    site.add().stop()

    def ask(**body):
        return site.client._call("POST", "devices", "one", "commands", json=body)["state"]

    with pytest.raises(EdgefleetError, match="too many commands"):
        [ask(action="logs", after=1) for _ in range(4)]
    assert ask(action="restart") == "waiting"
    page = site.client._http.get(f"{site.client.url}/devices/one/log").text
    assert ("<b>Restart</b>" in page, "<b>Logs</b>" in page) == (True, False)


@pytest.mark.slow
def test_a_removed_model_frees_everything_and_stays_away_until_a_new_rollout(site, agent_process):
    agent, away = agent_process.start(), site.add("away", launch=ThreadWorker)
    first = site.deploy("1")
    site.deploy("2")
    site.client.pin_device("one", MODEL)
    away.stop()
    eventually(lambda: not site.client.device("away")["online"])
    assert _remove(site)["offline"] == 1
    assert (agent.post().status_code, agent.workers(), _files(agent)) == (404, [], [])
    assert (
        site.client.device("one")["models"],
        agent.http.get(f"{agent.url}/v1/models").json(),
    ) == ({}, {})

    late = site.add("late", launch=ThreadWorker)
    assert site.steer(first, "rollback")["state"] == "rolled-back"
    away.start(launch=ThreadWorker)
    eventually(lambda: not site.client.device("away")["models"] and not _files(away))
    assert late.device.journal.state.models == away.restart().device.journal.state.models == {}
    assert site.roll_out("2")["counts"] == {"updated": 3}
    assert (agent.serves(), late.serves(), away.serves()) == ("2", "2", "2")


@pytest.mark.slow
def test_a_rollout_that_overtakes_a_removal_leaves_no_gap(site):
    agent, other = (site.add(it, launch=ThreadWorker) for it in ("one", "other"))
    site.deploy("1")
    agent.stop()
    eventually(lambda: not site.client.device("one")["online"])
    _remove(site, device="one")
    site.publish("2")
    rollout = site.start_rollout("2")
    agent.start(launch=ThreadWorker)
    assert site.wait(rollout)["counts"] == {"updated": 2}
    assert (agent.status.previous, other.status.previous) == ("1", "1")


@pytest.mark.slow
def test_a_retired_device_wipes_itself_when_it_is_next_heard_and_is_then_revoked(
    site, agent_process
):
    agent = agent_process.start()
    site.deploy("1")
    site.client.wait_for_settings(site.client.set_settings(SECRET)["change"]["id"])
    agent.stop()
    assert site.client.retire_device("one")["retiring"]
    assert _files(agent)
    agent.start()
    eventually(lambda: site.client.device("one")["revoked"])
    assert (site.client.device("one")["wiped"], agent.post().status_code, _files(agent)) == (
        True,
        404,
        [],
    )
    left = b"".join(it.read_bytes() for it in agent.folder.iterdir() if it.is_file())
    assert b"hunter2" not in left
    assert not any(b"Serving cpu" in it.read_bytes() for it in agent.folder.glob("log*"))


def test_a_restored_server_revokes_a_device_that_has_wiped_itself_since(site, tmp_path):
    site.add()
    backup.back_up(site.data, tmp_path / "backup", unencrypted=True)
    site.client.retire_device("one")
    eventually(lambda: site.client.device("one")["revoked"])
    site.stop()
    backup.restore(tmp_path / "backup", restored := tmp_path / "restored")
    site.data = restored
    site.start()
    eventually(lambda: site.client.device("one")["wiped"])
    assert site.client.device("one")["revoked"]
