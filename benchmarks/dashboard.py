"""Every page of the dashboard, with 10,000 devices, a week of telemetry and a rollout under way.

The server is its own process, and judges that rollout throughout. Its /healthz is the floor.
"""

import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np

from benchmarks import large_fleet
from benchmarks.large_fleet import NEW, OLD
from benchmarks.timing import interleaved_times
from tests.support.processes import OPERATOR, Daemon
from tests.support.releases import MODEL
from tests.support.site import Site

DEVICES, ROUNDS = 10_000, 100
MOST_MS, MOST_KB = 300, 500
PREVIEW = f"/rollouts/preview?release={MODEL}:{NEW}"
PAGES = (
    "/healthz",
    "/",
    "/?period=7d",
    "/devices",
    "/devices?page=150&sort=seen",
    "/devices?q=arbou&sort=update",
    "/devices?q=site=mill&connection=online&sort=version",
    "/devices/camera-00042",
    "/devices/camera-00042?period=7d",
    "/releases",
    f"/releases/{MODEL}/{NEW}?compare={OLD}",
    "/rollouts",
    "/rollouts/2",
    "/rollouts/new",
    PREVIEW,
    "/alerts",
    "/audit?q=camera-09",
    "/settings",
)


def measure(url, token):
    with httpx.Client(base_url=url, trust_env=False, timeout=600) as browser:
        browser.post("/login", data={"token": token})
        sizes = {it: browser.get(it).raise_for_status().num_bytes_downloaded for it in PAGES}
        visits = {it: lambda it=it: browser.get(it).raise_for_status() for it in PAGES}
        print(f"{'Page':56}{'median':>8}{'p95, ms':>9}{'kB':>6}")
        missed = False
        for page, times in interleaved_times(visits, ROUNDS).items():
            median, p95 = np.percentile(times, [50, 95])
            missed |= p95 > MOST_MS or sizes[page] > 1000 * MOST_KB
            print(f"{page:56}{median:8.0f}{p95:9.0f}{sizes[page] / 1000:6.0f}")
        for name, page, headers in (
            (
                "The preview's forecast, which the page then fetches",
                PREVIEW,
                {"Edgefleet-Live": "1"},
            ),
            ("The CSV of every device", "/devices.csv", {}),
        ):
            reply = browser.get(page, headers=headers).raise_for_status()
            print(f"{name}: {reply.elapsed.total_seconds():.1f} s")
    return missed


def main():
    with tempfile.TemporaryDirectory() as folder:
        with closing(Site(Path(folder))) as site:
            large_fleet.fill(site, DEVICES)
        server = Daemon([*OPERATOR, "server", "--data", site.data], Path(folder) / "log").start()
        try:
            with closing(sqlite3.connect(site.data / "fleet.db", timeout=60)) as database, database:
                # A server that starts takes every device to be offline until it hears from it.
                database.execute("UPDATE device SET online_until = ?", [time.time() + 86_400])
                (rows,) = database.execute("SELECT count(*) FROM rollup").fetchone()
            print(f"{DEVICES:,} devices, {rows:,} rows of traffic")
            sys.exit(int(measure(server.url, site.token)))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
