"""Each camera and model has alerts of its own, and so has the server."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from edgefleet_ota.telemetry import Event, Summary
from edgefleet_server.monitoring import server_alerts
from tests.support.clocks import pass_time
from tests.support.processes import OPERATOR, call
from tests.support.receivers import Receiver
from tests.support.releases import MODEL
from tests.support.reports import metrics, tell, vitals
from tests.support.waiting import eventually


def standing(site):
    return sorted((it["code"], it["subject"]) for it in site.client.alerts())


def test_each_camera_raises_and_resolves_its_own_alert(site):
    site.enrol("one")
    with closing(Receiver()) as receiver:
        site.client.add_webhook(receiver.url)
        for camera in ("gate", "yard", "gate"):
            tell(site, "one", Event("camera_lost", f"Camera {camera} is lost.", camera=camera))
        tell(site, "one", Event("camera_without_model", "No such model.", "colors", camera="door"))
        door = ("camera_without_model", "door")
        assert standing(site) == [("camera_lost", "gate"), ("camera_lost", "yard"), door]
        tell(site, "one", Event("camera_back", "It is back.", camera="gate"))
        assert standing(site) == [("camera_lost", "yard"), door]
        tell(site, "one", Event("camera_has_model", "It has one.", camera="door"))
        eventually(lambda: len(receiver.taken) == 5)
    raised = [("raised", it) for it in ("gate", "yard", "door")]
    assert receiver.said() == [*raised, ("resolved", "gate"), ("resolved", "door")]

    tell(site, "one", vitals(celsius={"cpu": 99}))
    site.client.acknowledge_alert(site.client.alerts()[0]["id"])
    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token, "COLUMNS": "200"}
    header, *lines = call(OPERATOR, "alert", "list", "--all", env=login).stdout.splitlines()
    states = [line[header.index("State") :].split()[0] for line in lines if "one" in line]
    assert states == ["acknowledged", "resolved", "open", "resolved"]


def test_the_cameras_of_an_old_agent_are_told_apart_and_resolved_once_it_reports_frames(site):
    def frames_of(camera):
        return replace(metrics(10, 5), cameras={camera: Summary(5, {}, {}, {})})

    site.enrol("one")
    for camera in ("gate", "yard"):
        tell(site, "one", Event("camera_lost", f"Camera {camera} is lost. It sent nothing."))
    tell(site, "one", frames_of("gate"))  # Of the minute in which it was lost.
    assert standing(site) == [("camera_lost", "gate"), ("camera_lost", "yard")]
    pass_time(site, 70)
    tell(site, "one", frames_of("gate"))
    assert standing(site) == [("camera_lost", "yard")]


def test_one_models_rollback_does_not_hide_anothers(site):
    site.enrol("one")
    for model in (MODEL, "shapes"):
        tell(site, "one", Event("rolled_back", "It crashed.", model, "2"))
    assert standing(site) == [("rolled_back", MODEL), ("rolled_back", "shapes")]


def test_revoking_a_device_resolves_its_alerts_and_no_others(site):
    for name in ("one", "other"):
        site.enrol(name)
        tell(site, name, vitals(celsius={"cpu": 99}), Event("camera_lost", "Lost.", camera="gate"))
    with closing(Receiver()) as receiver:
        site.client.add_webhook(receiver.url)
        site.client.revoke_device("one")
        assert [it["device"] for it in site.client.alerts()] == ["other"] * 2
        eventually(lambda: sorted(receiver.said()) == [("resolved", ""), ("resolved", "gate")])


@pytest.mark.slow
def test_the_server_alerts_on_its_own_clock_and_disk(site, monkeypatch):
    for skew, words in ((730 * 86_400, "moved ahead by 730 d"), (-3 * 3600, "gone back by 3 h")):
        site.skew = skew
        assert words in eventually(site.client.alerts)[0]["message"]
        site.skew = 0
        eventually(lambda: site.alerts() == [])
    with monkeypatch.context() as low:
        for limit in ("LOW_DISK_BYTES", "ENOUGH_DISK_BYTES"):
            low.setattr(server_alerts, limit, 2**60)
        eventually(lambda: site.alerts() == ["server_disk"])
    eventually(lambda: site.alerts() == [])
