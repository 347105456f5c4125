"""Real shortages of disk and of open files, and a wrong clock."""

import os
import resource
import shutil
import struct
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def mounted(folder):
    """A file system of 16 MiB, or None without the right to mount."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        yield None
        return
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def clock_setter(folder):
    """Its `set_to(days)` sets, or moves, the clock of processes given the result as their env."""
    source, library = Path(__file__).with_name("wrong_clock.c"), folder / "wrong_clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    (shift := folder / "shift").touch()

    def set_to(days):
        seconds = 86_400 - time.time() if days == "1970" else days * 86_400
        with shift.open("r+b") as file:
            file.write(struct.pack("q", int(seconds)))
        return {"LD_PRELOAD": str(library), "WRONG_CLOCK": str(shift)}

    return set_to


def fill(disk, leaving=0):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while (free := shutil.disk_usage(disk).free) > leaving:
            file.write(bytes(max(4096, min(free - leaving, 2**20))))


def allow_many_files():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextmanager
def no_more_files(pid=0):
    """The process keeps the files that it has, and can open no other."""
    pid = pid or os.getpid()
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)
