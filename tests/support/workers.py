"""The worker's real code in a thread, for tests that start hundreds and kill none."""

import socket
import threading
from contextlib import suppress

from edgefleet_agent.serving.worker import ProcessWorker
from edgefleet_agent.serving.worker_main import serve


class ThreadWorker(ProcessWorker):
    def _spawn(self, link):
        return _Thread(link.dup(), self._link)

    def _set_oom_score(self, score):
        pass

    def _measure(self):
        self._memory = 1, 0


class _Thread:
    """As much of Popen as a worker's handle uses."""

    stdin = None

    def __init__(self, link, other_end):
        self._other_end = other_end
        self._thread = threading.Thread(target=self._run, args=(link,), daemon=True)
        self._thread.start()

    def _run(self, link):
        with link, suppress(EOFError, OSError):
            serve(link)

    def poll(self):
        return None if self._thread.is_alive() else 0

    def kill(self):
        with suppress(OSError):
            self._other_end.shutdown(socket.SHUT_RDWR)

    def wait(self, seconds=None):
        self._thread.join(seconds)
