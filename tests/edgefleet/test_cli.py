"""The operator's commands, through the real program."""

import pytest

from edgefleet.cli.rollout_view import advice_on_waiting
from tests.support.processes import OPERATOR, call, call_json
from tests.support.releases import MODEL, make_release
from tests.support.waiting import eventually


@pytest.fixture
def home(tmp_path):
    return {"XDG_CONFIG_HOME": str(tmp_path / "config"), "EDGEFLEET_URL": "", "EDGEFLEET_TOKEN": ""}


def test_an_operators_day(site, home, tmp_path):
    def run(*arguments, **options):
        return call(OPERATOR, *arguments, env=home, **options)

    def ask(*arguments, **options):
        return call_json(OPERATOR, *arguments, env=home, **options)

    assert "edgefleet login" in run("device", "list", status=2).stderr
    run("login", site.client.url, input="wrong\n", status=1)
    run("login", site.client.url, "--token-file", site.data / "admin-token")
    token = run("token", "create", "--uses", 2).stdout.strip()
    site.enrol("one", {"site": "[red]north[/]"}, token=token).start()
    for version, fault in (("1", None), ("2", None), ("3", "swapped")):
        published = ask("release", "publish", make_release(tmp_path, version, fault=fault))
        assert (published["name"], published["version"]) == (MODEL, version)

    start = ("rollout", "start", "--soak", "0s", "--min-samples", 0, "--wait")
    assert "updated" in run(*start, f"{MODEL}:1", "--select", "site=[red]north[/]").stdout
    second = ask(*start, f"{MODEL}:2", "--waves", "1,25%,100%")
    assert ask("rollout", "rollback", second["id"], "--wait", "--yes")["state"] == "rolled-back"
    (device,) = ask("rollout", "status", ask(*start, f"{MODEL}:3", status=1)["id"])["devices"]
    assert device["bytes_received"] > 0
    assert "known answers" in device["reason"]

    (listed,) = ask("device", "list")
    assert (listed["name"], listed["online"], listed["models"][MODEL]["version"]) == (
        "one",
        True,
        "1",
    )
    for command, expected in [
        ("device list", "site=[red]north[/]"),
        ("device show one", "Serving cpu on onnxruntime"),
        ("device set one --name two --bandwidth 50k", "Saved two"),
        ("group set north --select site=north", "Devices in it now: 0"),
        ("rollout start colours:2 --dry-run --gate latency=off", "in all"),
        ("rollout decisions 3", "known answers"),
        ("device pin two colours", "Pinned"),
        ("api-token create ci --role operator", "eft_"),
        ("audit --action pin_device", "pinned two to its release of colours"),
        ("rollout list", "rolled-back"),
        ("release withdraw colours:3", "Withdrew"),
        ("release list", "withdrawn"),
        ("release show colours:1", "fp32"),
        ("alert list", "halted"),
        ("key rotate ca", "new backup"),
        ("key list", "on the server"),
        ("device revoke two --yes", "Revoked"),
    ]:
        assert expected in run(*command.split()).stdout
    assert ask("rollout", "status", 99, status=2)["error"]["code"] == "unknown"

    run("backup", "--data", site.data, "--out", tmp_path / "backup", "--unencrypted")
    run("restore", tmp_path / "backup", "--data", tmp_path / "restored")
    site.stop()
    assert "Cannot reach the server" in run("device", "list", status=1).stderr


def test_a_wave_without_traffic_says_how_to_go_on(site):
    site.add("one")
    site.publish("1")
    waiting = site.start_rollout("1", min_samples=200)["id"]
    advice = eventually(lambda: advice_on_waiting(site.client.rollout(waiting)))
    assert f"edgefleet rollout promote {waiting}" in advice
    assert advice_on_waiting(site.steer({"id": waiting}, "promote")) is None


def test_a_token_never_travels_in_the_clear_off_loopback(home):
    remote = home | {"EDGEFLEET_URL": "http://fleet.invalid:8400", "EDGEFLEET_TOKEN": "secret"}
    assert "https://" in call(OPERATOR, "device", "list", env=remote, status=2).stderr
