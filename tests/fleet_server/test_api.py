import shutil

import httpx
import pytest

from edgefleet.client import Client
from edgefleet_agent.link import enrolment
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.enrolment import JoinToken, parse_join_token
from edgefleet_ota.formats import digest_of
from edgefleet_server.server import running
from edgefleet_targets.capabilities import Capabilities, Hardware
from tests.support.releases import MODEL, make_release


def test_every_route_but_monitoring_needs_the_token(site):
    with httpx.Client(base_url=site.client.url, trust_env=False) as http:
        paths = http.get("/openapi.json").json()["paths"]
        statuses = {
            (method, path): http.request(method, path, headers=headers).status_code
            for path, methods in paths.items()
            for method in methods
            for headers in ({}, {"Authorization": "Bearer wrong"})
        }
        assert "edgefleet_devices" in http.get("/metrics").text
    assert len(statuses) > 20
    assert {key[1] for key, status in statuses.items() if status != 401} == {
        "/healthz",
        "/livez",
        "/metrics",
        "/api/v1/login",
        "/api/v1/logout",
    }


def test_secrets_are_private_or_hashed(site):
    secret = parse_join_token(site.client.create_token()["token"]).secret
    stored = site.stored_text()
    assert digest_of(secret.encode()) in stored
    assert secret not in stored
    assert site.token not in stored
    for path in (
        *(site.data / it for it in ("", "admin-token", "server.json")),
        *site.data.glob("keys/*"),
    ):
        assert path.stat().st_mode & 0o077 == 0


def test_deleting_the_admin_token_replaces_it(site):
    old = site.token
    site.stop()
    (site.data / "admin-token").unlink()
    site.start()
    assert site.client.devices() == []
    with pytest.raises(EdgefleetError, match="missing, wrong or expired"):
        Client(site.client.url, old).devices()


def test_join_tokens_run_out_and_names_are_unique(site):
    token = site.client.create_token(2, labels={"site": "north"})["token"]
    site.enrol("one", {"site": "south", "line": "3"}, token=token)
    assert site.client.device("one")["labels"] == {"site": "north", "line": "3"}
    shutil.rmtree(site.folder / "one")
    with pytest.raises(EdgefleetError, match="already named one"):
        site.enrol("one", token=token)
    site.enrol("two", token=token)
    with pytest.raises(EdgefleetError, match="used up"):
        site.enrol("three", token=token)

    token = site.client.create_token(expires_in_seconds=60)["token"]
    site.skew = 61
    with pytest.raises(EdgefleetError, match="expired"):
        site.enrol("three", token=token)


def test_boards_with_one_host_name_each_get_a_name_of_their_own(site, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "raspberry pi")
    token, names = parse_join_token(site.client.create_token(3)["token"]), []
    for folder in (site.folder / it for it in "abc"):
        request = enrolment.begin(folder, token, None, {}, Capabilities(Hardware("aarch64")))
        enrolment.submit(token, request)  # Its reply is lost.
        names.append(enrolment.finish(folder, token, enrolment.submit(token, request)).name)
    assert [it["name"] for it in site.client.devices()] == sorted(set(names)) == sorted(names)
    assert (names[0], names[2][:-6]) == ("raspberry-pi", "raspberry-pi-")


def test_an_enrolment_cut_short_is_repeated_at_no_cost(site, monkeypatch):
    token = site.client.create_token()["token"]
    with monkeypatch.context() as cut:
        cut.setattr("edgefleet_agent.link.enrolment.finish", lambda *_: None)
        site.enrol("one", token=token)
    site.enrol("one", token=token)
    assert len(site.client.devices()) == 1


def test_a_token_does_not_trust_another_server(site, open_site):
    ours = parse_join_token(site.client.create_token()["token"])
    theirs = parse_join_token(open_site(name="impostor").client.create_token()["token"])
    misled = JoinToken(theirs.url, ours.secret, ours.authority_sha256, 1, ours.root_sha256)
    with pytest.raises(EdgefleetError, match="not the one that made this token"):
        site.enrol("one", token=misled.encode())


def test_an_artifact_never_changes_but_a_target_can_be_added(site, tmp_path):
    site.publish("1")
    site.publish("1")
    site.publish("1", targets=("cpu", "jetson"))
    with pytest.raises(EdgefleetError, match="never changes"):
        site.client.publish(make_release(tmp_path, "1", fault="swapped"))
    assert [it["target"] for it in site.client.release(f"{MODEL}:1")["artifacts"]] == [
        "jetson",
        "cpu",
    ]

    (make_release(tmp_path, "2") / "labels.txt").write_text("changed")
    with pytest.raises(InputError, match=r"labels\.txt is missing, or differs"):
        site.client.publish(tmp_path / f"{MODEL}-2")


def test_wrong_requests_get_an_error_that_names_the_cause(site):
    site.enrol("one")
    site.publish("1")
    client = site.client
    for ask, cause in [
        (lambda: client.device("../rollouts"), "Not Found|no device"),
        (lambda: client.device(".."), "no device '..'"),
        (lambda: client.rollout(10**30), "rollout's number"),
        (lambda: client.rollout(9), "no rollout 9"),
        (lambda: client.create_token(0), "number of devices"),
        (lambda: client.start_rollout("nothing:1"), "not published"),
        (lambda: client.start_rollout(MODEL), "NAME:VERSION"),
        (lambda: client.start_rollout(f"{MODEL}:1", waves=["half"]), "not a wave"),
        (lambda: client.start_rollout(f"{MODEL}:1", limits={"speed": 1}), "limits.speed"),
        (lambda: client.change_device("one", labels={"a b": "c"}), "label's key"),
        (lambda: client.change_device("one", new_name="a/#"), "name"),
        (lambda: client.import_report(b"\xff"), "malformed"),
        (lambda: client._call("PUT", "files", "0" * 64, content=b"x"), "differs from the hash"),
    ]:
        with pytest.raises(InputError, match=cause):
            ask()
    assert client.rollouts() == []


def test_a_server_says_why_it_cannot_start(site, tmp_path):
    free = {"port": 0, "enroll_port": 0, "mqtt_port": 0}
    for folder, settings, cause in [
        (site.data, {}, "Another server is using"),
        (tmp_path / "a", free | {"mqtt_port": site.server.settings.mqtt_port}, "Cannot listen"),
        (tmp_path / "b", free | {"address": "a b\nuser root"}, "not a host name"),
        (tmp_path / "c", free | {"broker": "mqtt://plain:1883"}, "not a broker"),
    ]:
        with pytest.raises(EdgefleetError, match=cause), running(folder, **settings):
            pass
