"""From a real camera to the server's counts, and a snapshot where the device allows it."""

import csv
import io

import pytest
from PIL import Image

from edgefleet_common.errors import EdgefleetError
from tests.support.processes import AGENT, OPERATOR, AgentProcess, call, call_json
from tests.support.releases import MODEL
from tests.support.rtsp import Camera
from tests.support.waiting import eventually

COLOURS = {"red": (220, 20, 20), "green": (20, 220, 20)}


def _set_up(site, camera):
    door = {"source": camera.url, "model": MODEL, "max_fps": 10, "states.lamp.debounce": "0.1s"}
    values = {f"cameras.door.{key}": it for key, it in door.items()}
    site.client.wait_for_settings(site.client.set_settings(values)["change"]["id"])
    eventually(lambda: site.client.cameras("one")[0]["fps"])


def test_changes_are_counted_once_through_an_outage_a_restart_and_a_field_report(site):
    agent = site.add()
    site.deploy("1")

    def show(*labels):
        for label in labels:
            camera.colour = COLOURS[label]
            rules = agent.device.cameras.feeds["door"].describe
            eventually(lambda: rules()["rules"].get("lamp", {}).get("label") == label)  # noqa: B023

    def counted():
        return sum(it["count"] for it in site.client.counts(device="one"))

    with Camera(COLOURS["red"]) as camera:
        _set_up(site, camera)
        (door,) = site.client.cameras("one")
        assert (door["state"], door["width"], door["rules"]) == ("watching", 160, {"lamp": "state"})
        with pytest.raises(EdgefleetError, match="No picture or other input leaves"):
            site.client.snapshot("one", "door", site.folder / "door.jpg")
        assert list(site.data.glob("uploads/*")) == []
        show("red", "green")
        eventually(lambda: counted() == 1)
        site.stop()
        show("red", "green")
        agent.stop()
    call(AGENT, "report", "--state", agent.folder, report := site.folder / "report")
    site.start()
    site.client.import_report(report.read_bytes())
    assert counted() == 3
    agent.start()  # It sends the same records again, and then that its camera is lost.
    eventually(lambda: site.client.cameras("one")[0]["state"] == "stopped")
    rows = site.client.counts()
    assert (counted(), {(it["kind"], it["version"]) for it in rows}) == (3, {("changed", "1")})
    assert all(0 < it["watched_seconds"] <= 60 for it in rows)


@pytest.mark.slow
def test_the_commands_show_cameras_counts_and_a_snapshot_of_a_device_that_shares(site, daemons):
    token, folder = site.client.create_token()["token"], site.folder / "one"
    call(AGENT, "enroll", token, "--name", "one", "--state", folder, "--share-inputs")
    agent = daemons(AgentProcess(folder)).start()
    site.deploy("1")
    env = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    snapshot = ["device", "snapshot", "one", "door", "--out", out := site.folder / "door.jpg"]
    with Camera(COLOURS["green"]) as camera:
        _set_up(site, camera)
        assert "160x120" in call(OPERATOR, "device", "cameras", "one", env=env).stdout
        assert "changed" in call(OPERATOR, "counts", "--since", "today", env=env).stdout
        assert call_json(OPERATOR, "counts", "--rule", "lamp", env=env)[0]["camera"] == "door"
        text = call(OPERATOR, "counts", "--csv", "--step", "1h", env=env).stdout
        assert next(csv.DictReader(io.StringIO(text)))["seconds"] == "3600"
        call(OPERATOR, *snapshot, env=env)
        assert Image.open(out).getpixel((80, 60)) == pytest.approx(COLOURS["green"], abs=25)
        assert "command_snapshot" in [it["action"] for it in site.client.audit()]
        assert "Did you mean door" in call(OPERATOR, *snapshot[:3], "dor", env=env, status=2).stderr

        agent.stop()
        agent.env["EDGEFLEET_AGENT_SHARE_INPUTS"] = "false"
        agent.start()
        assert (
            "No picture or other input leaves"
            in call(OPERATOR, *snapshot, env=env, status=1).stderr
        )
