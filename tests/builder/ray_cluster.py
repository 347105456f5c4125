"""Real Ray nodes, in a network of their own because Ray listens on every interface.

Each node has its own disk: an empty file system hides the test's folders from it.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.builder.environments import new_cache
from tests.support.waiting import eventually

HEAD = "10.77.0.1"
NETWORK = f"""
ip link set lo up && ip address add {HEAD}/24 dev lo && ip route add default dev lo src {HEAD}
echo $? && exec sleep infinity
"""
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0123456789abcdef" * 4}
ENVIRONMENT = TOKEN | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
}


class RayCluster:
    def __init__(self, hidden):
        self._hidden, self._nodes = hidden, {}
        self._scratch = tempfile.TemporaryDirectory()  # A short path, for its sockets.
        self._network = subprocess.Popen(["unshare", "-n", "sh", "-c", NETWORK], stdout=-1)
        self.is_isolated = self._network.stdout.readline() == b"0\n"
        self.inside = ["nsenter", f"--net=/proc/{self._network.pid}/ns/net"]

    def start_head(self):
        options = "--head --include-dashboard=false --ray-client-server-port=10001 --num-cpus=1"
        self._start("head", *options.split(), f"--temp-dir={self._scratch.name}/ray")

    def start_worker(self, name, labels):
        self._start(name, f"--address={HEAD}:6379", "--num-cpus=1", f"--labels={labels}")

    def processes(self, name):
        with suppress(psutil.NoSuchProcess):
            return [node := psutil.Process(self._nodes[name].pid), *node.children(recursive=True)]
        return []

    def is_building(self, name, target):
        for process in self.processes(name):
            with suppress(psutil.Error):
                if process.cmdline()[:1] == [f"ray::{target}"]:
                    return True
        return False

    def kill(self, name):
        for process in self.processes(name):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._nodes.pop(name).wait()

    def close(self):
        for name in list(self._nodes):
            self.kill(name)
        self._network.kill()
        self._network.communicate()
        self._scratch.cleanup()

    def _start(self, name, *options):
        (folder := Path(self._scratch.name, name)).mkdir()
        disk = ["unshare", "-m", "-u", "sh", "-c"]
        disk += ['hostname "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"', "sh"]
        ray = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
        ray += [f"--node-ip-address={HEAD}", "--object-store-memory=300000000"]
        own = {"EDGEFLEET_CACHE": new_cache(folder), "PYTHONUNBUFFERED": "1"}
        with (log := folder / "log").open("w") as output:
            self._nodes[name] = node = subprocess.Popen(
                [*self.inside, *disk, name, self._hidden, *ray, *options],
                env=os.environ | ENVIRONMENT | own,
                cwd="/",
                stdout=output,
                stderr=output,
            )
        eventually(lambda: "runtime started" in log.read_text() or node.poll() is not None, 120)
        assert node.poll() is None, log.read_text()
