"""Runs a root's command as an engine would: unprivileged, read-only, as process 1 of its own host.

The hosts are network namespaces on a bridge, in a further one that plays the operator's machine.
"""

import signal
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import psutil

from tests.deploy.roots import Root
from tests.support.processes import call
from tests.support.waiting import eventually

_SUBNET = "10.88.0"


class Network:
    def __init__(self, folder, tool):
        self.folder, self.tool, self.stack = folder, tool, ExitStack()
        self.hosts_file = folder / "hosts"
        self.hosts_file.write_text("127.0.0.1 localhost\n")
        self._count = 0
        self.machine = self._namespace()
        self.machine.ip(
            "link add hub up type bridge", f"addr add {self.machine.address}/24 dev hub"
        )

    def new_host(self):
        host, link = self._namespace(), f"link{self._count}"
        self.machine.ip(f"link add {link} up master hub type veth peer eth0 netns {host.pid}")
        host.ip(f"addr add {host.address}/24 dev eth0", "link set eth0 up")
        return host

    def name(self, host, name):
        with self.hosts_file.open("a") as file:
            file.write(f"{host.address} {name}\n")

    def publish(self, port, host, target, bind="0.0.0.0"):
        listen = f"TCP-LISTEN:{port},bind={bind},fork,reuseaddr"
        self.spawn(
            [*self.machine.enter, self.tool("socat"), listen, f"TCP:{host.address}:{target}"]
        )

    def spawn(self, command, **options):
        process = self.stack.enter_context(subprocess.Popen(list(map(str, command)), **options))
        self.stack.callback(_kill_with_children, process)
        return process

    def close(self):
        self.stack.close()

    def _namespace(self):
        script = "ip link set lo up && echo ready && exec sleep infinity"
        holder = self.spawn(["unshare", "--net", "sh", "-c", script], stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"ready\n"
        self._count += 1
        return Host(self, holder.pid, f"{_SUBNET}.{self._count}")


@dataclass
class Host:
    network: Network
    pid: int
    address: str

    @property
    def enter(self):
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def ip(self, *commands):
        call([*self.enter, "ip", "-batch", "-"], input="\n".join(commands))


@dataclass
class Container:
    root: Root
    host: Host | None  # Without one it has this machine's own network, and its registries.
    arguments: list | None = None
    entrypoint: list | None = None
    user: str = ""
    group: int | None = None  # A further one.
    env: dict = field(default_factory=dict)
    writable: dict = field(default_factory=dict)  # Places, and the folders that are put there.
    read_only: dict = field(default_factory=dict)
    scratch: tuple = ("/tmp",)

    def run(self, *arguments, **options):
        """As `docker run` with these arguments."""
        return call(self._command([*self._entrypoint, *arguments]), **options).stdout

    def succeeds(self, command):
        return subprocess.run(self._command(command), capture_output=True).returncode == 0

    def start(self):
        usual = [] if self.entrypoint else self.root.config["Cmd"]
        command = self._command([*self._entrypoint, *(self.arguments or usual)])
        self._log = self.host.network.folder / f"{id(self)}.log"
        with self._log.open("a") as log:
            self.process = self.host.network.spawn(command, stdout=log, stderr=log)
        return self

    def await_health(self, check=None):
        """By the image's own check, unless another is given."""

        def is_healthy():
            assert self.process.poll() is None, self.log
            return check() if check else self.succeeds(self.root.config["Healthcheck"]["Test"][1:])

        eventually(is_healthy, 180)
        return self

    def stop(self):
        (first,) = psutil.Process(self.process.pid).children()
        first.send_signal(getattr(signal, self.root.config.get("StopSignal", "SIGTERM")))
        assert self.process.wait(30) == 0, self.log
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self._log.read_text()

    @property
    def _entrypoint(self):
        return self.entrypoint or self.root.config["Entrypoint"]

    def _command(self, command):
        user, group = (self.user or self.root.config["User"]).split(":")
        assert int(user) != 0
        jail = ["bwrap", "--unshare-pid", "--as-pid-1", "--unshare-ipc"]
        jail += ["--clearenv", "--ro-bind", self.root.path, "/", "--dev", "/dev", "--proc", "/proc"]
        jail += [*self._mounts(), "--chdir", self.root.config["WorkingDir"] or "/"]
        usual = dict(it.split("=", 1) for it in self.root.config["Env"])
        for name, value in ({"HOME": "/data"} | usual | self.env).items():
            jail += ["--setenv", name, value]
        jail += [
            "setpriv",
            f"--reuid={user}",
            f"--regid={group}",
            f"--groups={self.group or group}",
        ]
        jail += ["--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
        return [*(self.host.enter if self.host else []), *map(str, [*jail, *command])]

    def _mounts(self):
        for place in (*self.scratch, "/dev/shm", *self.writable, *self.read_only):
            (self.root.path / self._resolved(place)).mkdir(parents=True, exist_ok=True)
        for place in {*self.scratch, "/dev/shm"}:
            yield from ("--perms", "1777", "--tmpfs", f"/{self._resolved(place)}")
        for option, mounts in (("--bind", self.writable), ("--ro-bind", self.read_only)):
            for place, folder in mounts.items():
                yield from (option, folder, place)
        hosts = self.host.network.hosts_file if self.host else "/etc/hosts"
        names = {"etc/hosts": hosts, "etc/resolv.conf": "/etc/resolv.conf"}
        for place, file in names.items():
            (self.root.path / place).touch()
            yield from ("--ro-bind", file, f"/{place}")

    @staticmethod
    def _resolved(place):
        """Debian's /var/run is a link to /run, which from out here would be this machine's."""
        return place.replace("/var/run/", "/run/").lstrip("/")


def _kill_with_children(process):
    """Bubblewrap gives up the right to signal another user, so its child would outlive it."""
    if process.poll() is None:
        for child in psutil.Process(process.pid).children():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
