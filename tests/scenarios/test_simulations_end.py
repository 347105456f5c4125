"""Simulated devices leave the fleet with their simulation, and no other device can."""

import signal

import httpx
import msgspec
import pytest

from edgefleet.simulator.fleet import leave
from edgefleet_agent.state.identity import identity_record, trust_record
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.leaving import LEAVE_PATH, LeaveRequest, sign
from edgefleet_ota.tls import client_context
from tests.support.marks import slow
from tests.support.processes import OPERATOR, Daemon
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker


@pytest.mark.parametrize(
    ("kind", "ending"), [slow("--no-light", signal.SIGTERM), ("--light", signal.SIGKILL)]
)
def test_a_later_rollout_does_not_wait_for_them(site, daemons, tmp_path, kind, ending):
    command = [*OPERATOR, "simulate", site.client.create_token(3)["token"], "--devices", 3, kind]
    simulator = daemons(Daemon(command, tmp_path / "log", {"TMPDIR": str(tmp_path)}))
    simulator.start(wait=False)
    eventually(lambda: [it["online"] for it in site.client.devices()] == [True] * 3)
    simulator.process.send_signal(ending)
    assert simulator.process.wait(60) == (0 if ending == signal.SIGTERM else -ending)
    eventually(lambda: not site.client.devices())
    assert len(site.client.devices(revoked=True)) == len(site.client.audit(action="leave")) == 3
    site.add(launch=ThreadWorker)
    assert [it["name"] for it in site.deploy("1")["devices"]] == ["one"]


def test_a_real_device_cannot_leave_and_none_can_for_another(site):
    real, played = site.enrol("real").folder, site.enrol("played", {"simulated": "true"}).folder
    with pytest.raises(EdgefleetError, match="real is not simulated"):
        leave([played, real])
    other, fleet = identity_record(played).load().device, trust_record(real).load().fleet
    request = LeaveRequest({other: sign(other, identity_record(real).load().key)})
    reply = httpx.post(
        fleet.endpoints.enrolment + LEAVE_PATH,
        content=msgspec.json.encode(request),
        verify=client_context(fleet.authority),
        trust_env=False,
    )
    assert (reply.status_code, len(site.client.devices())) == (403, 2)
    for _ in range(2):
        leave([played])
    assert [it["name"] for it in site.client.devices()] == ["real"]
