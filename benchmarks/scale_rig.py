"""A server, its Mosquitto, its database and a simulated fleet as processes, and gauges on each."""

import re
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from sqlalchemy import text

from edgefleet import Client
from edgefleet_server.store.database import Database, locate
from tests.support.processes import OPERATOR, Daemon
from tests.support.releases import MODEL, make_release
from tests.support.simulation import Simulation

PORTS = ["--port", 0, "--enroll-port", 0, "--mqtt-port", 0]


class Rig:
    def __init__(self, stack, folder, devices, postgres=None):
        self.folder, self.devices, self._postgres = folder, devices, postgres
        data, url = folder / "server", postgres.new()["database"] if postgres else "sqlite"
        command = [*OPERATOR, "server", "--data", data, "--broker", "mosquitto", "--database", url]
        self.server = Daemon(command, folder / "server.log")
        stack.callback(self.server.kill)
        self.server.start(*PORTS)
        self._token = (data / "admin-token").read_text().strip()
        self.client = stack.enter_context(Client(self.server.url, self._token))
        self.database = Database(locate(data, url))
        stack.callback(self.database.close)
        token = self.client.create_token(uses=devices)["token"]
        # In memory, because real devices do not share the server's disk.
        scratch = tempfile.TemporaryDirectory(dir="/dev/shm", ignore_cleanup_errors=True)
        state = Path(stack.enter_context(scratch))
        self.simulation = Simulation(state / "devices", token, devices)
        stack.callback(self.simulation.kill)

    def ask(self, query, **values):
        with self.database.read() as session:
            return session.scalar(text(query), values)

    def seconds_until(self, count, query, since, most=900, **values):
        while self.ask(query, **values) < count:
            assert time.time() - since < most, f"{query} gives {self.ask(query, **values)}"
            time.sleep(0.5)
        return time.time() - since

    def seconds_until_all_speak(self, since):
        query = "SELECT count(*) FROM device WHERE last_seen > :moment AND online_until > :moment"
        return self.seconds_until(self.devices, query, since, moment=since)

    def publish(self, version, **options):
        self.client.publish(make_release(self.folder, version, **options))

    def start_rollout(self, version, **plan):
        plan |= {"soak_seconds": 0, "min_samples": 0}
        return self.client.start_rollout(f"{MODEL}:{version}", **plan)["id"]

    @property
    def broker(self):
        return next(it for it in self.server.family() if it.name() == "mosquitto")

    def cpu_seconds(self):
        parts = {"server": self.server.family()[:1], "broker": [self.broker]}
        parts |= {"database": self._postgres_processes(), "simulator": self.simulation.family()}
        return {name: _total(it, lambda p: sum(p.cpu_times()[:4])) for name, it in parts.items()}

    def megabytes(self):
        """The server's is the most that it has ever had resident."""
        status = Path(f"/proc/{self.server.process.pid}/status").read_text()
        return {
            "server": int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6,
            "broker": self.broker.memory_info().rss / 1e6,
            "database": _total(self._postgres_processes(), lambda p: p.memory_full_info().pss)
            / 1e6,
        }

    def database_megabytes(self):
        if self._postgres:
            return self.ask("SELECT pg_database_size(current_database())") / 1e6
        return sum(it.stat().st_size for it in self.folder.glob("server/fleet.db*")) / 1e6

    def bytes_a_row(self, tables):
        """On PostgreSQL, with indexes and the room that updates leave."""
        query = "SELECT pg_total_relation_size('{0}') / count(*) FROM {0}"
        return {it: self.ask(query.format(it)) for it in tables if self._postgres}

    @contextmanager
    def operator(self, paths):
        """Asks for each path in turn, ten times a second. Gives the milliseconds of each."""
        times, stop = [], threading.Event()
        headers = {"Authorization": f"Bearer {self._token}"}

        def browse():
            with httpx.Client(headers=headers, trust_env=False, timeout=120) as http:
                while not stop.wait(0.1):
                    reply = http.get(f"{self.server.url}/api/v1/{paths[len(times) % len(paths)]}")
                    failed = reply.status_code != 200
                    times.append(1e9 if failed else 1000 * reply.elapsed.total_seconds())

        (thread := threading.Thread(target=browse)).start()
        try:
            yield times
        finally:
            stop.set()
            thread.join()

    def _postgres_processes(self):
        if not self._postgres:
            return []
        return [parent := psutil.Process(self._postgres.pid), *parent.children()]


def report(figures, targets):
    """Prints each figure as it comes, and exits with 1 if any is not under its target."""
    missed = False
    for name, figure in figures:
        verdict = ""
        if target := targets.get(name):
            missed |= figure >= target
            verdict = f"  target {target}: {'met' if figure < target else 'MISSED'}"
        print(f"  {name:36}{figure:10,.2f}{verdict}", flush=True)
    sys.exit(int(missed))


def _total(processes, measure):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total
