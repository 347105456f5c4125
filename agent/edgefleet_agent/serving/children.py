"""Starts a child process that talks over a socket, and lives no longer than the agent."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO


def spawn(
    module: str, link: socket.socket, python: str | None = None, errors: IO[bytes] | None = None
) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [python or sys.executable, "-m", module, str(link.fileno())],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=errors,
        pass_fds=[link.fileno()],
        cwd="/",  # So that no module in the caller's folder can shadow ours.
        env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
    )


def run_as_child(serve: Callable[[socket.socket], None]) -> None:
    # Standard input is a pipe that the agent never writes to. Its closing raises SIGIO, which
    # kills, even in the middle of a native call such as a long engine build.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
    # A shutdown signals every process. Dying first would look like the model's fault.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
