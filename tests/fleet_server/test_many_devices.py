"""Changes to many devices are written in batches, and strangers take no turn at writing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from sqlmodel import select

from edgefleet.client import Client
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_server.operations import label_import
from edgefleet_server.store.tables.devices import ExpectedDevice
from tests.support.waiting import eventually

PASSWORD = "correct horse"


def _import(site, rows):
    return site.client._call("POST", "labels", json={"devices": rows})


def _waiting(site):
    with site.server.fleet.read() as work:
        return {it.name: it.labels for it in work.db.exec(select(ExpectedDevice))}


def test_others_write_during_an_import_and_a_device_that_enrols_meanwhile_is_labelled(
    site,
):
    rows = {f"dev{n:04}": {"site": f"s{n % 7}"} for n in range(3000)}
    between, go_on = threading.Event(), threading.Event()
    fleet, write = site.server.fleet, site.server.fleet.write

    class Pausing:
        read, database = fleet.read, fleet.database

        def write(self):
            if _waiting(site) and not go_on.is_set():
                between.set()
                assert go_on.wait(60)
            return write()

    with ThreadPoolExecutor() as pool:
        running = pool.submit(label_import.import_labels, Pausing(), "ops", rows)
        assert between.wait(60)
        assert 0 < len(_waiting(site)) <= 500
        site.enrol("dev2999")
        go_on.set()
    done = running.result()
    assert site.client.device("dev2999")["labels"] == rows.pop("dev2999")
    assert (done.updated, done.unchanged, done.expected) == (1, 0, list(rows))
    assert _waiting(site) == rows
    audited = " ".join(it["subject"] for it in site.client.audit(action="expect_devices"))
    assert sorted(audited.split()) == list(rows)


def test_an_import_says_what_changed_and_a_bad_row_changes_nothing(site):
    site.enrol("full", {f"k{n}": "v" for n in range(32)})
    site.enrol("one")
    site.enrol("own", {"site": "north"})
    rows = {f"dev{n}": {"site": "north"} for n in range(700)} | {"one": {"site": "north"}}
    before = site.client.audit()
    for name, labels in (("full", {"one": "more"}), ("later", {"bad key": "x"})):
        with pytest.raises(InputError, match=f"{name} cannot have those labels"):
            _import(site, rows | {name: labels})
    assert (_waiting(site), site.client.device("one")["labels"]) == ({}, {})
    assert site.client.audit() == before

    rows |= {"full": {"absent": ""}, "own": {"site": "north"}}
    done = _import(site, rows)
    assert (done["updated"], done["unchanged"], len(done["expected"])) == (2, 1, 700)
    changed = [it["subject"] for it in site.client.audit(action="change_device")]
    assert sorted(changed) == [f'{it} {{"labels":{{"site":"north"}}}}' for it in ("one", "own")]
    before, again = site.client.audit(), _import(site, rows)
    assert (again["updated"], again["unchanged"], site.client.audit()) == (0, 3, before)


@pytest.mark.slow
def test_strangers_are_answered_while_another_writes(site, monkeypatch):
    site.client.add_user("ops", "operator", PASSWORD)
    spent, url = site.client.create_token(), site.client.url
    site.client.revoke_token(spent["id"])
    with site.server.fleet.write(), httpx.Client(base_url=url, trust_env=False, timeout=20) as http:
        for token in ("", "wrong", site.token):
            headers = {"Authorization": f"Bearer {token}".strip()}
            assert http.post("/api/v1/logout", headers=headers).status_code == 204
        for name in ("ops", "nobody"):
            with pytest.raises(EdgefleetError, match="is wrong"):
                Client.log_in(url, name, "a guess")
        assert http.post("/login", data={"token": "wrong"}).status_code == 403
        with pytest.raises(EdgefleetError, match="used up"):
            site.enrol("one", token=spent["token"])
    site.stop()
    site.start()
    assert [it["who"] for it in site.client.audit(action="failed_login")] == ["ops"]
    monkeypatch.setattr("edgefleet_server.governance.failed_logins.DELAY_SECONDS", 0.1)
    with pytest.raises(EdgefleetError, match="is wrong"):
        Client.log_in(url, "ops", "another guess")
    eventually(lambda: len(site.client.audit(action="failed_login")) == 2)
