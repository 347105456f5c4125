"""Sites that only a USB stick reaches."""

import base64
import io
import json
import zipfile

import msgspec
import pytest

from edgefleet_agent.bundle_install import install_bundle
from edgefleet_agent.commands import UNENCRYPTED, Commands
from edgefleet_agent.link.enrolment import submit
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.enrolment import EnrolRequest, parse_join_token
from edgefleet_ota.formats import decode
from edgefleet_server.devices import inventory
from tests.support.processes import AGENT, OPERATOR, AgentProcess, call, call_json
from tests.support.releases import MODEL
from tests.support.waiting import eventually


def _export(site, version, **options):
    site.client.export(f"{MODEL}:{version}", bundle := site.folder / f"{version}.bundle", **options)
    return bundle


@pytest.fixture
def remote(site, monkeypatch):
    """A running agent that cannot reach the server."""
    monkeypatch.setattr("edgefleet_agent.link.link.Link.run", lambda link: None)
    return site.enrol("one").start()


def test_enrolment_updates_and_telemetry_all_travel_as_files(site, tmp_path, daemons, wrong_clock):
    state, token = ("--state", tmp_path / "far"), site.client.create_token()["token"]
    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    request, reply, report = (tmp_path / name for name in ("request", "reply", "report"))
    call(AGENT, "enroll", token, "--name", "far", "--request", request, *state)
    assert parse_join_token(token).secret not in request.read_text()
    with pytest.raises(EdgefleetError, match="needs `edgefleet device admit`"):
        submit(parse_join_token(token), decode(request.read_bytes(), EnrolRequest, "request"))
    call(OPERATOR, "device", "admit", request, "--out", reply, env=login)
    call(AGENT, "enroll", token, "--reply", reply, *state)
    site.publish("1")
    site.publish("2")
    call(OPERATOR, "release", "export", f"{MODEL}:1", "--out", tmp_path / "first", env=login)
    second = _export(site, "2")
    site.stop()

    call(AGENT, "install", tmp_path / "first", *state, env=wrong_clock("1970"))
    agent = daemons(AgentProcess(tmp_path / "far", wrong_clock(60))).start()
    assert agent.serves() == "1"
    call(AGENT, "install", second, *state)
    assert agent.serves() == "2"
    assert "older than" in call(AGENT, "install", tmp_path / "first", *state, status=1).stderr
    agent.stop()
    assert call_json(AGENT, "rollback", MODEL, *state)["version"] == "1"
    written = call_json(AGENT, "report", report, *state)["records"]

    site.start()
    assert (
        call_json(OPERATOR, "device", "import-report", report, env=login)["records"] == written > 3
    )
    assert site.client.import_report(report.read_bytes())["records"] == 0
    assert site.client.device("far")["models"][MODEL]["version"] == "1"

    call(AGENT, "install", _export(site, "2"), *state)  # It carries the receipt back.
    assert call_json(AGENT, "report", report, *state)["records"] == 1


def test_a_bundle_is_for_its_own_devices_and_fleet(site, remote, open_site):
    site.enrol("other")
    site.publish("1")
    with pytest.raises(EdgefleetError, match="not made for this device"):
        install_bundle(remote.device, _export(site, "1", select={"name": "other"}))
    stranger = open_site(name="stranger")
    stranger.enrol("one")
    stranger.publish("1")
    with pytest.raises(EdgefleetError, match="not made for this device"):
        install_bundle(remote.device, _export(stranger, "1"))


def test_a_found_bundle_shows_nothing_and_a_damaged_one_costs_nothing(site, remote):
    site.publish("1")
    install_bundle(remote.device, _export(site, "1"))
    site.publish("2", ballast=100_000)
    plain = _export(site, "2", unencrypted=True).read_bytes()
    whole = (bundle := _export(site, "2")).read_bytes()
    for mark in (b"MatMul", MODEL.encode(), b"assignment"):
        assert (mark in plain, mark in whole) == (True, False)
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (80, 60_000, -1)]
    for damaged in (*flipped, whole[:-1], whole[:40]):
        with pytest.raises(EdgefleetError, match=r"(Copy it again|malformed)"):
            install_bundle(remote.device, io.BytesIO(damaged))
        assert remote.serves() == "1"
    install_bundle(remote.device, bundle)
    assert remote.serves() == "2"


def test_an_export_names_the_agents_that_cannot_decrypt(site, remote):
    site.enrol("old")
    site.publish("1")
    with site.server.fleet.write() as work:
        old = inventory.find_device(work, "old")
        features = tuple(set(old.hello.features) - {"encrypted-bundles"})
        old.hello = msgspec.structs.replace(old.hello, features=features)
    with pytest.raises(EdgefleetError, match=r"cannot decrypt a bundle: old\. .*--unencrypted"):
        _export(site, "1")
    assert not list(site.folder.glob("*.bundle*"))
    assert not zipfile.is_zipfile(_export(site, "1", select={"name": "one"}))
    assert zipfile.ZipFile(_export(site, "1", unencrypted=True)).testzip() is None


def _report(agent, form=""):
    Commands(agent.device, None).run("report", form, out := io.BytesIO())
    return out.getvalue()


def test_only_its_own_server_reads_a_report_even_after_new_cas(site, remote, open_site):
    plain, report = _report(remote, UNENCRYPTED), _report(remote)
    seen = report + base64.b64decode(json.loads(report)["encrypted"])
    for mark in (b'"name":"one"', remote.device.keystore.identity.device.encode()):
        assert (mark in plain, mark in seen) == (True, False)
    with pytest.raises(EdgefleetError, match="from another fleet"):
        open_site(name="stranger").client.import_report(report)
    with pytest.raises(EdgefleetError, match="damaged"):
        site.client.import_report(report[:200] + report[200:240].swapcase() + report[240:])
    with pytest.raises(EdgefleetError, match="not signed by that device"):
        site.client.import_report(plain.replace(b'"name":"one"', b'"name":"two"'))
    for _ in range(2):
        site.client.rotate_key("ca")
    assert site.client.import_report(report)["name"] == "one"

    (site.data / "keys" / f"{json.loads(report)['authority']}.pem").unlink()  # As 0.1.0 did.
    with pytest.raises(EdgefleetError, match="Install a new bundle"):
        site.client.import_report(report)
    site.publish("1")
    install_bundle(remote.device, _export(site, "1"))
    assert site.client.import_report(_report(remote))["name"] == "one"


def test_a_bundle_expires_and_carries_rotations(site, remote, monkeypatch):
    site.publish("1")
    for role in ("root", "assignment", "release", "timestamp"):
        site.client.rotate_key(role)
    bundle = _export(site, "1", valid_seconds=86_400)
    with monkeypatch.context() as later:
        now = site.server.fleet.clock()
        later.setattr("edgefleet_agent.bundle_install.time.time", lambda: now + 2 * 86_400)
        with pytest.raises(EdgefleetError, match="valid for 1 days"):
            install_bundle(remote.device, bundle)
    install_bundle(remote.device, bundle)
    assert remote.serves() == "1"


def test_any_changed_or_missing_member_is_refused_and_a_good_copy_still_installs(site, remote):
    site.publish("1")
    install_bundle(remote.device, _export(site, "1"))
    site.publish("2")
    good, bad = _export(site, "2", unencrypted=True), site.folder / "bad.bundle"
    with zipfile.ZipFile(good) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    held = {path.read_bytes() for path in remote.folder.glob("models/**/*") if path.is_file()}
    needed = [name for name, data in members.items() if data not in held and "root" not in name]
    assert len(needed) == 7
    # The model goes last. A try that gets as far as that keeps the manifest that it has verified.
    needed.sort(key=lambda name: b"MatMul" in members[name])

    for name in needed:
        for content in (members[name].replace(b"e", b"f"), None):
            with zipfile.ZipFile(bad, "w") as archive:
                for other, data in (members | {name: content}).items():
                    if data is not None:
                        archive.writestr(other, data)
            with pytest.raises(EdgefleetError):
                install_bundle(remote.device, bad)
            assert remote.serves() == "1"
    install_bundle(remote.device, good)
    assert remote.serves() == "2"


def test_a_bundle_with_a_wrong_model_fails_its_known_answers(site, remote):
    site.publish("1", fault="swapped")
    with pytest.raises(EdgefleetError, match="known answers differ"):
        install_bundle(remote.device, _export(site, "1"))


@pytest.mark.slow
def test_a_server_does_not_undo_a_bundle_when_the_device_comes_online(site):
    agent = site.add()
    site.deploy("1")
    agent.stop()
    site.publish("2")
    call(AGENT, "install", _export(site, "2"), "--state", agent.folder)
    site.publish("7", name="shapes")
    rollout = site.start_rollout("7", model="shapes")

    agent.start()
    assert site.wait(rollout)["state"] == "completed"
    eventually(lambda: site.client.device("one")["models"][MODEL]["version"] == "2")
    assert agent.serves() == "2"
