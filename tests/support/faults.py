"""The faults of the mixed soak. Each lasts for its block, and is real unless it says otherwise."""

import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.releases import BLACK, MODEL, RED, picture
from tests.support.shortages import fill, no_more_files
from tests.support.waiting import eventually

OTHER = "other"  # A model that hangs on a black picture, and has no earlier release.
HOG = "held = b'x' * 200_000_000; print(flush=True); input()"
LARGE = picture("red", (300, 300))


def idle_connections(rig):
    with ExitStack() as leaked:
        for _ in range(1100):
            leaked.enter_context(rig.callers.connect())
        yield


def stalled_uploads(rig):
    model, count = rig.chance.choice([MODEL, OTHER]), rig.chance.randint(64, 100)
    with ExitStack() as stalled:
        for _ in range(count):
            stalled.enter_context(rig.callers.stall(model, sent=10))
        _await_reading(rig)  # A connection that is closed unread was never a request.
        yield
    rig.callers.note("bad_input", model, count)


def bad_input(rig):
    inputs = [rig.chance.choice([b"", RED[:50], rig.chance.randbytes(99)]) for _ in range(5)]
    with ThreadPoolExecutor(1) as pool:
        replies = pool.map(rig.callers.ask, inputs)
        yield
    rig.expect("a bad input", replies, {"bad_input", "unavailable"})


def overload(rig):
    with ThreadPoolExecutor(90) as pool:
        for _ in range(90):
            pool.submit(rig.ask, MODEL, "red", LARGE)
        yield


def hanging_input(rig):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(rig.callers.ask, BLACK, OTHER)
        yield
    rig.expect("a hanging input", [reply.result()], {"failed", "unavailable"})


def callers_leave(rig):
    """Their workers are stopped meanwhile, so no answer can cross a caller's leaving."""
    with _suspended(rig.agent.workers()):
        for _ in range(count := rig.chance.randint(1, 20)):
            rig.callers.send().close()
        _await_reading(rig)
    rig.callers.note("abandoned", count=count)
    yield


def worker_killed(rig):
    for worker in _some_worker(rig):
        with suppress(psutil.NoSuchProcess):
            worker.send_signal(rig.chance.choice([9, 9, 6]))
    yield


def worker_paused(rig):
    with _suspended(_some_worker(rig)):
        yield
        time.sleep(rig.chance.choice([0, 0, 0, 0, 0, 1.2]))  # Sometimes until it is late.


def agent_paused(rig):
    with _suspended(rig.agent.family()[: rig.chance.choice([1, None])]):
        yield


def no_files(rig):
    with no_more_files(rig.agent.process.pid):
        yield


def memory_hog(rig):
    """A real one, of a size that is safe. The soak then does the out-of-memory killer's work."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", HOG], **pipes) as hog:
        hog.stdout.readline()
        with suppress(OSError, ValueError, psutil.NoSuchProcess):
            max(rig.agent.workers(), key=_oom_score).kill()
        yield
        hog.kill()


def no_memory(rig):
    """A worker dies, and for a second those that follow cannot have the memory to load."""
    before, ended, starved = rig.agent.workers(), threading.Event(), set()
    limit = rig.chance.randrange(40, 260) * 2**20

    def starve():
        while not ended.wait(0.03):
            for worker in set(rig.agent.workers()) - {*before, *starved}:
                starved.add(worker)
                _limit_memory(worker, limit)

    (thread := threading.Thread(target=starve)).start()
    try:
        with suppress(psutil.NoSuchProcess, IndexError):
            rig.chance.choice(before).kill()
        yield
        time.sleep(1)
    finally:
        ended.set()
        thread.join()
        for worker in starved:
            _limit_memory(worker, resource.RLIM_INFINITY)


def disk_full(rig):
    fill(rig.disk)
    try:
        yield
    finally:
        (rig.disk / "filler").unlink()


def disk_read_only(rig):
    def remount(mode):  # It is refused while a file is open for writing.
        command = ["mount", "-o", f"remount,{mode}", rig.disk]
        return subprocess.run(command, capture_output=True).returncode == 0

    eventually(lambda: remount("ro"))
    try:
        yield
    finally:
        eventually(lambda: remount("rw"))


def clock_step(rig):
    rig.set_clock(rig.chance.choice(["1970", -400, -1, 0, 0.04, 730, 3650]))
    yield


def broker_restart(rig):
    rig.site.server.broker.restart()
    yield


def update(rig):
    version = rig.start_update()
    yield
    busy = ("fetching", "proving", "shadowing")
    rig.await_status(lambda it: it.get("wanted") == version and it["phase"] not in busy)


def withdrawal(rig):
    """Once the device has left the release, it must never answer with it again."""
    status = rig.status()
    if version := status.get("previous") and status["serving"]["version"]:
        rig.site.client.withdraw(f"{MODEL}:{version}")
    yield
    if version:
        rig.await_status(lambda it: version not in (it["serving"]["version"], *it.get("held", ())))
        rig.withdrawn |= {version}


def agent_killed(rig):
    rig.restart(rig.agent.kill)
    yield


def agent_stopped(rig):
    rig.restart(rig.agent.stop)
    yield


# Faults strike together, one from each of a few groups, in this order. The numbers are weights.
GROUPS = (
    {update: 2.5, withdrawal: 1},
    {clock_step: 12},
    {broker_restart: 2.5},
    {disk_full: 11, disk_read_only: 11},
    {idle_connections: 7, stalled_uploads: 8, bad_input: 8, overload: 4, hanging_input: 1},
    {
        worker_killed: 5,
        worker_paused: 9,
        agent_paused: 8,
        no_files: 5,
        memory_hog: 2,
        no_memory: 1,
    },
    {callers_leave: 5, agent_killed: 1.5, agent_stopped: 1},
)
# The last group comes only with these, because its callers could not know what was counted.
QUIET = (clock_step, broker_restart, disk_full, disk_read_only)


def draw(chance):
    """The faults of one round."""
    while True:
        faults = [
            chance.choices([*group, None], [*group.values(), 60 - sum(group.values())])[0]
            for group in GROUPS
        ]
        if last := faults[-1]:
            return [*(it for it in faults if it in QUIET), last]
        if any(faults):
            return list(filter(None, faults))


@contextmanager
def _suspended(processes):
    def each(act):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                act(process)

    each(psutil.Process.suspend)
    try:
        yield
    finally:
        each(psutil.Process.resume)


def _await_reading(rig):
    """Connections are read in the order in which they came."""
    for _ in range(3):
        rig.agent.http.get(f"{rig.agent.url}/v2/health/live", headers={"Connection": "close"})


def _some_worker(rig):
    workers = rig.agent.workers()
    return workers[(at := int(rig.chance.random() * len(workers))) : at + 1]


def _oom_score(process):
    return int(Path(f"/proc/{process.pid}/oom_score").read_text())


def _limit_memory(process, limit):
    with suppress(psutil.NoSuchProcess):
        process.rlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
