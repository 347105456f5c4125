"""A TPM in software, which a test can stop, slow down and clear."""

import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.waiting import eventually


class SoftwareTpm:
    def __init__(self, state=None):
        """`state` is a copy of an earlier one's."""
        self._folder = tempfile.TemporaryDirectory(prefix="swtpm-")  # A socket's path is short.
        self.state = Path(self._folder.name, "state")
        shutil.copytree(state, self.state) if state else self.state.mkdir()
        self._socket = Path(self._folder.name, "socket")
        self.address = f"swtpm:path={self._socket}"
        self.env = {"TPM2TOOLS_TCTI": self.address}
        self.start()

    def start(self):
        self._process = subprocess.Popen(
            [
                *("swtpm", "socket", "--tpm2", "--flags", "not-need-init,startup-clear"),
                *("--tpmstate", f"dir={self.state}"),
                *("--server", f"type=unixio,path={self._socket}"),
                *("--ctrl", f"type=unixio,path={self._socket}.ctrl"),
            ],
            stderr=subprocess.DEVNULL,
        )
        eventually(lambda: self.run("getrandom", "1").returncode == 0)

    def run(self, *words):
        return subprocess.run(["tpm2", *words, "-T", self.address], capture_output=True)

    def cut_power(self):
        self._process.kill()
        self._process.wait()

    def clear(self):
        self.run("clear").check_returncode()

    @contextmanager
    def stalled(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def close(self):
        self.cut_power()
        self._folder.cleanup()


def holding(folder, *secrets):
    """The names of the files in which a thief would find any of those bytes."""
    found = {it: it.read_bytes() for it in folder.rglob("*") if it.is_file()}
    return sorted(it.name for it, data in found.items() if any(s in data for s in secrets))
