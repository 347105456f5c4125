"""A device's disk is stolen, or its TPM is late, absent or cleared."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

from edgefleet_agent.commands import Commands
from edgefleet_agent.state.identity import identity_record
from edgefleet_agent.state.sealing import memory_folder
from edgefleet_agent.state.sealing.memory_folder import SHARED_MEMORY
from edgefleet_common.encryption import is_encrypted
from edgefleet_ota.formats import SEALED
from edgefleet_ota.manifest import AGENT as AGENT_NAME
from tests.support import agents
from tests.support.processes import AGENT, OPERATOR, AgentProcess, call, call_json
from tests.support.releases import MODEL
from tests.support.swtpm import SoftwareTpm, holding
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

PRIVATE = {"requires": (SEALED,), "ballast": 300_000}
HOOK = "http://user:hunter2@127.0.0.1:9/events"


def _weights(site, version="1", name=MODEL):
    return (site.folder / f"{name}-{version}/cpu/model.onnx").read_bytes()[100_000:100_064]


def _protection(site, name="one"):
    return site.client.device(name)["protection"]


def _sealed(site, tpm, **settings):
    agent = site.add(tpm=tpm.address, launch=ThreadWorker, **settings)
    eventually(lambda: _protection(site)["state"] == "sealed")
    return agent


def _set(site, values):
    site.client.wait_for_settings(site.client.set_settings(values)["change"]["id"])


def _enrolled(site, tpm, daemons, *words, name="one"):
    token, folder = site.client.create_token()["token"], site.folder / "one"
    said = call(AGENT, "enroll", token, "--name", name, "--state", folder, *words, env=tpm.env)
    assert "sealed to the TPM" in said.stdout
    return daemons(AgentProcess(folder, tpm.env))


def test_a_device_in_use_is_sealed_and_serves_while_its_tpm_is_late(site, tpm):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    _set(site, {"outputs.till.webhook": HOOK, f"models.{MODEL}.top_k": 1})
    assert "not protected" in _protection(site)["detail"]
    assert len(holding(agent.folder, b"PRIVATE KEY", b"hunter2")) == 4

    agent.restart(tpm=tpm.address, launch=ThreadWorker)
    eventually(lambda: _protection(site)["state"] == "sealed")
    assert not holding(agent.folder, b"PRIVATE KEY", b"hunter2")

    with tpm.stalled():
        agent.restart(tpm=tpm.address, launch=ThreadWorker)
        assert len(agent.predictions()) == 1  # Settings without a password are in force.
        assert not agent.device.settings.now.outputs
        assert "its key is sealed" in agent.link.state
    eventually(lambda: agent.link.state.startswith("connected"))
    assert agent.device.settings.now.outputs["till"].webhook == HOOK
    assert not holding(agent.folder, b"PRIVATE KEY", b"hunter2")


def test_a_release_that_must_be_sealed_skips_other_devices_and_takes_deltas(site, tpm):
    agent, bare = _sealed(site, tpm), site.enrol("bare")
    site.publish("1", **PRIVATE)
    rollout = site.roll_out("1")
    assert "must be sealed to a TPM" in site.member(rollout, "bare")["reason"]
    site.deploy("2", **PRIVATE)
    assert agent.serves() == "2"
    assert agent.status.bytes_received < 50_000
    assert not holding(agent.folder, _weights(site))
    assert not holding(bare.folder, _weights(site))
    (in_memory,) = SHARED_MEMORY.glob(
        f"{agent.device.slots.sealed.memory.prefix}{agent.status.serving.manifest[:16]}"
    )
    assert not holding(in_memory, _weights(site))
    eventually(lambda: f"{MODEL}:2" in _protection(site)["detail"])

    site.stop()
    assert agent.restart(tpm=tpm.address, launch=ThreadWorker).serves() == "2"
    assert agent.device.roll_back(MODEL).version == agent.serves() == "1"


@pytest.mark.slow
def test_without_its_tpm_a_device_serves_what_is_plain_and_deletes_nothing(site, tpm):
    agent = _sealed(site, tpm)
    site.deploy("1")
    site.deploy("2", **PRIVATE)
    site.deploy("1", name="private", **PRIVATE)
    agent.stop()
    before = {it: it.read_bytes() for it in agent.folder.glob("models/**/*.onnx")}
    tpm.cut_power()
    assert agent.start(tpm=tpm.address).serves() == "1"
    private = agent.device.dispatchers.get("private")
    assert "is sealed. The TPM does not answer" in eventually(lambda: private.outage)
    eventually(lambda: agent.status.delay)
    assert before == {it: it.read_bytes() for it in agent.folder.glob("models/**/*.onnx")}

    tpm.start()
    agent.await_version("2")
    eventually(lambda: private.is_ready and {"tpm_locked", "tpm_back"} <= {*site.events()})
    assert not agent.status.failure


@pytest.mark.slow
def test_a_damaged_sealed_model_is_named_and_fetched_again(site, tpm):
    agent = _sealed(site, tpm)
    site.deploy("1", **PRIVATE)
    site.deploy("2", **PRIVATE)
    path = agent.device.slots.folder(MODEL, agent.status.serving) / "cpu/model.onnx"
    site.stop()
    agent.stop()
    path.write_bytes(path.read_bytes()[:-9])
    assert agent.start(tpm=tpm.address).serves() == "1"
    site.start()
    agent.await_version("2")
    said = lambda: [it["message"] for it in site.client.device("one")["events"]]  # noqa: E731
    eventually(lambda: "model.onnx is damaged." in said())


@pytest.mark.slow
def test_the_local_file_seals_what_is_installed_and_can_undo_it_all(site, tpm):
    agent = _sealed(site, tpm)
    site.deploy("1", ballast=300_000)
    assert holding(agent.folder, _weights(site))
    agent.restart(tpm=tpm.address, seal_models=True)
    eventually(lambda: f"{MODEL}:1" in _protection(site)["detail"])
    site.deploy("2", ballast=300_000, seed=2)
    assert not holding(agent.folder, _weights(site), _weights(site, "2"))

    agent.restart(tpm=tpm.address, seal=False)
    eventually(lambda: "seal = false" in _protection(site)["detail"])
    eventually(lambda: len(holding(agent.folder, b"PRIVATE KEY", _weights(site, "2"))) == 3)
    assert agent.restart().serves() == "2"
    eventually(lambda: agent.link.state.startswith("connected"))


@pytest.mark.slow
def test_a_device_that_asks_for_sealed_models_and_has_no_tpm_stores_none(site):
    agent = site.add(seal_models=True)
    site.publish("1", ballast=300_000)
    site.start_rollout("1")
    delay = eventually(lambda: agent.device.statuses().get(MODEL) and agent.status.delay)
    assert "must be sealed. No TPM" in delay.message
    assert not _protection(site)["ok"]
    assert not holding(agent.folder, _weights(site))


@pytest.mark.slow
def test_a_copy_cannot_pose_and_a_cleared_device_enrols_again(site, tpm, daemons, tmp_path):
    agent = _enrolled(site, tpm, daemons).start()
    state, login = ("--state", agent.folder), {"EDGEFLEET_URL": site.client.url}
    site.deploy("1")
    site.deploy("1", name="private", **PRIVATE)
    assert "private:1" in call(AGENT, "status", *state).stdout
    shown = call(OPERATOR, "device", "show", "one", env=login | {"EDGEFLEET_TOKEN": site.token})
    assert "sealed to its TPM" in shown.stdout
    agent.stop()

    copy = shutil.copytree(agent.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.sock"))
    with closing(SoftwareTpm()) as other:
        refusal = call(AGENT, "report", tmp_path / "out", "--state", copy, env=other.env, status=1)
    assert "comes from another board" in refusal.stderr
    token = site.client.create_token()["token"]
    assert "--give-up-sealed" in call(AGENT, "enroll", token, "--state", copy, status=1).stderr
    call(AGENT, "enroll", token, "--state", copy, "--give-up-sealed", "--request", tmp_path / "ask")

    tpm.clear()
    old = identity_record(agent.folder).load()
    assert agent.start().serves() == "1"
    assert (reply := agent.post(model="private")).status_code == 503
    assert "was cleared" in reply.text
    agent.stop()
    checks = call_json(AGENT, "doctor", *state, env=tpm.env, status=1)["checks"]
    assert ["enrol it again" in it["detail"] for it in checks if not it["ok"]] == [True]

    agent = _enrolled(site, tpm, daemons, name="two").start()
    eventually(lambda: agent.post(model="private").status_code == 200, show=lambda: agent.log)
    eventually(lambda: "tpm_lost" in site.events("two"))
    assert identity_record(agent.folder / "unreadable-1").load() == old
    assert not holding(agent.folder, b"PRIVATE KEY", _weights(site, name="private"))


@pytest.mark.slow
def test_a_bundle_is_sealed_as_it_is_installed(site, tpm, daemons, tmp_path):
    agent = _enrolled(site, tpm, daemons)
    site.enrol("bare")
    for version in ("1", "2"):
        site.publish(version, **PRIVATE)
        site.client.export(f"{MODEL}:{version}", bundle := tmp_path / version)
        call(AGENT, "install", bundle, "--state", agent.folder, env=tpm.env)
    call(AGENT, "install", bundle, "--state", site.folder / "bare", status=1)
    site.stop()
    assert agent.start().serves() == "2"
    assert not holding(agent.folder, _weights(site))


@pytest.mark.slow
def test_a_first_boot_waits_for_the_tpm_and_erases_its_token(site, tpm, daemons, tmp_path):
    (folder := tmp_path / "state").mkdir()
    (folder / "join-token").write_text(token := site.client.create_token()["token"])
    tpm.cut_power()
    agent = daemons(AgentProcess(folder, tpm.env))
    agent.start("--join-token-file", folder / "join-token", wait=False)
    eventually(lambda: "The TPM does not answer" in agent.log)
    assert not holding(folder, b"PRIVATE KEY")
    tpm.start()
    eventually(lambda: "serving on" in agent.log)
    assert not holding(folder, b"PRIVATE KEY", token.encode())


@pytest.mark.slow
def test_sealing_waits_until_no_agent_that_it_can_go_back_to_would_be_stranded(
    site, tpm, agent_process, monkeypatch
):
    def update(version, *, can_unseal):
        with monkeypatch.context() as patch:
            if not can_unseal:
                patch.delitem(agents.ENTRY_POINTS, "unseal")
            site.client.publish(agents.make_agent_release(site.folder, version))
        return site.client.wait_for_rollout(
            site.start_rollout(version, model=AGENT_NAME)["id"], timeout_seconds=300
        )

    agent = agent_process.start()
    assert update("0.2", can_unseal=False)["state"] == "completed", agent.log
    agent.stop()
    agent.env = tpm.env
    agent.start()
    eventually(lambda: "can go back to an agent" in _protection(site)["detail"])
    assert identity_record(agent.folder).load().key

    call(AGENT, "rollback", AGENT_NAME, "--state", agent.folder)
    eventually(lambda: _protection(site)["state"] == "sealed")
    site.deploy("1", **PRIVATE)
    assert "cannot use" in update("0.3", can_unseal=False)["devices"][0]["reason"]
    assert update("0.4", can_unseal=True)["state"] == "completed", agent.log
    assert agent.serves() == "1"
    assert identity_record(agent.folder).load().key == ""


@pytest.mark.slow
def test_compiled_engines_are_sealed_and_used_again(site, tpm):
    agent = _sealed(site, tpm)
    agent.restart(tpm=tpm.address)
    site.deploy("1", targets=("intel-cpu",), requires=(SEALED,))
    slot = agent.device.slots.folder(MODEL, agent.status.serving)
    engines = {it: it.read_bytes() for it in slot.glob(".cache/**/*.blob")}
    assert engines
    assert all(map(is_encrypted, engines.values()))
    assert agent.restart(tpm=tpm.address).serves() == "1"
    assert engines == {it: it.read_bytes() for it in slot.glob(".cache/**/*.blob")}


@pytest.mark.slow
def test_a_device_that_was_made_plain_needs_its_tpm_no_more_and_seals_to_another(site, tpm):
    agent = _sealed(site, tpm, seal_models=True)
    site.deploy("1", ballast=300_000)
    agent.restart(tpm=tpm.address, seal=False)
    eventually(lambda: _protection(site)["detail"].endswith("has seal = false."))
    assert holding(agent.folder, _weights(site))

    found = agent.restart().device.sealer.protection()
    assert (found.state, found.ok) == ("unprotected", True)
    tpm.clear()
    agent.restart(tpm=tpm.address)
    eventually(lambda: _protection(site)["state"] == "sealed")
    assert agent.serves() == "1"
    assert not {"tpm_lost", "tpm_locked"} & {*site.events()}


@pytest.mark.slow
def test_a_model_that_must_stay_sealed_keeps_the_key_only_while_its_tpm_does(site, tpm):
    agent = _sealed(site, tpm)
    site.deploy("1", **PRIVATE)
    agent.restart(tpm=tpm.address, seal=False)
    eventually(lambda: "releases demand" in _protection(site)["detail"])
    assert agent.restart(tpm=tpm.address, seal=False).serves() == "1"

    assert "cannot reach" not in agent.restart().device.sealer.protection().detail
    tpm.clear()
    agent.restart(tpm=tpm.address).await_version("1")
    eventually(lambda: _protection(site)["state"] == "sealed")
    assert not holding(agent.folder, b"PRIVATE KEY", _weights(site))


@pytest.mark.slow
def test_settings_that_wait_for_the_tpm_do_not_give_way_to_those_that_they_replace(site, tpm):
    own = {"outputs.till.webhook": "http://127.0.0.1:9/old", "cameras.door.model": MODEL}
    local = {"given": own | {"cameras.door.source": "rtsp://127.0.0.1:9/old"}}
    agent = _sealed(site, tpm, **local)
    site.publish("1")
    _set(site, {"outputs.till.webhook": HOOK})
    eventually(lambda: agent.device.journal.state.camera_faults)
    _set(site, {"cameras.door.source": "rtsp://user:hunter2@127.0.0.1:9/new"})

    with tpm.stalled():
        device = agent.restart(tpm=tpm.address, **local).device
        assert (device.settings.now.outputs, device.settings.now.cameras) == ({}, {})
        device.cameras.run_once()
        assert device.journal.state.camera_faults  # Nobody is told that it is back.
    eventually(lambda: device.cameras.feeds and device.outputs.deliveries)
    assert not holding(agent.folder, b"hunter2")


@pytest.mark.slow
def test_a_report_that_is_asked_for_at_the_start_waits_for_the_tpm(site, tpm, tmp_path):
    agent = _sealed(site, tpm)
    with ThreadPoolExecutor() as pool, (tmp_path / "report").open("wb") as file:
        with tpm.stalled():
            commands = Commands(agent.restart(tpm=tpm.address).device, agent.link)
            writing = pool.submit(commands.run, "report", "", file)
            assert not wait([writing], 0.3).done
        writing.result()
    assert site.client.import_report((tmp_path / "report").read_bytes())["name"] == "one"


@pytest.mark.slow
def test_too_little_shared_memory_stops_no_model_that_is_plain(site, tpm, small_disk, monkeypatch):
    monkeypatch.setattr(memory_folder, "SHARED_MEMORY", small_disk)
    agent = _sealed(site, tpm)
    site.deploy("1", ballast=300_000)
    site.deploy("2", **PRIVATE)
    agent.stop()
    call(["mount", "-o", "remount,size=200k", small_disk])
    assert agent.start(tpm=tpm.address, launch=ThreadWorker, seal_models=True).serves() == "1"
    eventually(lambda: f"in {small_disk}" in _protection(site)["detail"])
    assert not _protection(site)["ok"]
    assert agent.restart(tpm=tpm.address, launch=ThreadWorker, seal_models=True).serves() == "1"

    call(["mount", "-o", "remount,size=16m", small_disk])
    agent.await_version("2")
    eventually(lambda: not holding(agent.folder, _weights(site)))
