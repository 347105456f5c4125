"""A device refuses what it should, says why, and keeps serving."""

import base64

import msgspec
import pytest

from edgefleet_ota.assignment import Assignment
from edgefleet_ota.messages import Desired
from edgefleet_ota.topics import Channel
from edgefleet_ota.trust.envelope import Time, seal
from edgefleet_ota.trust.signing import new_signer, unlist_release
from edgefleet_server.devices import assignments, inventory
from edgefleet_server.trust import repository
from tests.support.clocks import pass_time
from tests.support.releases import MODEL
from tests.support.waiting import eventually


def _assignment(site, name="one"):
    with site.server.fleet.read() as work:
        return assignments.current(work, inventory.find_device(work, name))


def _forged(site, agent):
    honest = _assignment(site)
    raised = msgspec.json.decode(base64.b64decode(honest["payload"])) | {"serial": [1, 999]}
    with site.server.fleet.read() as work:
        time = repository.sealed(work, Time("nonce", 0))
    return {
        "changed": honest | {"payload": base64.b64encode(msgspec.json.encode(raised)).decode()},
        "unsigned": honest | {"signatures": []},
        "by a stranger": seal(msgspec.convert(raised, Assignment), new_signer()),
        "of another kind": time,
    }


def test_forged_replayed_and_misaddressed_assignments(site):
    agent, _ = site.add(), site.enrol("other")
    site.publish("1")
    site.roll_out("1", select={"name": "one"})
    old = _assignment(site)
    site.publish("2")
    site.roll_out("2", select={"name": "one"})
    serial = agent.device.journal.state.serial

    attacks = [("bad_signature", envelope) for envelope in _forged(site, agent).values()]
    attacks += [("replayed", old), ("misaddressed", _assignment(site, "other"))]
    for code, envelope in attacks:
        eventually(lambda: agent.link.reporter.refusal is None)
        before = site.events().count(code)
        message = msgspec.json.encode(Desired(root_version=1, assignment=envelope))
        site.server.gateway._send(agent.device.keystore.identity.device, Channel.DESIRED, message)
        eventually(lambda code=code, before=before: site.events().count(code) > before)
        assert (agent.serves(), agent.device.journal.state.serial) == ("2", serial)


@pytest.mark.slow
def test_a_file_changed_on_the_server_is_refused_until_it_is_mended(site):
    agent = site.add()
    site.deploy("1")
    folder = site.publish("2", ballast=100_000)
    model = (folder / "cpu/model.onnx").read_bytes()
    stored = next(it for it in site.data.glob("files/[!.]*") if it.read_bytes() == model)
    stored.write_bytes(model[:5000] + b"!" + model[5001:])

    rollout = site.roll_out("2")
    assert rollout["state"] == "halted"
    assert "differs from its signed hash" in rollout["devices"][0]["reason"]
    assert agent.serves() == "1"

    site.client.publish(folder)
    assert site.steer(rollout, "retry")["state"] == "completed"


@pytest.mark.slow
def test_a_release_that_the_release_key_has_not_signed(site):
    agent = site.add()
    site.deploy("1")
    site.publish("2")
    with site.server.fleet.write() as work:
        repository.edit_targets(work, lambda targets: unlist_release(targets, MODEL, "2"))
    assert "has not signed" in site.roll_out("2")["devices"][0]["reason"]
    assert agent.serves() == "1"


@pytest.mark.parametrize(
    ("fault", "code"), [("swapped", "wrong_answers"), ("garbage", "model_error")]
)
def test_a_bad_model_never_serves_and_is_not_tried_again(site, fault, code):
    agent = site.add()
    site.deploy("1")
    site.publish("2", fault=fault)
    rollout = site.roll_out("2")
    assert (rollout["state"], agent.status.failure.code) == ("halted", code)

    agent.restart()
    site.await_online("one")
    assert (agent.serves(), agent.status.phase, agent.status.failure.code) == ("1", "trial", code)
    eventually(lambda: "switched" in site.events() and code in site.events())
    assert site.events().count("switched") == 1


@pytest.mark.slow
def test_expired_metadata_delays_an_install_and_nothing_else(site, monkeypatch):
    agent = site.add()
    site.deploy("1")
    site.publish("2")
    with monkeypatch.context() as frozen:
        frozen.setattr(site.server, "renew_trust", lambda: None)
        pass_time(site, 20 * 86_400)
        rollout = site.start_rollout("2")
        eventually(lambda: "expired" in site.member(rollout)["reason"])
        assert agent.serves() == "1"
    site.server.renew_trust()
    assert site.wait(rollout)["state"] == "completed"
