"""Who may see and do what through a cookie, and what the server does with odd requests."""

import re
from contextlib import ExitStack
from html import unescape

import httpx
import pytest

from edgefleet_server.dashboard.charts import Chart
from edgefleet_server.devices.labels import typed_pairs
from edgefleet_server.monitoring.series import Frame
from tests.support.processes import OPERATOR, call
from tests.support.releases import MODEL
from tests.support.workers import ThreadWorker

CHANGES = ("/devices", "/devices/one", "/join-tokens", "/groups", "/alerts", "/rollouts")


@pytest.fixture
def session(site):
    with ExitStack() as stack:

        def start(role=None):
            http = stack.enter_context(httpx.Client(base_url=site.client.url, trust_env=False))
            if role:
                token = site.client.create_api_token(f"{role}-{id(http)}", role)["token"]
                assert http.post("/login", data={"token": token}).status_code == 303
                csrf = re.search(r'"csrf" content="(\S+)"', http.get("/").text)[1]
                http.headers["Edgefleet-CSRF"] = csrf
            return http

        yield start


def test_a_stranger_sees_only_the_login(site, session):
    http = session()
    for path in ("/", "/devices.csv", "/rollouts/1", "/static/../devices"):
        assert http.get(path).headers["location"].startswith("/login")
    assert {http.post(path, json={}).status_code for path in CHANGES} == {401}
    assert http.post("/login", data={"token": "wrong"}).status_code == 403
    elsewhere = {"Origin": "http://other.example"}
    assert http.post("/login", data={"token": site.token}, headers=elsewhere).status_code == 403
    assert not http.cookies
    for wanted in ("//other.example", "/\\other.example", "https://other.example"):
        reply = http.post("/login", data={"token": site.token, "next": wanted})
        assert reply.headers["location"] == "/"
    assert {"HttpOnly", "SameSite=lax"} <= set(reply.headers["set-cookie"].split("; "))
    assert site.token not in reply.headers["set-cookie"]
    policy = http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_a_change_needs_its_own_sessions_csrf_token(site, session):
    http, other = session("operator"), session("operator")
    for path in ("/join-tokens", "/api/v1/join-tokens"):
        for shown in ("", other.headers["Edgefleet-CSRF"]):
            assert http.post(path, json={}, headers={"Edgefleet-CSRF": shown}).status_code == 403
    assert site.client.tokens() == []
    assert http.post("/join-tokens", json={}).is_success
    cookies = dict(http.cookies)
    http.post("/logout")
    http.cookies.update(cookies)
    assert http.get("/").status_code == 303


def test_roles_apply_as_in_the_api(site, session):
    site.enrol("one")
    site.publish("1")
    site.start_rollout("1")
    viewer, operator = session("viewer"), session("operator")
    assert {viewer.post(path, json={}).status_code for path in CHANGES} == {403}
    assert viewer.get("/rollouts/new").status_code == 403
    for path in (
        "/",
        "/devices",
        "/devices/one",
        f"/releases/{MODEL}/1",
        "/rollouts/1",
        "/settings",
    ):
        page = viewer.get(path).raise_for_status().text
        assert re.findall(r'data-send="(\S+)"', page) == ["/logout"]
    assert operator.get("/audit").status_code == 403
    assert "API tokens" not in operator.get("/settings").text
    assert (
        operator.post("/api/v1/api-tokens", json={"name": "x", "role": "admin"}).status_code == 403
    )


@pytest.mark.slow
def test_a_link_logs_in_until_it_expires_and_is_no_api_token(site, session):
    env = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    link = call(OPERATOR, "dashboard", env=env).stdout.strip()
    bearer = {"Authorization": f"Bearer {link.partition('=')[2]}"}
    assert session().get("/api/v1/me", headers=bearer).status_code == 401
    assert "Overview" in session().get(link, follow_redirects=True).text
    site.skew = 301
    assert "has expired" in session().get(link).text


@pytest.mark.slow
def test_a_bulk_change_is_refused_if_the_match_has_changed(site, session):
    for n in range(51):
        site.enrol(f"cam-{n}")
    site.enrol("other")
    http = session("operator")

    def seen():
        page = http.get("/devices?q=cam").text
        return {"action": "revoke", "matching": re.search(r'data-matching="(\w+)"', page)[1]}

    earlier = seen()
    site.client.change_device("cam-0", new_name="spared")
    site.client.change_device("other", new_name="cam-0")
    assert http.post("/devices?q=cam", json=earlier).status_code == 409
    assert http.post("/devices?q=cam", json=seen()).json()["message"] == "Revoked 51 devices."
    assert re.findall(r"\n(\w+),", http.get("/devices.csv").text) == ["spared"]


def test_an_edit_leaves_a_devices_own_labels_alone(site, session):
    site.enrol("one", labels := {"note": "door, zone=secure"})
    reply = session("operator").post("/devices/one", json={"name": "one", "labels": "line=3"})
    assert (reply.is_success, site.client.device("one")["labels"]) == (True, labels | {"line": "3"})


@pytest.mark.slow
def test_a_promotion_holds_only_for_the_wave_that_was_seen(site, session):
    for name in ("a", "b"):
        site.enrol(name)
    site.publish("1")
    site.start_rollout("1", waves=["1", "100%"])
    http = session("operator")
    promote = unescape(re.search(r'data-send="(\S+promote\S+)"', http.get("/rollouts/1").text)[1])
    assert [http.post(promote).status_code for _ in range(2)] == [200, 409]
    assert (site.client.rollout(1)["state"], site.client.rollout(1)["wave"]) == ("running", 2)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["withdraw", "rollback"])
def test_a_failed_update_needs_attention_until_it_is_given_up(site, session, how):
    site.add(launch=ThreadWorker)
    site.deploy("1")
    site.publish("2", fault="swapped")
    rollout, http = site.roll_out("2"), session("viewer")
    assert "1 update failed" in http.get("/").text
    assert ",1,2,cpu,failed," in http.get("/devices.csv").text
    site.client.withdraw(f"{MODEL}:2") if how == "withdraw" else site.steer(rollout, "rollback")
    assert "1 update failed" not in http.get("/").text
    assert ",1,1,cpu," in http.get("/devices.csv").text


def test_a_chart_keeps_frost_inside_its_box():
    (path,) = Chart("", Frame(0, 60, 3), {"": [-8, -5, 3]}, str).paths()
    assert [float(it) for it in re.findall(r" ([\d.]+)", path)] == [100, 72.7, 0]


def test_searches_take_text_literally_and_cells_are_never_formulas(site, session):
    site.enrol("a_b", {"site": "100%"})
    site.enrol("axb", {"site": "100", "note": '"site":"100%"'})
    http = session("viewer")

    def found(**search):
        return re.findall(r"\n(\w+),", http.get("/devices.csv", params=search).text)

    assert found(q="A_B") == found(q="site=100%") == found(q=" site = 100% ") == ["a_b"]
    assert (found(q="site=100"), found(q="' OR 1 --")) == (["axb"], [])
    with site.server.fleet.write() as work:
        work.db.connection().exec_driver_sql("UPDATE device SET name = '=1+1' WHERE name = 'axb'")
    assert "\n'=1+1," in http.get("/devices.csv").text


@pytest.mark.slow
def test_an_odd_address_gets_a_page_that_says_why(site, session):
    site.publish("1")
    http = session("admin")
    for path in (
        "/?period=1y",
        "/devices?page=0",
        "/devices?sort=key",
        "/devices?group=none",
        "/devices?q==",
        "/devices/nobody",
        f"/releases/{MODEL}/1?compare=9",
        f"/rollouts/{10**30}",
        f"/rollouts/preview?release={MODEL}:1&waves=x",
        f"/rollouts/preview?release={MODEL}:1&installs=5",
        f"/rollouts/preview?release={MODEL}:1&soak=1e999",
        f"/rollouts/preview?release={MODEL}:1&max_latency=nan",
        f"/rollouts/preview?release={MODEL}:1&timezone=../x",
    ):
        reply = http.get(path)
        assert (reply.is_client_error, "<h1>" in reply.text) == (True, True), path
    assert http.get("/devices?page=999&q=%00%ff").is_success


@pytest.mark.parametrize(
    "typed", ["a=1, b=x y", "a=1 b=x y", " a = 1 ;b=x  y; ", "a=1\nb=x y", "a=1,b=x\N{NBSP}y,"]
)
def test_labels_as_people_type_them(typed):
    assert typed_pairs(typed) == {"a": "1", "b": "x y"}
