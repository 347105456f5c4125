"""The Dockerfile's install commands, and every start command, in roots that hold nothing else."""

import json
import os
import shutil
from contextlib import closing
from functools import partial

import pytest
from packaging.utils import canonicalize_name

from tests.builder.models import classifier_project
from tests.deploy.files import DEPLOY
from tests.deploy.roots import Roots
from tests.deploy.sandbox import Container, Network
from tests.deploy.stacks import PASSPHRASE, named_volume, start_compose, start_kubernetes
from tests.support.agents import make_agent_release
from tests.support.checkout import PROJECT
from tests.support.processes import OPERATOR, call, call_json
from tests.support.releases import MODEL, RED, make_release
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="session")
def roots(require, tool, tmp_path_factory):
    require(os.geteuid() == 0, "root, to make and enter root file systems")
    tool("bwrap")
    with closing(Roots(tmp_path_factory.mktemp("roots"), tool)) as made:
        yield made


@pytest.fixture
def network(roots, tool, tmp_path):
    with closing(Network(tmp_path, tool)) as made:
        yield made


@pytest.mark.parametrize("stage", ["broker", "agent", "server", "builder"])
def test_the_sbom_lists_what_is_installed_which_is_pinned_and_holds_no_tools(roots, stage):
    root = roots[f"edgefleet-{stage}"]
    sbom = json.loads((root.path / "usr/share/sbom.cdx.json").read_text())
    assert (sbom["bomFormat"], sbom["specVersion"]) == ("CycloneDX", "1.6")
    assert sbom["metadata"]["component"]["name"] == f"edgefleet-{stage}"
    listed = _versions(
        f"{it['name']}=={it['version']}" for it in sbom["components"] if "purl" in it
    )

    query = ["dpkg-query", f"--admindir={root.path}/var/lib/dpkg", "-Wf", "${Package}==${Version} "]
    debian = _versions(call(query).stdout.split())
    folders = root.path.glob("opt/edgefleet/lib/*/site-packages/*.dist-info")
    python = _versions(it.stem.replace("-", "==") for it in folders)
    assert debian | python <= listed
    pins = _versions((PROJECT / "constraints.txt").read_text().split())
    assert {name for name, _ in python - pins} == (set() if stage == "broker" else {"edgefleet"})
    assert not {name for name, _ in listed} & {"gcc", "libc6-dev", "uv", "python3-pip"}
    assert not list(root.path.glob("syft/*"))


def test_the_builder_builds_as_any_user(roots, tmp_path):
    classifier_project(project := tmp_path / "project")
    os.chown(project, 1234, 1234)
    builder = Container(roots["edgefleet-builder"], None, user="1234:1234")
    builder.writable, builder.scratch = {"/data": project}, ("/tmp", "/cache")
    targets = ["x86-cpu", "arm-cpu", "intel-cpu", "arm-litert", "ethos-u65"]
    report = builder.run("build", "model.toml", "--target", *targets, "--out", "release", "--json")
    statuses = {it["target"]: it["status"] for it in json.loads(report)["artifacts"]}
    assert statuses.items() >= dict.fromkeys(targets, "passed").items()
    assert (project / "release").stat().st_uid == 1234


def test_the_server_runs_alone(roots, network):
    root = roots["edgefleet-server"]
    data = named_volume(network.folder / "data", root, "/data")
    env = {"EDGEFLEET_PASSPHRASE": PASSPHRASE}
    server = Container(root, network.new_host(), env=env, writable={"/data": data})
    server.start().await_health()
    assert "(mosquitto)" in server.log
    server.run("backup", "--data", "fleet", "--out", "fleet.backup")
    server.stop()
    server.run("restore", "fleet.backup", "--data", "restored")


@pytest.mark.parametrize("start", [start_compose, start_kubernetes])
def test_a_fleet_is_updated_through_a_new_authority_and_a_restart(roots, network, start):
    containers = start(roots, network)
    assert (network.folder / "fleet/fleet/keys/data.key").exists()
    operator = _log_in(network)
    agent = _start_agent(roots, network, operator("token", "create")["token"])

    def roll_out(folder):
        release = "{name}:{version}".format(**operator("release", "publish", folder))
        rollout = ["rollout", "start", release, "--soak", "0s", "--min-samples", 0]
        assert operator(*rollout, "--wait", timeout=300)["state"] == "completed"

    def deploy(version):
        roll_out(make_release(network.folder, version))
        answer = _fetch(agent.host, f"8500/v1/models/{MODEL}/predict", "--data-binary", f"@{red}")
        assert (answer["version"], answer["predictions"][0]["label"]) == (version, "red")

    (red := network.folder / "red.png").write_bytes(RED)
    deploy("1")
    operator("key", "rotate", "ca", "--yes")
    deploy("2")
    roll_out(make_agent_release(network.folder, "7.0"))  # Process 1 becomes the launcher.
    for container in (agent, *reversed(containers.values())):
        container.stop()
    for name, container in containers.items():
        ready = partial(container.succeeds, ["pg_isready", "--host=127.0.0.1"])
        container.start().await_health(ready if name.startswith("database") else None)
    agent.start().await_health()
    deploy("3")


def test_prometheus_scrapes_the_compose_server(roots, network):
    start_compose(roots, network)
    folder = shutil.copytree(DEPLOY / "prometheus", network.folder / "prometheus")
    token = _log_in(network)("api-token", "create", "prometheus", "--role", "viewer")["token"]
    (folder / "token").write_text(token)
    shutil.copy(network.folder / "fleet/fleet/tls/ca.pem", folder)
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    network.spawn([*network.machine.enter, network.tool("prometheus"), *options], cwd=folder)
    query = "9090/api/v1/query?query=edgefleet_broker_connected==1"
    eventually(lambda: _fetch(network.machine, query).get("data", {}).get("result"), 120)


def _versions(pins):
    return {(canonicalize_name(pin.split("==")[0]), pin.split("==")[1]) for pin in pins}


def _log_in(network):
    data, command = network.folder / "fleet/fleet", [*network.machine.enter, *OPERATOR]
    home = {"XDG_CONFIG_HOME": str(network.folder), "EDGEFLEET_URL": "", "EDGEFLEET_TOKEN": ""}
    operator = partial(call_json, command, env=home)
    authority = shutil.copy(data / "tls/ca.pem", network.folder)
    operator(
        "login", "https://localhost:8400", "--token-file", data / "admin-token", "--ca", authority
    )
    return operator


def _start_agent(roots, network, token):
    root = roots["edgefleet-agent"]
    state = named_volume(network.folder / "agent", root, "/data")
    agent = Container(root, network.new_host(), writable={"/data": state})
    agent.run("enroll", token, "--name", "one")
    return agent.start().await_health()


def _fetch(host, place, *options):
    """Empty if nothing answers with JSON."""
    curl = [host.network.tool("curl"), "--fail", "--noproxy", "*", *options, f"127.0.0.1:{place}"]
    return json.loads(call([*host.enter, "sh", "-c", '"$@" || echo {}', "sh", *curl]).stdout)
