"""The audit log reads as sentences, and is found by release, device and date."""

import csv
import io
import tarfile
import time
from contextlib import closing

import pytest
from sqlalchemy import text

from edgefleet_server.governance import audit
from edgefleet_server.store.database import Database, locate
from tests.compatibility.record import SAMPLES
from tests.support.processes import OPERATOR, call
from tests.support.releases import MODEL
from tests.support.site import Site


def _said(site, **wanted):
    found = reversed(site.client.audit(**wanted))
    return [it["sentence"].removeprefix("The token admin ") for it in found]


def test_each_deed_is_a_sentence_that_its_release_or_device_finds(site):
    client = site.client
    site.enrol("gate", token=client.create_token(2, labels={"site": "north"})["token"])
    site.publish("1")
    client.save_group("north", {"site": "north"})
    client.steer_rollout(site.start_rollout("1", group="north")["id"], "rollback")
    client.change_device("gate", new_name="door", labels={"line": "3", "site": ""})
    client.pin_device("door", MODEL)
    client.unpin_device("door", MODEL)
    client.withdraw(f"{MODEL}:1")
    client.add_user("ops@example.org", "admin", "correct horse")
    client.change_user("ops@example.org", role="viewer", password="another horse")
    client.create_api_token("ci", "operator")
    door = client.revoke_device("door")["id"]
    client.revoke_device(door)
    site.enrol("door")
    of_the_release = [
        "published colours:1.",
        "started rollout 1 of colours:1, for the group north.",
        "rolled back rollout 1 of colours:1.",
        "withdrew colours:1.",
    ]
    of_the_device = [
        "gate (now door) enrolled with join token 1.",
        "changed gate (now door): named it door; labelled it line=3; removed the label site.",
        "pinned door to its release of colours.",
        "lifted the pin of door on colours.",
        "revoked door.",
    ]
    namesake = "door enrolled with join token 2."
    assert _said(site, search="Colours:1") == of_the_release
    assert _said(site, search=door) == of_the_device
    assert _said(site, search="door") == [*of_the_device, namesake]
    assert _said(site, search="d_o%") == []
    assert [it for it in _said(site) if it not in (*of_the_release, *of_the_device, namesake)] == [
        "made join token 1, for 2 devices with site=north.",
        "saved the group north, for devices with site=north.",
        "added the user ops@example.org as admin, with the permission for samples.",
        "gave the user ops@example.org the role viewer and a new password.",
        "made the API token ci, as operator.",
        "made join token 2, for 1 device.",
    ]
    parts = client.audit(action="steer_rollout")[0]["parts"]
    assert [it["link"] for it in parts if it["link"]] == ["/rollouts/1", "/releases/colours/1"]


@pytest.mark.slow
def test_the_command_takes_dates_and_prints_csv_whose_cells_stay_text(site):
    day = 86_400
    noon = (time.time() // day - 10) * day + day / 2
    with site.server.fleet.write() as work:
        for n in range(1500):
            work.now = noon + day * (n // 600)
            audit.record(work, "=cmd()", "later_deed", f"@SUM({n})")
    env = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token, "TZ": "UTC"}
    second = time.strftime("%d %b %Y", time.gmtime(noon + day))
    printed = call(OPERATOR, "audit", "--since", second, "--until", second, "--csv", env=env).stdout
    rows = list(csv.DictReader(io.StringIO(printed.removeprefix("\ufeff"))))
    assert [it["subject"] for it in rows] == [f"'@SUM({n})" for n in range(1199, 599, -1)]
    assert (rows[0]["who"], rows[0]["sentence"]) == (
        "'=cmd()",
        "'=cmd() did “later deed”: @SUM(1199).",
    )
    assert len(site.client.audit(since=noon + 2 * day)) == 300


def test_entries_of_the_first_release_are_read_and_follow_a_renamed_device(tmp_path):
    with tarfile.open(SAMPLES / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    stored = [
        ("change_device", 'one {"name":"gate"}'),
        ("change_device", "gate site=mill"),
        ("label_devices", '{"devices":{"gate":{"a":"b"},"far":{"a":"c'),
        ("change_device", 'gate {"name":"door"}'),
        ("pin_device", "door colours 1"),
        ("steer_rollout", "2 rollback"),
        ("start_rollout", '2 {"model":"colours","version":"2","select":{"a'),
    ]
    with closing(Database(locate(tmp_path / "server"))) as database, database.write() as session:
        add = "INSERT INTO auditentry (at, who, action, subject) VALUES (1, 'ops', :a, :s)"
        session.execute(text("UPDATE device SET name = 'door'"))
        session.execute(text(add), [{"a": action, "s": subject} for action, subject in stored])
    with closing(Site(tmp_path)) as site:
        assert _said(site, search="door", who="ops") == [
            "ops changed one (now door): named it gate.",
            "ops changed gate (now door): labelled it site=mill.",
            "ops imported labels for gate, far, at least.",
            "ops changed gate (now door): named it door.",
            "ops pinned door to colours:1.",
        ]
        assert _said(site, search="door")[0].startswith("one (now door) enrolled with join token")
        assert _said(site, search="colours:2", who="ops") == [
            "ops rolled back rollout 2 of colours:2.",
            f"ops did “start rollout”: {stored[-1][1]}.",
        ]
        assert [it for it in _said(site) if "did “" in it and not it.startswith("ops")] == []
