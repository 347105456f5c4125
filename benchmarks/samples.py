"""The Samples page under each filter, and the intake of one more, with 100,000 samples of a model.

The server is its own process. The rows are seeded, but for the newest, which have real pictures.
"""

import secrets
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import msgspec
import numpy as np

from benchmarks.timing import interleaved_times
from edgefleet_ota.settings.capture import RULES
from edgefleet_server.dashboard.pages.samples import TILES
from edgefleet_server.samples.contents import load, seal
from edgefleet_server.samples.labels import class_key
from edgefleet_server.store.bulk import slices, table_of
from edgefleet_server.store.tables.samples import SampleKey, SealedSample, StoredSample
from edgefleet_targets.likeness import fingerprint
from edgefleet_targets.preprocess.files import decode_frame
from edgefleet_targets.tasks import Prediction
from tests.support.processes import OPERATOR, Daemon
from tests.support.releases import MODEL
from tests.support.samples import Sender, scene
from tests.support.site import Site

SAMPLES, SITES, CLASSES, ROUNDS = 100_000, 100, 80, 20
MOST_MS = 300
FILTERS = (
    "",
    "site=site-7",
    "class=class-3",
    "class=none",
    "rule=novel",
    "version=2",
    "state=unlabelled",
    "state=disputed",
    "min_score=0.2&max_score=0.3",
    "device=one&page=500",
    "site=site-7&class=class-3&rule=novel&version=1&state=labelled&max_score=0.5",
)


def fill(site):
    with site.server.fleet.read() as work:
        ((first, content),) = load(work)
        row = first.model_dump()
    chance = np.random.default_rng(0)
    looks = [np.frombuffer(fingerprint(decode_frame(scene(it))), np.uint8) for it in range(500)]
    for numbers in slices(range(2, SAMPLES - TILES + 1), 5000):
        rows, keys, sealed = [], [], []
        for n in numbers:
            names = [f"class-{it}" for it in chance.integers(CLASSES, size=5)]
            found = tuple(Prediction(0, it, 0.5, (20.5, 30.5, 200.5, 180.5)) for it in names)
            own = {"number": n, "id": f"{n:016x}", "own_id": f"{n:016x}", "score": chance.random()}
            own |= {"site": f"site-{chance.integers(SITES)}", "rule": RULES[chance.integers(5)]}
            own |= {"version": str(1 + n % 2), "state": "unlabelled" if n % 3 else "labelled"}
            rows.append(row | own | {"classes": "".join(map(class_key, names))})
            look = (looks[n % 500] // 2 + looks[n // 500] // 2).tobytes()
            keys.append({"number": n, "key": (key := secrets.token_bytes(16))})
            content.predictions = found
            own = {"number": n, "sha256": f"{n:064x}", "fingerprint": seal(work, key, look)}
            sealed.append(own | {"content": seal(work, key, msgspec.json.encode(content))})
        with site.server.fleet.write() as work:
            for table, some in ((StoredSample, rows), (SampleKey, keys), (SealedSample, sealed)):
                work.db.connection().execute(table_of(table).insert(), some)


def time_intake(sender):
    times = []
    for seed in range(TILES):
        picture, began = scene(1000 + seed, (1280, 720), form="JPEG"), time.perf_counter()
        sender.send(picture, suffix=".jpg")
        times.append(1000 * (time.perf_counter() - began))
    print(
        f"Storing a 720p JPEG: {np.median(times):.0f} ms. The first since a start: {times[0]:.0f}."
    )


def measure(url, token):
    with httpx.Client(base_url=url, trust_env=False, timeout=600) as browser:
        browser.post("/login", data={"token": token})
        pages = [*(f"/samples?{it}" for it in FILTERS), "/samples/capture"]
        newest = browser.get(f"/api/v1/models/{MODEL}/samples?limit=1").json()[0]["id"]
        pages.append(f"/api/v1/models/{MODEL}/samples/{newest}/picture")
        visits = {it: lambda it=it: browser.get(it).raise_for_status() for it in pages}
        print(f"{'Page':90}{'median':>8}{'p95, ms':>9}")
        worst = 0
        for page, times in interleaved_times(visits, ROUNDS).items():
            median, p95 = np.percentile(times, [50, 95])
            worst = max(worst, p95)
            print(f"{page:90}{median:8.0f}{p95:9.0f}")
    return worst > MOST_MS


def main():
    with tempfile.TemporaryDirectory() as folder:
        with closing(Site(Path(folder))) as site:
            site.publish("1")
            (sender := Sender(site)).send(scene(0, (640, 480)), task="detection")
            fill(site)
            time_intake(sender)
        server = Daemon([*OPERATOR, "server", "--data", site.data], Path(folder) / "log").start()
        try:
            sys.exit(int(measure(server.url, site.token)))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
