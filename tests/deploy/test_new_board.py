"""The pasted line and both units, on a Debian that has no compiler, pip, curl or index."""

import json
import re
import shutil
import sys
from contextlib import closing
from zipfile import ZipFile

import pytest

from tests.deploy.machine import Machine
from tests.support.checkout import PROJECT, copy_checkout
from tests.support.processes import call
from tests.support.releases import MODEL, RED, make_release
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

OPERATOR, AGENT = "/opt/edgefleet-server/bin/edgefleet", "/opt/edgefleet/bin/edgefleet-agent"
SET_UP_THE_SERVER = f"""
echo 127.0.0.1 fleet.test >>/etc/hosts
python3 -m venv --without-pip /opt/edgefleet-server
/opt/edgefleet-server/bin/python "$(echo /wheels/pip-*.whl)/pip" install --quiet --no-index \\
    --find-links /wheels 'edgefleet[server]'
useradd --system --user-group edgefleet-server
mkdir /etc/edgefleet
echo 'OPTIONS="--address fleet.test --enroll-port 443"' >/etc/edgefleet/server.env
mkdir -p /etc/credstore.encrypted
echo open sesame | systemd-creds encrypt - /etc/credstore.encrypted/edgefleet-passphrase
{OPERATOR} unit >/etc/systemd/system/edgefleet-server.service
systemctl enable --now edgefleet-server
{OPERATOR} login http://127.0.0.1:8400 --token-file /var/lib/edgefleet-server/admin-token
"""
ASK = f"""
import urllib.request
url = "http://127.0.0.1:8500/v1/models/{MODEL}/predict"
print(urllib.request.urlopen(url, {RED!r}, 60).read().decode())
"""


def rename_as_gpu_build(wheel, folder):
    """Stands in for NVIDIA's wheel, which has another name but the same files."""

    def renamed(text):
        return re.sub(r"(?m)^(Name: )?onnxruntime(?=-|$)", r"\g<0>_gpu", text)

    with ZipFile(wheel) as old, ZipFile(folder / renamed(wheel.name), "w") as new:
        for name in old.namelist():
            is_text = name.endswith(("/METADATA", "/RECORD"))
            data = old.read(name)
            new.writestr(renamed(name), renamed(data.decode()) if is_text else data)


@pytest.fixture
def board(tool, tmp_path):
    packages = "--include=systemd,systemd-sysv,udev,python3,mosquitto,sudo"
    call([tool("mmdebstrap"), "--variant=apt", packages, "bookworm", root := tmp_path / "root"])
    (root / "etc/hostname").write_text("board")
    pip, wheels = [sys.executable, "-m", "pip"], root / "wheels"
    build = [tool("uv"), "build", "--wheel", "--python=3.11", "--out-dir", wheels]
    call(build, copy_checkout(tmp_path / "source"))
    (own,) = wheels.glob("*.whl")
    download = [*pip, "download", "--only-binary=:all:", "--python-version=3.11", "--dest"]
    pins = f"--constraint={PROJECT}/constraints.txt"
    call(download, wheels, pins, f"{own}[server,onnxruntime,camera]", "pip")
    call(download, root / "jetson", "numpy<2")
    rename_as_gpu_build(next(wheels.glob("onnxruntime-*")), root / "jetson")
    with closing(Machine(tool, root)) as machine:
        machine.boot()
        yield machine
    shutil.rmtree(root)


def test_from_one_line_through_a_reboot_a_hang_and_updates_to_uninstalling(board):
    def operator(command):
        return json.loads(board.shell(f"{OPERATOR} {command} --json"))

    def unit(key):
        return board.shell(f"systemctl show --value --property={key} edgefleet-agent")

    def roll_out(version):
        make_release(board.path("/root"), version)
        operator(f"release publish /root/{MODEL}-{version}")
        plan = "--waves 100% --soak 0s --min-samples 0 --wait --yes"
        assert operator(f"rollout start {MODEL}:{version} {plan}")["state"] == "completed"

    def serves():
        answer = json.loads(board.shell("python3 -", input=ASK))
        assert answer["predictions"][0]["label"] == "red"
        return answer["version"]

    board.shell("for it in gcc cc pip pip3 curl; do ! command -v $it || exit 1; done")
    board.shell(SET_UP_THE_SERVER)
    operator("wheel add /wheels")
    line = board.shell(f"{OPERATOR} token create --installer")
    board.path("/etc/edgefleet/agent.toml").write_text('[labels]\nstate = "CA"\n')
    board.shell("useradd pi; echo 'pi ALL=NOPASSWD: ALL' >/etc/sudoers.d/pi")
    said = board.shell("runuser -u pi -- sh -s", input=line)
    assert "Enrolled as board." in said
    assert "A tiny model ran on cpu, with onnxruntime" in said
    assert "index" not in said
    groups = set(board.shell("id -Gn edgefleet").split())
    assert groups == {"edgefleet", "tss", "audio", "video", "render"}
    roll_out("1")

    (code,) = board.root.glob("opt/edgefleet/lib/*/site-packages/edgefleet_agent/cli.py")
    before = (unit("MainPID"), code.stat().st_mtime_ns, "1")
    assert "enrolled already, as board" in board.shell(line)
    assert (unit("MainPID"), code.stat().st_mtime_ns, serves()) == before

    assert "running, connected" in board.shell("/usr/local/bin/edgefleet-agent status")
    assert "with sudo" in board.shell(f"runuser -u pi -- {AGENT} doctor", status=2)

    (own,) = board.root.glob("wheels/edgefleet-*.whl")  # Built again, under the same version.
    with ZipFile(own, "a") as archive:
        archive.writestr("edgefleet_agent/mended.py", "")
    operator(f"wheel add /wheels/{own.name}")
    board.shell(line)
    assert (unit("MainPID") == before[0], serves()) == (False, "1")

    board.shell("mkdir /etc/systemd/system/edgefleet-agent.service.d")
    sooner = "/etc/systemd/system/edgefleet-agent.service.d/sooner.conf"
    board.path(sooner).write_text("[Service]\nWatchdogSec=20\n")
    board.reboot()
    assert (board.shell("systemctl --failed --no-legend"), serves()) == ("", "1")

    board.shell(f"kill -STOP {unit('MainPID')}")
    eventually(lambda: (unit("NRestarts"), unit("SubState")) == ("1", "running"), 240)
    assert "Watchdog timeout" in board.shell("journalctl --unit edgefleet-agent")
    roll_out("2")
    assert serves() == "2"

    board.shell("mknod -m 600 /dev/ethosu0 c 1 3")  # An NPU, whose node is for root alone.
    closed = "Only root may open /dev/ethosu0"
    eventually(lambda: closed in str(operator("device show board")["checks"]), 120)
    assert unit("NRestarts") == "1"
    board.shell("systemctl stop edgefleet-agent")
    assert closed in board.shell(f"{AGENT} doctor", status=1)  # Root asks as the service's user.
    board.shell("rm /dev/ethosu0")

    (jetpack := board.path("/etc/nv_tegra_release")).write_text("# R36 (release), REVISION: 4.3")
    operator("wheel add /jetson")
    assert "has no tensorrt provider. Install NVIDIA's" in board.shell(line, status=1)
    packages = board.shell("/opt/edgefleet/bin/pip freeze")
    assert re.findall(r"(?m)^onnxruntime\w*|^numpy==\d", packages) == [
        "numpy==1",
        "onnxruntime_gpu",
    ]
    assert serves() == "2"
    jetpack.unlink()

    board.shell("python3 /opt/edgefleet/installer.py --uninstall")
    assert not board.path("/opt/edgefleet").exists()
    assert "enrolled already" in board.shell(line)
    assert serves() == "2"

    operator("device revoke board --yes")
    assert "This board was revoked" in board.shell(line, status=1)
    board.shell(f"{line} --purge")
    assert not board.path("/usr/local/bin/edgefleet-agent").is_symlink()
    assert [it.name for it in board.path("/etc/edgefleet").iterdir()] == ["server.env"]
    assert not [*board.root.glob("var/*/edgefleet-agent"), *board.root.glob("etc/udev/rules.d/*")]
    assert "used up" in board.shell(line, status=1)

    board.shell(board.shell(f"{OPERATOR} token create --installer") + " --image")
    assert unit("SubState") == "dead"
    board.reboot()
    eventually(lambda: [it["online"] for it in operator("device list")] == [True])
