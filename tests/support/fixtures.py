import shutil
import struct
import subprocess
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.support.processes import AgentProcess
from tests.support.site import Site


@pytest.fixture
def open_site(request, tmp_path, require):
    with ExitStack() as stack:

        def start(broker="auto", name="site", **stores):
            if broker == "mosquitto":
                require(
                    shutil.which("mosquitto") or Path("/usr/sbin/mosquitto").exists(), "Mosquitto"
                )
            (tmp_path / name).mkdir()
            if not stores and request.config.getoption("engines"):
                for engine in ("postgres", "s3"):
                    stores |= request.getfixturevalue(engine).new()
            return stack.enter_context(closing(Site(tmp_path / name, broker, **stores)))

        yield start


@pytest.fixture
def site(open_site):
    return open_site()


@pytest.fixture(params=["mosquitto", "embedded"])
def site_on_each_broker(request, open_site):
    return open_site(request.param)


@pytest.fixture
def daemons():
    """`daemons(daemon)` makes sure that it ends with the test."""
    with ExitStack() as stack:
        yield lambda daemon: (stack.callback(daemon.kill), daemon)[1]


@pytest.fixture
def agent_process(site, daemons):
    """An enrolled agent, named one, that is not yet started."""
    return daemons(AgentProcess(site.enrol("one").folder))


@pytest.fixture
def small_disk(tmp_path, require):
    """A file system of 16 MiB."""
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder]
    require(subprocess.run(mount, capture_output=True).returncode == 0, "the right to mount")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def wrong_clock(tmp_path):
    """`wrong_clock(days)` sets, or moves, the clock of processes given the result as their env."""
    source, library = Path(__file__).with_name("wrong_clock.c"), tmp_path / "wrong_clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    (shift := tmp_path / "shift").touch()

    def set_to(days):
        seconds = 86_400 - time.time() if days == "1970" else days * 86_400
        with shift.open("r+b") as file:
            file.write(struct.pack("q", int(seconds)))
        return {"LD_PRELOAD": str(library), "WRONG_CLOCK": str(shift)}

    return set_to
