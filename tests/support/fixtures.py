import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.support.processes import AgentProcess
from tests.support.shortages import clock_setter, mounted
from tests.support.site import Site
from tests.support.swtpm import SoftwareTpm


@pytest.fixture
def open_site(request, tmp_path, require):
    with ExitStack() as stack:

        def start(broker="auto", name="site", passphrase=None, **stores):
            if broker == "mosquitto":
                require(
                    shutil.which("mosquitto") or Path("/usr/sbin/mosquitto").exists(), "Mosquitto"
                )
            (tmp_path / name).mkdir()
            if not stores and request.config.getoption("engines"):
                for engine in ("postgres", "s3"):
                    stores |= request.getfixturevalue(engine).new()
            return stack.enter_context(
                closing(Site(tmp_path / name, broker, passphrase=passphrase, **stores))
            )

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
        yield lambda daemon: (stack.callback(daemon.kill_family), daemon)[1]


@pytest.fixture
def agent_process(site, daemons):
    """An enrolled agent, named one, that is not yet started."""
    return daemons(AgentProcess(site.enrol("one").folder))


@pytest.fixture
def small_disk(tmp_path, require):
    """A file system of 16 MiB."""
    with mounted(tmp_path / "disk") as folder:
        yield require(folder, "the right to mount")


@pytest.fixture
def tpm(require):
    require(shutil.which("swtpm") and shutil.which("tpm2"), "swtpm and tpm2-tools")
    with closing(SoftwareTpm()) as started:
        yield started


@pytest.fixture
def wrong_clock(tmp_path):
    return clock_setter(tmp_path)
