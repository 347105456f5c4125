"""An encrypted server and a sealed device, with all that they store beyond models."""

import shutil
from contextlib import closing

from edgefleet_agent.outputs.store import NewEvent
from edgefleet_ota.formats import SEALED
from edgefleet_server.maintenance.backup import back_up
from tests.scenarios.test_capture_commands import EVERY, feed, settle
from tests.support.releases import MODEL
from tests.support.site import Site
from tests.support.swtpm import SoftwareTpm
from tests.support.valuables import PASSPHRASE
from tests.support.waiting import eventually

HOOK = "http://user:hunter2@127.0.0.1:9/events"
SETTINGS = {
    "outputs.till.webhook": HOOK,
    f"models.{MODEL}.top_k": 1,
    "cameras.door.source": "rtsp://127.0.0.1:9/",
    "cameras.door.model": MODEL,
    "cameras.door.enabled": False,
    "cameras.door.keep_pictures": "1M",
}
EVENT = NewEvent({"camera": "door", "type": "crossed"}, b"a picture", 10**6)


def record_private_fleet(kept, scratch, ignore):
    kept.mkdir()
    scratch.mkdir()
    with closing(Site(scratch, passphrase=PASSPHRASE)) as site, closing(SoftwareTpm()) as tpm:
        client, agent = site.client, site.add(tpm=tpm.address, share_inputs=True)
        eventually(lambda: client.device("one")["protection"]["state"] == "sealed")
        site.deploy("1", requires=(SEALED,))
        settle(site, client.start_capture(MODEL, EVERY, limit=1))
        feed(agent, 1)
        (sample,) = eventually(lambda: client.samples(MODEL))
        client.label_sample(MODEL, sample["id"], [{"label": "red"}])
        (kept / "sample").write_bytes(client.sample_file(MODEL, sample["id"]))
        client.wait_for_settings(client.set_settings(SETTINGS)["change"]["id"])
        agent.device.outputs.store.add([EVENT])
        client.diagnose_device("one", scratch / "diagnosis")
        agent.stop()
        client.rotate_key("release", out=kept / "release.key", passphrase=PASSPHRASE)
        back_up(site.data, kept / "backup", PASSPHRASE)
        site.stop()
        tpm.cut_power()
        for name, folder in (("server", site.data), ("device", agent.folder), ("tpm", tpm.state)):
            shutil.copytree(folder, kept / name, ignore=ignore)
