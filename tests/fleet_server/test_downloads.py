"""A device can download what it has been ordered to run, and nothing else."""

import io
import json

import msgspec
import pytest
from msgspec.structs import replace
from sqlmodel import delete

from edgefleet_agent.bundle_install import install_bundle
from edgefleet_ota.formats import digest_of
from edgefleet_ota.messages import Installed, ModelStatus
from edgefleet_ota.topics import Channel
from edgefleet_ota.transfer import names
from edgefleet_ota.transfer.chunks import Fetch, Outcome
from edgefleet_server.devices import inventory
from edgefleet_server.mqtt import objects
from edgefleet_server.mqtt.message_queue import Message
from edgefleet_server.store.tables.registry import Delta
from tests.support.releases import MODEL
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

NO_TRIAL = {"trial_seconds": 0, "trial_requests": 0}


def fetch(site, device, name):
    """The first chunk, or None if it is refused."""

    def ask():
        with site.server.fleet.read() as work:
            request = msgspec.json.encode(Fetch(1, name, 0))
            message = Message(inventory.find_device(work, device).id, Channel.FETCH, request)
            ((_, chunk),) = objects.answers(work, site.server.gateway._deltas, [message])
        return chunk.outcome is not Outcome.BUSY and chunk

    chunk = eventually(ask)
    return chunk.data if chunk.outcome is Outcome.FOUND else None


def publish(site, version, **options):
    """The hash of each of its manifests and models."""
    folder = site.publish(version, ballast=20_000, seed=int(version), **options)
    files = (*folder.glob("*/manifest.json"), *folder.glob("*/model.onnx"))
    return {str(it.relative_to(folder)): digest_of(it.read_bytes()) for it in files}


def is_up_to_date(site, device):
    with site.server.fleet.read() as work:
        row = inventory.find_device(work, device)
        return row.status.serial[1] == row.issued


def claim(site, device, **status):
    with site.server.fleet.write() as work:
        row = inventory.find_device(work, device)
        row.status = replace(row.status, models={MODEL: ModelStatus("steady", **status)})


def test_only_orders_open_files(site):
    def opens(device, sha256):
        return fetch(site, device, names.file(sha256)) is not None

    agents = [site.add(name, launch=ThreadWorker) for name in ("one", "other")]
    first, second = publish(site, "1", targets=("cpu", "jetson")), publish(site, "2")
    secret = publish(site, "3")
    for version in "12":
        assert site.roll_out(version, select={"name": "one"}, limits=NO_TRIAL)["counts"] == {
            "updated": 1
        }
    eventually(lambda: is_up_to_date(site, "one"))
    for agent in agents:
        agent.stop()
    old, new, hidden = (it["cpu/model.onnx"] for it in (first, second, secret))

    # What it runs, and its fallback. Not another target's, nor another release's.
    assert [opens("one", it) for it in (new, second["cpu/manifest.json"], old)] == [True] * 3
    assert not any(opens("one", it) for it in (first["jetson/manifest.json"], *secret.values()))
    assert not any(opens("other", it) for it in (*first.values(), *second.values()))
    assert fetch(site, "other", names.delta(new, None)) is None

    # A delta would give away whichever end the device lacks.
    deltas = {name: digest_of(name.encode()) for name in ("update", "to secret", "from secret")}
    with site.server.fleet.write() as work:
        work.db.exec(delete(Delta))
        for name, (result, base) in zip(
            deltas, ((new, old), (hidden, new), (new, hidden)), strict=True
        ):
            with work.blobs.draft_of(io.BytesIO(name.encode())) as draft:
                work.db.add(Delta(result=result, base=base, sha256=work.blobs.keep(draft), size=1))
    assert [name for name, it in deltas.items() if opens("one", it)] == ["update"]
    offers = [json.loads(fetch(site, "one", names.delta(new, it))) for it in (old, hidden, None)]
    assert (offers[0]["sha256"], offers[1]) == (deltas["update"], offers[2])
    assert fetch(site, "one", names.delta(hidden, new)) is None

    # Its own word opens nothing, but closes a release that it no longer has.
    installed = Installed("3", "cpu", secret["cpu/manifest.json"])
    for device in ("one", "other"):
        for said in ({"serving": installed, "held": ("3",), "wanted": "3"}, {}):
            claim(site, device, **said)
            assert not any(opens(device, it) for it in secret.values())
    claim(site, "one", serving=installed)
    assert (opens("one", old), opens("one", new)) == (False, True)

    # A bundle is an order too. A restriction closes even what was ordered.
    site.client.export(f"{MODEL}:3", site.folder / "bundle", select={"name": "one"})
    assert opens("one", hidden)
    site.client.restrict(MODEL, {"region": ["eu"]})
    assert not any(opens("one", it) for it in (new, hidden))


@pytest.mark.slow
def test_a_release_that_came_by_bundle_is_repaired_from_the_server(site):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    model = publish(site, "2")["cpu/model.onnx"]
    site.client.export(f"{MODEL}:2", bundle := site.folder / "bundle")
    site.stop()
    install_bundle(agent.device, bundle)
    agent.stop()
    (path,) = (it for it in agent.folder.rglob("model.onnx") if digest_of(it.read_bytes()) == model)
    path.write_bytes(b"decayed")
    site.start()
    assert fetch(site, "one", names.file(model))  # Even before the server has heard of the install.
    agent.start(launch=ThreadWorker).await_version("2")
    assert digest_of(path.read_bytes()) == model
