"""All that each release stored, sent or offered still works. See `record.py`."""

import io
import json
import re
import shlex
import shutil
import sqlite3
import sys
import tarfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import msgspec
import pytest

import edgefleet
from edgefleet_agent.bundle_install import install_bundle
from edgefleet_agent.decisions.installed_agents import BASE, InstalledAgents
from edgefleet_agent.selfupdate.records import agents_record
from edgefleet_common.lock import taking_turns
from edgefleet_ota.delta.apply import apply_delta
from edgefleet_ota.formats import decode
from edgefleet_ota.messages import Desired, Goodbye, Installed, Status
from edgefleet_ota.samples import parse_sample_piece
from edgefleet_ota.telemetry import Batch, Receipt
from edgefleet_ota.transfer.chunks import Fetch, parse_chunk
from edgefleet_ota.transfer.upload import parse_piece
from edgefleet_ota.trust.key_files import read_signer
from edgefleet_server.maintenance.backup import back_up, restore
from edgefleet_server.maintenance.encrypting import set_passphrase
from tests.builder.models import picture
from tests.compatibility.offered import offered
from tests.compatibility.private_fleet import EVENT, HOOK
from tests.compatibility.record import PASSWORD, SAMPLES
from tests.support.chains import scene
from tests.support.processes import AGENT, AgentProcess, call
from tests.support.releases import MODEL
from tests.support.site import Agent, Site
from tests.support.sounds import wav
from tests.support.swtpm import SoftwareTpm, holding
from tests.support.valuables import PASSPHRASE
from tests.support.waiting import eventually

RELEASES = sorted(path.stem for path in SAMPLES.glob("*.txt"))
KINDS = (Status, Goodbye, Batch, Fetch, Desired, Receipt)
CHANNELS = ("STATUS", "GOODBYE", "TELEMETRY", "FETCH", "DESIRED", "RECEIPT")

first_alone = pytest.mark.parametrize("release", RELEASES[:1])
all_but_first = pytest.mark.parametrize("release", RELEASES[1:])


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def kept(release, tmp_path, tmp_path_factory):
    with tarfile.open(SAMPLES / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path / "kept", filter="data")
    # Its server has fixed ports, so tests in other processes must wait.
    with taking_turns(tmp_path_factory.getbasetemp().parent / f"{release}.lock"):
        yield tmp_path / "kept"


@pytest.fixture
def facts(kept):
    return json.loads((kept / "facts.json").read_text())


def check_fleet(client):
    assert sorted(it["version"] for it in client.releases()) == ["1", "2", "3"]
    device = client.device("one")
    assert (device["labels"]["region"], device["models"][MODEL]["version"]) == ("eu", "2")
    assert "switched" in [event["code"] for event in device["events"]]
    assert [it["state"] for it in client.rollouts()] == ["completed"] * 2
    assert [it["name"] for it in client.groups()] == ["europe"]
    login = {"name": "night-shift", "password": PASSWORD}
    assert httpx.post(f"{client.url}/api/v1/login", json=login, trust_env=False).is_success


def test_no_name_has_gone_and_nothing_more_is_required(release):
    before, now = set((SAMPLES / f"{release}.txt").read_text().splitlines()), offered()
    assert {it.rstrip("!") for it in before} - {it.rstrip("!") for it in now} == set()
    assert [it for it in now - before if it.endswith("!") and it.rsplit(" ", 1)[0] in before] == []


@pytest.mark.slow
def test_a_device_with_a_tpm_is_sealed_and_still_connects(kept, tpm):
    with closing(Site(kept, ports={"port": 0})) as site:
        agent = site.agent_on(kept / "device").start(tpm=tpm.address)
        eventually(lambda: site.client.device("one")["protection"]["state"] == "sealed")
        assert not holding(agent.folder, b"PRIVATE KEY")
        assert agent.restart(tpm=tpm.address).serves() == "2"
        eventually(lambda: agent.link.state.startswith("connected"))


@pytest.mark.slow
def test_a_server_is_encrypted_rotated_and_restored_with_nothing_left_readable(kept, tmp_path):
    with closing(sqlite3.connect(kept / "server/fleet.db")) as database, database:
        hook = "http://127.0.0.1:9/hunter2", "whsec_b3VyIG93biBzZWNyZXQh"
        database.execute("INSERT INTO webhook (url, secret) VALUES (?, ?)", hook)
    model = next(kept.glob("device/models/*/*/*/*.onnx")).read_bytes()[-64:]
    call(AGENT, "report", report := tmp_path / "report", "--state", kept / "device")
    with closing(Site(kept, ports={"port": 0}, passphrase="first")) as site:
        site.client.rotate_key("ca")
        set_passphrase(site.data, "first", "second")
        back_up(site.data, tmp_path / "backup", "second")
    restore(tmp_path / "backup", tmp_path / "server", passphrase="second")
    with closing(Site(tmp_path, ports={"port": 0}, passphrase="second")) as site:
        assert site.client.import_report(report.read_bytes())["name"] == "one"
        agent = site.agent_on(kept / "device").start()
        site.await_online("one")
        assert (site.roll_out("3")["state"], agent.serves()) == ("completed", "3")
    for folder in (kept / "server", tmp_path / "server"):
        assert not holding(folder, model, b"hunter2", hook[1].encode())
        assert not holding(folder / "keys", b"PRIVATE KEY")


def test_a_server_opens_its_folder_and_updates_its_device(kept):
    with closing(Site(kept, ports={"port": 0})) as site:
        check_fleet(site.client)
        agent = site.agent_on(kept / "device").start()
        assert agent.serves() == "2"
        site.await_online("one")
        eventually(lambda: site.client.device("one")["benchmarks"])  # From its spool.
        assert site.roll_out("3")["state"] == "completed"
        assert agent.serves() == "3"
        for name in ("pictures", "text", "agent-release"):
            assert site.client.publish(kept / name)["artifacts"]


@first_alone
def test_a_device_that_a_rollback_had_missed_leaves_the_release_after_the_upgrade(kept):
    with closing(sqlite3.connect(kept / "server/fleet.db")) as database, database:
        database.execute("UPDATE rollout SET state = 'rolled-back', reverting = 1 WHERE id = 2")
    with closing(Site(kept, ports={"port": 0})) as site:
        site.agent_on(kept / "device").start().await_version("1")
        eventually(lambda: site.client.rollout(2)["counts"] == {"rolled-back": 1})
        assert site.client.rollout(1)["counts"] == {"updated": 1}


@first_alone
@pytest.mark.parametrize("rolled_back", [False, True])
def test_the_upgrade_leaves_a_device_on_what_a_bundle_brought(kept, rolled_back):
    with closing(sqlite3.connect(kept / "server/fleet.db")) as database, database:
        database.execute("DELETE FROM intent")
        database.execute("UPDATE release SET exported_until = 1 WHERE version = '2'")
        database.execute("UPDATE member SET state = 'superseded' WHERE rollout = 2")
        state = "rolled-back" if rolled_back else "aborted"
        database.execute(
            "UPDATE rollout SET state = ?, reverting = ? WHERE id = 2", (state, rolled_back)
        )
    with closing(Site(kept, ports={"port": 0})) as site:

        def rows(table):
            with site.server.fleet.read() as work:
                return work.db.connection().exec_driver_sql(f"SELECT * FROM {table}").all()

        eventually(lambda: not rows("sweep"))
        assert rows("intent") == []


def test_a_backup_is_restored_and_takes_the_files_of_far_sites(kept, facts, tmp_path):
    restore(kept / "backup", tmp_path / "server")
    with closing(Site(tmp_path)) as site:
        check_fleet(site.client)
        assert site.client.import_report((kept / "field-report").read_bytes())["records"] > 0
        site.skew = facts["recorded"] - time.time()  # Its join token expires.
        reply = site.client.admit_device((kept / "enrolment-request").read_bytes())
    (tmp_path / "reply").write_text(json.dumps(reply))
    enrol = ["enroll", facts["join_token"], "--reply", tmp_path / "reply"]
    assert "far" in call(AGENT, *enrol, "--state", kept / "far").stdout


def test_a_device_rolls_back_and_installs_a_bundle_offline(kept, facts, monkeypatch):
    now, age = time.time, time.time() - facts["recorded"]
    monkeypatch.setattr("time.time", lambda: now() - age)  # The bundle expires.
    monkeypatch.setattr("edgefleet_agent.link.link.Link.run", lambda link: None)
    agent = Agent(kept / "device").start()
    try:
        agent.device.roll_back(MODEL)
        assert agent.serves() == "1"
        install_bundle(agent.device, kept / "bundle")
        assert agent.serves() == "3"
    finally:
        agent.stop()


def test_built_releases_answer(kept):
    assert edgefleet.Pipeline.open(kept / "pictures").predict(picture(2))[0].label == "blue"
    assert len(edgefleet.Pipeline.open(kept / "text").predict("a leak")[0].values) == 64


@all_but_first
def test_chains_and_sound_answer(kept):
    (found,) = edgefleet.Pipeline.open(kept / "chain").predict(scene(("yellow", (20, 30, 60, 70))))
    assert (found.label, found.extra["colour"][0]["label"]) == ("patch", "yellow")
    assert (
        edgefleet.Pipeline.open(kept / "sound").predict(wav(("whistle", 1)))[0].label == "whistle"
    )


@all_but_first
def test_an_encrypted_server_its_backup_and_a_locked_key_open(kept, tmp_path):
    private = kept / "private"
    restore(private / "backup", tmp_path / "server", passphrase=PASSPHRASE)
    key = read_signer(private / "release.key", PASSPHRASE)
    for folder in (private, tmp_path):
        with closing(Site(folder, passphrase=PASSPHRASE)) as site:
            client = site.client
            (sample,) = client.samples(MODEL)
            assert client.sample_file(MODEL, sample["id"]) == (private / "sample").read_bytes()
            assert client.sample(MODEL, sample["id"])["label"][0]["label"] == "red"
            assert "user:***@" in str(client.settings())
            assert key.public_key.keyid in [it["keyid"] for it in client.list_keys()]
            client.download(f"{MODEL}:1", folder / "downloaded")


@all_but_first
def test_a_sealed_device_opens_with_its_tpm(kept, require, monkeypatch):
    require(shutil.which("swtpm") and shutil.which("tpm2"), "swtpm and tpm2-tools")
    monkeypatch.setattr("edgefleet_agent.link.link.Link.run", lambda link: None)
    with closing(SoftwareTpm(kept / "private/tpm")) as tpm:
        agent = Agent(kept / "private/device").start(tpm=tpm.address)
        try:
            assert (agent.serves(), len(agent.predictions())) == ("1", 1)
            device = agent.device
            assert eventually(lambda: device.settings.now.outputs)["till"].webhook == HOOK
            assert "PRIVATE KEY" in device.keystore.identity.key
            ((_, about),) = device.samples.store.page(MODEL, 0, 9)
            data = device.samples.store.get(MODEL, about.sample.id).data
            assert data == (kept / "private/sample").read_bytes()
            assert device.outputs.store.picture(1) == EVENT.picture
        finally:
            agent.stop()


def test_a_delta_applies(kept):
    wanted, out = (kept / "new").read_bytes(), io.BytesIO()
    with (kept / "delta").open("rb") as delta, (kept / "old").open("rb") as old:
        apply_delta(delta, old, out, len(wanted))
    assert out.getvalue() == wanted


def test_no_field_of_a_message_is_lost(kept):
    for channel, kind in zip(CHANNELS, KINDS, strict=True):
        payloads = [path.read_bytes() for path in kept.glob(f"messages/{channel}.*")]
        assert payloads
        for payload in payloads:
            again = msgspec.json.encode(decode(payload, kind, "message"))
            assert set(leaves(json.loads(payload))) <= set(leaves(json.loads(again)))
    for channel, parse in (("UPLOAD", parse_piece), ("SAMPLE", parse_sample_piece)):
        for payload in map(Path.read_bytes, kept.glob(f"messages/{channel}.*")):
            again = msgspec.msgpack.decode(msgspec.msgpack.encode(parse(payload)))
            assert set(leaves(msgspec.msgpack.decode(payload))) <= set(leaves(again))
    for path in kept.glob("messages/CHUNK.*"):
        assert parse_chunk(path.read_bytes()).encode() == path.read_bytes()


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


@first_alone
def test_the_new_unit_serves_a_devices_folder_without_its_old_agent_release(kept, daemons):
    old, folder = Installed("7.0", BASE.target, "7" * 64), kept / "device"
    agents_record(folder).save(
        InstalledAgents(base=f"0.1.0 {sys.implementation.cache_tag}", current=old)
    )
    command = shlex.split(re.search(r"(?m)^ExecStart=(.*) run$", call(AGENT, "unit").stdout)[1])
    assert daemons(AgentProcess(folder, program=command)).start().serves() == "2"
    agents = agents_record(folder).load()
    assert (agents.current, agents.rollbacks[0].problem.code) == (BASE, "reinstalled")
