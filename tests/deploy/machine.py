"""A minimal Debian that boots systemd under systemd-nspawn, cut off from every network."""

import os
import subprocess
from pathlib import Path

import psutil

from tests.support.processes import call
from tests.support.waiting import eventually

_REBOOTED = 133  # How systemd-nspawn ends when its machine asks for that.
_PATH = "PATH=/usr/sbin:/usr/bin:/sbin:/bin"


class Machine:
    def __init__(self, tool, root):
        self.root, self._nspawn, self._process = root, tool("systemd-nspawn"), None
        hierarchies = (Path("/sys/fs/cgroup", it) for it in ("", "systemd", "unified"))
        self._groups = [
            it / f"edgefleet-test-{os.getpid()}"
            for it in hierarchies
            if (it / "cgroup.procs").exists()
        ]

    def boot(self):
        for group in self._groups:
            group.mkdir()
        join = "".join(f"echo $$ >{it}/cgroup.procs; " for it in self._groups)
        command = [self._nspawn, "--boot", "--directory", self.root, "--machine=board", "--quiet"]
        command += ["--register=no", "--keep-unit", "--private-network", "--console=pipe"]
        command += ["--link-journal=no", "--resolv-conf=off", "--timezone=off"]
        with self.root.with_suffix(".log").open("ab") as log:
            self._process = subprocess.Popen(
                ["sh", "-ec", f'{join}exec "$@"', "sh", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._init = eventually(self._find_init)
        eventually(
            lambda: self.shell("systemctl is-system-running || :") in ("running", "degraded"), 300
        )

    def reboot(self):
        self.shell("systemctl --no-block reboot")
        assert self._process.wait(120) == _REBOOTED
        self.close()
        self.boot()

    def shell(self, script, status=0, **options):
        """Runs it inside, as root, and returns its output."""
        enter = ["nsenter", "--all", f"--target={self._init}", "/usr/bin/env", "-i", _PATH]
        done = call([*enter, "HOME=/root", "bash", "-ec", script], status=status, **options)
        return (done.stdout + done.stderr * bool(status)).strip()

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def close(self):
        if self._process and self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children():
                child.kill()  # With process 1 go all the others.
            self._process.wait(60)
        for group in filter(Path.exists, self._groups):
            for folder, _, _ in os.walk(group, topdown=False):
                Path(folder).rmdir()

    def _find_init(self):
        assert self._process.poll() is None, self.root.with_suffix(".log").read_text()
        children = psutil.Process(self._process.pid).children()
        return next((it.pid for it in children if _is_systemd(it)), None)


def _is_systemd(process):
    try:
        return process.name() == "systemd"
    except psutil.NoSuchProcess:
        return False
