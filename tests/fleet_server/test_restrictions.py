"""A restriction belongs to its model."""

import json
from contextlib import closing

import pytest
from alembic import command
from sqlalchemy import text

from edgefleet.client import Client
from edgefleet_common.errors import EdgefleetError
from edgefleet_server.store.database import Database, locate, migration_config
from tests.support.processes import OPERATOR, call
from tests.support.releases import MODEL, make_release

EU = {"region": ["eu"]}


def test_a_restriction_passes_to_every_version_until_an_admin_lifts_it(site):
    def restrictions():
        return {(it["name"], it["version"]): it["restriction"] for it in site.client.releases()}

    site.enrol("abroad", token=site.client.create_token(labels={"region": "us"})["token"])
    site.publish("1")
    site.publish("1", name="shapes")
    token = site.client.create_api_token("ci", "operator")["token"]
    with Client(site.client.url, token) as operator:
        operator.publish(make_release(site.folder, "2"), restriction=EU)
        operator.publish(make_release(site.folder, "3"))
        with pytest.raises(EdgefleetError, match="restricted otherwise"):
            operator.publish(make_release(site.folder, "4"), restriction={"region": ["eu", "us"]})
        with pytest.raises(EdgefleetError, match="needs the admin role"):
            operator.restrict(MODEL, {})
    assert restrictions() == {(MODEL, it): EU for it in "123"} | {("shapes", "1"): {}}
    for version in "13":
        with pytest.raises(EdgefleetError, match="only for region=eu"):
            site.start_rollout(version)

    site.client.withdraw(f"{MODEL}:2")  # The release that brought it.
    site.publish("5")
    assert restrictions()[MODEL, "5"] == EU
    with pytest.raises(EdgefleetError, match="No release of colors"):
        site.client.restrict("colors", EU)

    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    said = call(OPERATOR, "release", "restrict", MODEL, "--yes", env=login).stdout
    assert f"Every version of {MODEL} may go to any device." in said
    assert not any(restrictions().values())
    assert site.start_rollout("5")["state"] == "running"


def test_an_upgrade_gives_each_model_the_strictest_of_its_versions(tmp_path):
    stored = {
        "free": [{}, {}],
        "same": [EU, EU],
        "forgotten": [EU, {}],
        "narrowed": [{"region": ["eu", "uk"], "tier": ["a"]}, {"region": ["uk", "us"]}],
        "moved": [{"region": ["us"]}, EU],
    }
    insert = text(
        "INSERT INTO release (name, version, published, exported_until, restriction) "
        "VALUES (:name, :at, :at, 0, :text)"
    )
    with closing(Database(locate(tmp_path))) as database:
        with database.write() as session:
            command.upgrade(migration_config(session.connection()), "1")
            for name, versions in stored.items():
                for at, it in enumerate(versions):
                    session.execute(insert, {"name": name, "at": at, "text": json.dumps(it)})
        database.migrate()
        with database.read() as session:
            rows = session.execute(text("SELECT DISTINCT name, restriction FROM release")).all()
            alerts = session.execute(text("SELECT message FROM alert")).scalars().all()
    assert sorted((name, json.loads(it)) for name, it in rows) == [
        ("forgotten", EU),
        ("free", {}),
        ("moved", EU),
        ("narrowed", {"region": ["uk"], "tier": ["a"]}),
        ("same", EU),
    ]
    assert sorted(it.split()[3] for it in alerts) == ["forgotten", "moved", "narrowed"]
