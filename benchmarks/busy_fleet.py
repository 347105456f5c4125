"""`python -m benchmarks.busy_fleet [DEVICES [CONNECTED]]`: a rollback while all else goes on.

The connected devices are light ones, on Mosquitto. The others are copies of one's rows, offline.
The write lock is watched from outside the server, in PostgreSQL's own table of locks.
"""

import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from sqlalchemy import MetaData, text

from benchmarks.scale_rig import Rig, report
from edgefleet.simulator.light import models
from edgefleet_server.store.postgres import WRITERS_LOCK
from tests.support.engines import Postgres, postgres_programs
from tests.support.releases import MODEL
from tests.support.waiting import eventually

OLD, NEW, OTHER = "1.0.0", "1.1.0", "shapes"
QUICK = {"waves": ["100%"], "soak_seconds": 0, "min_samples": 0}
COPIED = ("device", "member", "intent", "standing", "permit", "rollup", "usage")
TARGETS = {"longest write, s": 1, "rollback at the last device, s": 5, "server, peak MB": 1000}
HOLDERS = f"""
    SELECT virtualtransaction, query FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND objid = {WRITERS_LOCK % 2**32}"""


def seed(rig, devices):
    """Returns the rollout of the new release, which every device then serves."""
    rig.simulation.begin(seconds=7200)
    rig.seconds_until_all_speak(time.time())
    for version in (OLD, NEW):
        rig.publish(version)
        rollout = rig.start_rollout(version, waves=["100%"])
        rig.client.wait_for_rollout(rollout)
    rig.publish(OLD, name=OTHER)
    one = rig.ask("SELECT device FROM rollup LIMIT 1") or rig.ask("SELECT min(id) FROM device")
    own = dict.fromkeys(("id", "device", "public_key"), "left(md5(n::text), 16)")
    own |= {"name": "'seeded-' || n", "online_until": "0"}
    with rig.database.engine.execution_options(writes=True).begin() as db:
        (schema := MetaData()).reflect(db)
        for name in COPIED:
            columns = schema.tables[name].columns.keys()
            values = ", ".join(own.get(it, f'"{it}"') for it in columns)
            copy = f"INSERT INTO {name} SELECT {values} FROM {name}, generate_series(1, :more) n"
            key = "id" if name == "device" else "device"
            db.execute(
                text(f"{copy} WHERE {key} = :one"), {"more": devices - rig.devices, "one": one}
            )
        db.exec_driver_sql("ANALYZE")
    return rollout


@contextmanager
def watching_the_lock(rig):
    """Gives, for each write that was seen, when it was first and last seen, and a statement."""
    seen, stop = {}, threading.Event()

    def watch():
        with rig.database.engine.connect() as db:
            while not stop.wait(0.025):
                for transaction, query in db.exec_driver_sql(HOLDERS):
                    seen.setdefault(transaction, [time.time(), 0, ""])[1:] = time.time(), query
                db.rollback()

    (thread := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


def timed(call, *arguments, **more):
    start = time.time()
    call(*arguments, **more)
    return start, time.time()


def roll_back_in_the_crowd(rig, devices, rollout):
    rig.seconds_until_all_speak(time.time())
    table = rig.folder / "devices.csv"
    rows = (f"seeded-{n},s{n % 50},{n % 7}\n" for n in range(1, devices + 1))
    table.write_text("name,site,line\n" + "".join(rows))
    wave = "SELECT count(*) FROM intent WHERE model = :model"
    with ThreadPoolExecutor() as pool:
        started = pool.submit(timed, rig.client.start_rollout, f"{OTHER}:{OLD}", **QUICK)
        rig.seconds_until(2 * rig.devices, wave, time.time(), model=OTHER)
        imported = pool.submit(timed, rig.client.import_labels, table)
        rig.seconds_until(1, "SELECT count(*) FROM device WHERE labels LIKE '%site%'", time.time())
        reported = pool.submit(timed, rig.client.report)
        time.sleep(1)
        start = time.time()
        pool.submit(rig.client.steer_rollout, rollout, "rollback")
        time.sleep(10)  # Looking sooner would take the processor from them.
        saved = list(rig.simulation.folder.glob(f"*/{models.FILE}"))
        eventually(lambda: time.sleep(2) or all(map(_is_back, saved)), 600)
        delays = [it.stat().st_mtime - start for it in saved]
        yield "rollback at the first device, s", min(delays)
        yield "rollback at the median device, s", np.median(delays)
        yield "rollback at the last device, s", max(delays)
        busy = [it.result()[1] > start + max(delays) for it in (imported, reported)]
    assert rig.ask("SELECT count(*) FROM intent WHERE model = :it", it=OTHER) > rig.devices
    yield "import and report still running", sum(busy)
    for name, job in (("start of the wave", started), ("import", imported), ("report", reported)):
        yield f"{name}, s", job.result()[1] - job.result()[0]
    eventually(lambda: time.sleep(2) or not rig.ask("SELECT count(*) FROM sweep"), 3600)
    yield "every device has its orders, s", time.time() - start
    assert (
        rig.ask("SELECT count(*) FROM standing WHERE model = :m AND wanted = :v", m=MODEL, v=OLD)
        == devices
    )


def _is_back(file):
    return json.loads(file.read_bytes())["models"][MODEL]["serving"]["version"] == OLD


def measure(devices, connected):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rig = Rig(stack, folder, connected, stack.enter_context(Postgres(postgres_programs())))
        rollout = seed(rig, devices)
        with watching_the_lock(rig) as writes:
            yield from roll_back_in_the_crowd(rig, devices, rollout)
        longest = sorted(writes.values(), key=lambda it: it[0] - it[1])[:3]
        yield "writes seen", len(writes)
        yield "longest write, s", longest[0][1] - longest[0][0]
        yield "server, peak MB", rig.megabytes()["server"]
        for first, last, query in longest:
            print(f"  {last - first:.2f} s, ending in: {' '.join(query.split())[:70]}")
        assert "Traceback" not in rig.server.log, rig.server.log


def main(devices=100_000, connected=1000):
    report(measure(int(devices), int(connected)), TARGETS)


if __name__ == "__main__":
    main(*sys.argv[1:])
