"""python -m tests.compatibility.record: keeps what this version stores, sends and offers.

Run it once for each release. Its keys belong to a fleet that exists only in these tests.
"""

import json
import random
import shutil
import tarfile
import tempfile
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from edgefleet import pack_agent
from edgefleet_builder import build
from edgefleet_ota.delta.make import ModelFile, make_delta
from edgefleet_ota.formats import decode
from edgefleet_ota.manifest import TensorMap
from edgefleet_ota.mqtt import Connection
from edgefleet_server.maintenance.backup import back_up
from tests.builder.models import classifier_project
from tests.builder.text_models import text_project
from tests.compatibility.offered import offered
from tests.compatibility.private_fleet import record_private_fleet
from tests.support.agents import write_wheel
from tests.support.chains import CROP, build_chain
from tests.support.processes import AGENT, call
from tests.support.releases import MODEL
from tests.support.site import Site
from tests.support.sounds import pitch_project
from tests.support.waiting import eventually

SAMPLES = Path(__file__).with_name("samples")
PASSWORD = "a password for tests"
NO_TRIAL = {"trial_seconds": 0, "trial_requests": 0}
LEFT_OUT = ("*.log", "*.sock", "broker", ".cache", "report.html")


def record_releases(kept, scratch):
    for name, spec in (
        ("pictures", lambda folder: classifier_project(folder, name="pictures")),
        ("text", lambda folder: text_project(folder, "embedding", name="text")),
        ("sound", pitch_project),
    ):
        (folder := scratch / name).mkdir()
        assert build(spec(folder), ["arm-cpu"], kept / name).passed
        (kept / name / "report.html").unlink()
    chain = build_chain(scratch / "chain", "1", CROP)
    shutil.copytree(chain, kept / "chain", ignore=shutil.ignore_patterns(*LEFT_OUT))
    wheel = write_wheel(scratch, "edgefleet", "7.0", {}, "cp311-cp311-linux_x86_64")
    pack_agent([wheel], kept / "agent-release")


def record_delta(kept, old, new):
    files = []
    for name, release in (("old", old), ("new", new)):
        spans = decode((release / "cpu/tensors.json").read_bytes(), TensorMap, "map").tensors
        files.append(ModelFile(shutil.copyfile(release / "cpu/model.onnx", kept / name), spans))
    with (kept / "delta").open("wb") as out:
        make_delta(files[1], files[0], out)


def record_fleet(kept, site):
    """A device on version 2, holding 1, with a bundle for 3 and a report that is not imported."""
    site.stop()  # Its devices will come back to these ports, so they must be ones that stay free.
    first = random.randrange(9100, 9900)
    site.start(enroll_port=first, mqtt_port=first + 1)
    agent = site.add("one", {"region": "eu"})
    for name in "12":
        site.deploy(name, NO_TRIAL, ballast=2000, seed=int(name))
        agent.serves()
    eventually(lambda: site.client.device("one")["traffic"])
    site.client.add_user("night-shift", "operator", PASSWORD)
    site.client.save_group("europe", {"region": "eu"})
    site.client.rotate_key("assignment")
    site.publish("3")
    agent.stop()
    site.client.export(f"{MODEL}:3", kept / "bundle")
    call(AGENT, "bench", "--state", agent.folder)
    call(AGENT, "report", kept / "field-report", "--state", agent.folder)
    token = site.client.create_token(uses=9, expires_in_seconds=365 * 86_400)["token"]
    request = ["--name", "far", "--request", kept / "enrolment-request"]
    call(AGENT, "enroll", token, *request, "--state", kept / "far")
    back_up(site.data, kept / "backup", unencrypted=True)
    site.stop()
    record_delta(kept, site.folder / f"{MODEL}-1", site.folder / f"{MODEL}-2")
    for name, folder in (("server", site.data), ("device", agent.folder)):
        shutil.copytree(folder, kept / name, ignore=shutil.ignore_patterns(*LEFT_OUT))
    return {"recorded": time.time(), "join_token": token}


def main():
    name, messages, send = version("edgefleet"), {}, Connection.send
    if (archive := SAMPLES / f"{name}.tar.xz").exists():
        raise SystemExit(f"{name} is recorded already. A sample never changes.")

    def overhear(connection, device, channel, payload):
        messages.setdefault(channel.name, []).append(payload)
        send(connection, device, channel, payload)

    with tempfile.TemporaryDirectory() as temporary:
        (kept := (scratch := Path(temporary)) / "kept").mkdir()
        record_releases(kept, scratch)
        with mock.patch.object(Connection, "send", overhear), closing(Site(scratch)) as site:
            (kept / "facts.json").write_text(json.dumps(record_fleet(kept, site)))
        with mock.patch.object(Connection, "send", overhear):
            ignore = shutil.ignore_patterns(*LEFT_OUT)
            record_private_fleet(kept / "private", scratch / "private", ignore)
        (kept / "messages").mkdir()
        for channel, payloads in messages.items():
            for number, payload in enumerate(payloads):
                (kept / "messages" / f"{channel}.{number}").write_bytes(payload)
        with tarfile.open(archive, "w:xz") as out:
            out.add(kept, ".")
    (SAMPLES / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(offered())))


if __name__ == "__main__":
    main()
