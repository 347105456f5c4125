"""Real shortages of disk and of open files."""

import os
import resource
import shutil
from contextlib import contextmanager, suppress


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
