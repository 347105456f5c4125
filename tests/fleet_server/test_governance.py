import httpx
import pytest
import schemathesis
from hypothesis import given, settings
from sqlalchemy.exc import IntegrityError

from edgefleet.client import Client
from edgefleet.client.device_table import read_device_table
from edgefleet_common.errors import EdgefleetError, InputError

PASSWORD = "correct horse"


def test_each_role_may_do_what_it_should_and_no_more(site):
    clients = {
        role: Client(site.client.url, site.client.create_api_token(role[:2], role)["token"])
        for role in ("viewer", "operator", "admin")
    }
    for deed, least in [
        (Client.devices, "viewer"),
        (Client.create_token, "operator"),
        (Client.users, "admin"),
        (Client.audit, "admin"),
        (lambda client: client.rotate_key("timestamp"), "admin"),
    ]:
        for rank, client in enumerate(clients.values()):
            if rank >= list(clients).index(least):
                deed(client)
            else:
                with pytest.raises(EdgefleetError, match=r"admin role|may change nothing"):
                    deed(client)


def test_tokens_and_logins_end_when_they_should(site):
    def works(client):
        try:
            return client.who_am_i()["role"]
        except EdgefleetError:
            return None

    site.client.add_user("Night-Shift", "viewer", PASSWORD)
    brief, revoked = (
        Client(
            site.client.url,
            site.client.create_api_token(name, "viewer", expires_in_seconds=seconds)["token"],
        )
        for name, seconds in (("brief", 60), ("revoked", 9999))
    )
    leaver, stayer = (Client.log_in(site.client.url, "night-shift", PASSWORD) for _ in range(2))
    site.skew = 61
    site.client.revoke_api_token("revoked")
    leaver.log_out()
    site.client.change_user("night-shift", role="operator")
    assert list(map(works, (brief, revoked, leaver, stayer))) == [None, None, None, "operator"]
    site.client.change_user("night-shift", password=PASSWORD[::-1])
    assert works(stayer) is None
    assert "night-shift" in site.stored_text()
    assert PASSWORD not in site.stored_text()


@pytest.mark.slow
def test_failed_logins_are_slowed(site):
    site.client.add_user("ops", "admin", PASSWORD)
    for password, complaint in [("wrong", "is wrong")] * 5 + [(PASSWORD, "Too many")]:
        with pytest.raises(EdgefleetError, match=complaint):
            Client.log_in(site.client.url, "ops", password)
    site.skew = 301
    assert Client.log_in(site.client.url, "ops", PASSWORD).who_am_i()["name"] == "ops"


def test_the_audit_log_says_who_did_what_and_cannot_be_changed(site):
    site.client.add_user("ops", "operator", PASSWORD)
    site.enrol("one")
    Client.log_in(site.client.url, "ops", PASSWORD).change_device("one", labels={"line": "3"})
    with pytest.raises(InputError):
        site.client.change_device("nobody", labels={"line": "3"})
    entries = [(it["who"], it["action"]) for it in site.client.audit()]
    assert entries == [
        ("ops", "change_device"),
        ("ops", "log_in"),
        ("device:one", "enrol"),
        ("token:admin", "create_join_token"),
        ("token:admin", "add_user"),
    ]
    assert site.client.audit(action="change_device")[0]["subject"] == 'one {"labels":{"line":"3"}}'
    for deed in ("UPDATE auditentry SET who = ''", "DELETE FROM auditentry"):
        with pytest.raises(IntegrityError, match="append-only"), site.server.fleet.write() as work:
            work.db.connection().exec_driver_sql(deed)


def test_a_revoked_join_token_enrols_nobody(site):
    made = site.client.create_token(9)
    site.client.revoke_token(made["id"])
    assert site.client.tokens() == []
    with pytest.raises(EdgefleetError, match="used up"):
        site.enrol("one", token=made["token"])


@pytest.mark.parametrize(
    "text",
    [
        'name,site,Line No\none,"Köln, Nord",3\ntwo,,4\n',
        "\ufeffDevices 2026;;\r\n;;\r\nName;Site;line no\r\n"
        "one;Köln, Nord;3\r\n;;\r\ntwo;;4\r\nTotal;;7",
        "site\tDEVICE\tline_no\t\n Köln, Nord \tone\t3\t\n\ttwo\t4\t",
    ],
)
def test_a_table_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "devices.csv").write_bytes(text.encode())
    expected = {"one": {"site": "Köln, Nord", "line_no": "3"}, "two": {"line_no": "4"}}
    assert read_device_table(tmp_path / "devices.csv") == expected


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"one,north", "column called name"),
        (b"name,site\none,north,east", "line 2 has a cell under no heading"),
        (b"name,site\none,north\none,south", "lists one again"),
        (b"name,site\n=cmd(),north", "not a device's name"),
        ("name,site\none,Köln".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_table_that_is_ambiguous(tmp_path, data, cause):
    (tmp_path / "devices.csv").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_device_table(tmp_path / "devices.csv")


def test_imported_labels_wait_for_their_device_and_beat_its_own(site, tmp_path):
    site.enrol("one")
    site.publish("1")
    site.client.restrict("colours:1", {"region": ["eu"]})
    (tmp_path / "devices.csv").write_text("name,site,region\none,north,\ntwo,south,\nthree,,eu")
    assert site.client.import_labels(tmp_path / "devices.csv") == {
        "updated": 1,
        "unchanged": 0,
        "expected": ["three", "two"],
    }
    site.enrol("two", {"site": "mine"})
    site.enrol("three")
    found = {it["name"]: (it["labels"], it["approved"]) for it in site.client.devices()}
    assert found == {
        "one": ({"site": "north"}, True),
        "two": ({"site": "south"}, True),
        "three": ({"region": "eu"}, False),
    }


def test_lists_come_in_pages(site, monkeypatch):
    for name in "abcde":
        site.client.save_group(name, {"site": name})
    reply = site.client._http.get("groups", params={"limit": 2, "offset": 1})
    assert ([it["name"] for it in reply.json()], reply.headers["X-Total-Count"]) == (
        ["b", "c"],
        "5",
    )
    monkeypatch.setattr("edgefleet.client.http.PAGE_ITEMS", 2)
    assert len(site.client.groups()) == 5


@pytest.mark.slow
def test_the_api_keeps_to_its_own_description(site):
    site.enrol("one")
    site.publish("1")
    site.start_rollout("1")
    schema = schemathesis.openapi.from_dict(
        httpx.get(f"{site.client.url}/openapi.json", trust_env=False).json()
    )
    checks = schemathesis.checks
    wanted = [
        checks.not_a_server_error,
        checks.status_code_conformance,
        checks.response_schema_conformance,
    ]
    operations = [result.ok() for result in schema.get_all_operations()]
    # A made-up webhook would have the server post to a made-up host, and the test needs its token.
    skipped = ("POST /api/v1/webhooks", "DELETE /api/v1/api-tokens/{name}")
    assert len(operations) > 50
    for operation in [it for it in operations if it.label not in skipped]:

        @settings(max_examples=8)
        @given(
            operation.as_strategy()
            | operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE)
        )
        def exercise(case):
            headers = {"Authorization": f"Bearer {site.token}"}
            case.call_and_validate(base_url=site.client.url, headers=headers, checks=wanted)

        exercise()
