"""What the server hands a new board. The script itself runs only in a container, in a long test."""

import ast
import json
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import httpx
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from edgefleet.client import Client
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.enrolment import parse_join_token
from edgefleet_ota.tls import client_context
from edgefleet_server.installer import command, script
from edgefleet_server.installer.board import packages
from edgefleet_server.installer.board.runtimes import (
    Plan,
    board_kind,
    choose_proprietary,
    choose_runtime,
)
from edgefleet_server.maintenance import backup
from edgefleet_server.settings import Settings
from tests.support.browser import NARROW, barriers, dialog, press
from tests.support.processes import OPERATOR, call

AGENT_WHEEL = "edgefleet-1.9-cp311-cp311-manylinux2014_aarch64.whl"


def wheel(folder, file):
    name, version, tag = file.removesuffix(".whl").split("-", 2)
    folder.mkdir(exist_ok=True)
    with ZipFile(folder / file, "w") as archive:
        archive.writestr(
            f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}"
        )
        archive.writestr(f"{name}-{version}.dist-info/WHEEL", f"Tag: {tag}")
    return folder / file


def test_a_board_with_a_token_gets_the_wheels_that_fit_it(site, tmp_path):
    fitting = [AGENT_WHEEL, AGENT_WHEEL.replace("1.9", "1.10+a"), "pip-25-py3-none-any.whl"]
    for file in (
        *fitting,
        AGENT_WHEEL.replace("aarch64", "x86_64"),
        AGENT_WHEEL.replace("11", "10"),
    ):
        wheel(tmp_path / "wheels", file)
    assert site.client.create_token()["installer"] is None
    assert len(site.client.add_wheels(tmp_path / "wheels")) == len(site.client.wheels()) == 5
    made = site.client.create_token()
    token = parse_join_token(made["token"])

    def get(path, secret=token.secret):
        tls, headers = (
            client_context(site.server.tls.authority.read_text()),
            {"Authorization": f"Bearer {secret}"},
        )
        url = f"{token.url}{command.PATH}/{path}"
        return httpx.get(url, headers=headers, verify=tls, trust_env=False)

    listing, one = "wheels?python=cp311&architecture=aarch64", f"wheels/{AGENT_WHEEL}"
    assert [it["file"] for it in get(listing).json()["wheels"]] == fitting
    site.enrol("one", token=made["token"])
    assert get(listing).json()["can_enrol"] is False  # Its line can still be repeated.
    assert get(one).content == (tmp_path / one).read_bytes()
    assert get("wheels/..%2Fadmin-token").status_code == 404
    assert [get(it, "wrong").status_code for it in (listing, one)] == [403, 403]
    device = site.client.device("one")["id"]
    assert [get(f"devices/{it}").json() for it in (device, "one")] == ["enrolled", "unknown"]
    site.client.revoke_device("one")
    assert get(f"devices/{device}").json() == "revoked"
    assert get(f"devices/{device}", "wrong").status_code == 403
    site.client.revoke_token(made["id"])
    assert get(one).status_code == 403


def test_only_an_admin_changes_the_wheels_a_bad_one_replaces_none_and_backups_hold_them(
    site, tmp_path
):
    whole = (path := wheel(tmp_path, AGENT_WHEEL)).read_bytes()
    with Client(site.client.url, site.client.create_api_token("ci", "operator")["token"]) as other:
        for change in (lambda: other.add_wheels(path), lambda: other.remove_wheel(AGENT_WHEEL)):
            with pytest.raises(EdgefleetError, match="admin role"):
                change()
    site.client.add_wheels(path)
    for file, data, cause in [
        (AGENT_WHEEL, whole[:-30], f"{AGENT_WHEEL} is not a sound wheel"),
        ("six-1-py3-none-any.whl", whole, "holds edgefleet 1.9"),
        ("notes.txt", whole, "not a wheel's name"),
    ]:
        (tmp_path / file).write_bytes(data)
        with pytest.raises(InputError, match=cause):
            site.client.add_wheels(tmp_path / file)
    assert [it.read_bytes() for it in (site.data / "wheels").iterdir()] == [whole]
    backup.back_up(site.data, tmp_path / "backup", unencrypted=True)
    backup.restore(tmp_path / "backup", tmp_path / "restored")
    assert (tmp_path / "restored/wheels" / AGENT_WHEEL).read_bytes() == whole
    site.client.remove_wheel(AGENT_WHEEL)
    assert site.client.wheels() == []
    assert f"gave the installer the wheel {AGENT_WHEEL}" in str(site.client.audit())


@pytest.mark.slow
def test_the_line_runs_only_what_its_own_server_sends(site, open_site, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "text", lambda: "import json; print(json.dumps(sys.argv[2:]))")
    site.client.add_wheels(wheel(tmp_path, AGENT_WHEEL))
    env = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    made = call(OPERATOR, "token", "create", "--installer", env=env)
    assert "Only the server's own machine" in made.stderr
    (line,) = made.stdout.splitlines()
    token = shlex.split(line)[-1]

    def paste(text):
        path = {"PATH": f"{sys.prefix}/bin"}
        return subprocess.run(["/bin/sh", "-c", text], capture_output=True, text=True, env=path)

    site.client.rotate_key("ca")
    assert json.loads(paste(f"{line} --name gate").stdout) == ["--name", "gate"]
    other = open_site(name="other").server.settings.endpoints.enrolment
    misled = paste(line.replace(token, replace(parse_join_token(token), url=other).encode()))
    assert (misled.stdout, misled.stderr) == ("", "Error: another server made this token.\n")
    site.stop()
    assert paste(line).stderr == "Error: <urlopen error [Errno 111] Connection refused>\n"


@pytest.mark.slow
def test_add_a_device_says_who_can_use_its_command(site, visit, tmp_path):
    site.client.add_wheels(wheel(tmp_path, AGENT_WHEEL))
    (page := visit(viewport=NARROW)).goto("/devices")
    press(page, "Add a device")
    expect(dialog(page).locator(".notice")).to_contain_text("https://127.0.0.1:")
    press(page, "Make the command")
    expect(dialog(page)).to_contain_text("on the server's own machine. It installs the agent")
    line = dialog(page).locator("code").text_content()
    assert line == command.install_command(line.split()[-1])
    assert barriers(page) == []
    press(page, "Done")
    press(page, "Add a device")
    dialog(page).get_by_label("The device").select_option("true")
    press(page, "Make the command")
    expect(dialog(page)).to_contain_text("where the agent is installed")
    expect(dialog(page).locator("code")).to_contain_text("edgefleet-agent enroll efj1.")


def test_the_script_is_every_module_once_and_needs_nothing_of_edgefleet():
    modules = {it.stem for it in Path(packages.__file__).parent.glob("[!_]*.py")}
    assert modules == set(script.MODULES)
    tree = ast.parse(script.text(), feature_version=(3, 8))
    assigned = (ast.walk(it.targets[0]) for it in tree.body if isinstance(it, ast.Assign))
    names = [node.id for nodes in assigned for node in nodes if isinstance(node, ast.Name)]
    names += [it.name for it in tree.body if isinstance(it, ast.FunctionDef | ast.ClassDef)]
    imported = (it.names for it in tree.body if isinstance(it, ast.Import | ast.ImportFrom))
    names += {it.name for aliases in imported for it in aliases}
    assert len(names) == len(set(names))
    assert "--purge" in call([sys.executable, "-I", "-S", "-c", script.text(), "--help"]).stdout


def test_a_server_is_local_while_devices_are_told_any_loopback_address():
    outside = {"device_enrolment": "https://example.org:443"}
    assert Settings(address="localhost").is_local_only
    assert Settings(**outside).is_local_only
    assert not Settings(**outside, device_brokers=("wss://example.org:443",)).is_local_only
    assert not Settings(address="192.0.2.1").is_local_only


@pytest.mark.parametrize(
    ("file", "text", "kind"),
    [
        ("proc/device-tree/compatible", "raspberrypi,5-model-b\0brcm,bcm2712\0", "cpu"),
        ("proc/device-tree/compatible", "fsl,imx93-11x11-evk\0fsl,imx93\0", "imx93"),
        ("etc/nv_tegra_release", "# R36 (release), REVISION: 4.3", "jetpack-6"),
        ("etc/nv_tegra_release", "# R38 (release), REVISION: 2.0", "nvidia"),
        ("dev/kfd", "", "amd"),
        ("etc/OpenCL/vendors/intel.icd", "", "intel-gpu"),
    ],
)
def test_a_board_is_known_by_its_files(tmp_path, file, text, kind):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    assert board_kind(tmp_path) == kind


@pytest.mark.parametrize(
    ("file", "kind", "package"),
    [
        ("sys/bus/platform/drivers/RKNPU/fdab0000.npu", "rockchip", "rknn-toolkit-lite2"),
        ("dev/fastrpc-cdsp", "qualcomm", "onnxruntime-qnn"),
    ],
)
def test_a_proprietary_runtime_waits_for_its_own_terms(tmp_path, capsys, file, kind, package):
    (tmp_path / file).mkdir(parents=True)
    assert board_kind(tmp_path) == kind
    assert choose_proprietary(kind, [kind], ()) == [package]
    assert choose_proprietary(kind, [], [package]) == []
    assert capsys.readouterr().out == ""
    assert package not in choose_proprietary(kind, {"rockchip", "qualcomm"} - {kind}, ())
    assert f"--accept-terms {kind}" in capsys.readouterr().out
    for installed in ((), [package], [package, "onnxruntime"]):
        assert choose_runtime(kind, (), (), installed) == Plan(("onnxruntime",))


@pytest.mark.parametrize("accepted", [[], ["qualcomm"], ["rockchip"]])
def test_a_wheel_on_the_server_is_not_even_fetched_without_consent(tmp_path, monkeypatch, accepted):
    fetched, ran = [], []
    server = SimpleNamespace(url="", download=lambda it, _: fetched.append(it["name"]))
    monkeypatch.setattr(packages, "HOME", tmp_path / "home")
    monkeypatch.setattr(packages, "board_kind", lambda _: "rockchip")
    monkeypatch.setattr(packages, "run", lambda *words: ran.extend(words))
    for step in ("_add_pip", "_differs_from_installed"):
        monkeypatch.setattr(packages, step, lambda _: None)
    wheels = [{"name": it, "bytes": 1} for it in ("edgefleet", "rknn-toolkit-lite2")]
    packages.install_packages(server, wheels, [], accepted)
    assert ["rknn-toolkit-lite2" in it for it in (fetched, ran)] == [accepted == ["rockchip"]] * 2


def test_a_boards_own_runtime_is_never_hidden_by_the_one_for_the_cpu():
    gpu, cpu = {"onnxruntime-gpu"}, Plan(("onnxruntime",))
    assert choose_runtime("jetpack-6", gpu, (), ()) == Plan((), *gpu, numpy="numpy<2")
    assert choose_runtime("jetpack-6", (), gpu, ()) == Plan(system_packages=True, numpy="numpy<2")
    assert choose_runtime("nvidia", (), (), gpu) == Plan()
    assert choose_runtime("nvidia", (), (), ()) == choose_runtime("cpu", gpu, (), ()) == cpu
    assert choose_runtime("imx93", gpu, (), ()) == Plan(system_packages=True)
    assert choose_runtime("intel-npu", (), (), ()).extras == ("openvino", "onnxruntime")
