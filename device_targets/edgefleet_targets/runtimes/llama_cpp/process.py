"""One llama-server process, which only this process can reach and which never outlives it."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from edgefleet_targets.runtimes.llama_cpp.programs import environment

SOCKET, TEMPLATE = "server.sock", "template.jinja"
KEPT_LINES = 20
# Asks Linux to kill it with its parent. A shutdown signals every process, and dying first would
# look like the model's fault, so it blocks those signals.
_LAUNCH = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


class ServerProcess:
    def __init__(self, command: Sequence[str], template: str) -> None:
        self.on_exit: Callable[[], None] = lambda: None
        self.errors: deque[str] | None = deque(maxlen=KEPT_LINES)  # Later ones may quote a prompt.
        self._folder = tempfile.TemporaryDirectory(prefix="edgefleet-")
        self._socket: int | None = None
        Path(self._folder.name, TEMPLATE).write_text(template, "utf-8")
        started: Future[subprocess.Popen[bytes]] = Future()
        self._short = os.open(self._folder.name, os.O_PATH)  # A socket's path has few bytes.
        folder = f"/proc/{os.getpid()}/fd/{self._short}"
        arguments = [*command, "--host", f"{folder}/{SOCKET}"]
        arguments += ["--chat-template-file", f"{folder}/{TEMPLATE}"]
        # Linux takes the thread that starts a process for its parent, so one lives as long as it.
        self._thread = threading.Thread(target=self._run, args=(arguments, started), daemon=True)
        self._thread.start()
        self._process = started.result()
        self.pid = self._process.pid

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return None if self._thread.is_alive() else self._process.returncode

    def connect(self) -> socket.socket:
        """Raises OSError until it listens."""
        if self._socket is None:
            self._socket = os.open(Path(self._folder.name, SOCKET), os.O_PATH)
        link = socket.socket(socket.AF_UNIX)
        try:
            link.connect(f"/proc/self/fd/{self._socket}")
        except BaseException:
            link.close()
            raise
        return link

    def hide(self) -> None:
        """Removes its files once it has loaded, so that a kill leaves none behind."""
        self.errors = None
        self._folder.cleanup()

    @cached_property
    def _handle(self) -> psutil.Process:
        return psutil.Process(self.pid)

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(self._handle.cpu_times()[:2])
        return 0.0

    def peak_memory(self) -> int:
        lines = Path(f"/proc/{self._process.pid}/status").read_text().splitlines()
        return next(int(it.split()[1]) * 1024 for it in lines if it.startswith("VmHWM"))

    def await_exit(self, seconds: float) -> None:
        self._thread.join(seconds)

    def stop(self) -> None:
        """Call it once."""
        self.on_exit = lambda: None
        self._process.kill()
        if threading.current_thread() is not self._thread:
            self._thread.join(5)
        self._folder.cleanup()
        for descriptor in filter(None, (self._short, self._socket)):
            os.close(descriptor)

    def _run(self, command: Sequence[str], started: "Future[subprocess.Popen[bytes]]") -> None:
        try:
            process = subprocess.Popen(
                [sys.executable, "-ISc", _LAUNCH, str(os.getpid()), *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd="/",
                env=environment(),
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with process:
            for line in process.stdout or ():
                if (errors := self.errors) is not None:
                    errors.append(line.decode(errors="replace").strip())
        self.on_exit()
