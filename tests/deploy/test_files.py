"""The Dockerfile, the Compose file and the manifests, before the programs that judge them."""

import re
import subprocess
from importlib.metadata import version

import pytest
import typer.main

from edgefleet.cli import server as server_commands
from edgefleet_server.settings import load_settings
from tests.deploy import files
from tests.deploy.files import DEPLOY, compose_services, kubernetes_objects, of_kind, stages
from tests.support.checkout import PROJECT
from tests.support.processes import call
from tests.support.waiting import eventually

IMAGES = ("agent", "broker", "builder", "server")


def test_the_linters_pass(tool):
    call([tool("hadolint"), PROJECT / "Dockerfile"])
    call([tool("shellcheck"), *DEPLOY.rglob("*.sh"), PROJECT / ".ci/deploy-setup"])


@pytest.mark.parametrize("stage", IMAGES)
def test_a_stage_installs_nothing_after_its_sbom_and_leaves_root(stage):
    body = stages()[stage][1]
    assert f"--source-name edgefleet-{stage} " in re.findall(r"^(?:RUN|COPY) .*", body, re.M)[-1]
    assert re.findall(r"^USER (.*)", body, re.M) == ["10001:10001"]


def test_the_context_holds_every_package():
    packages = {"edgefleet", *(it.parts[-3] for it in PROJECT.glob("*/edgefleet_*/__init__.py"))}
    assert {f"!{it}" for it in packages} <= set((PROJECT / ".dockerignore").read_text().split())


def test_compose_and_kubernetes_name_the_same_images_at_this_version(tool):
    in_compose = {it["image"] for it in compose_services(tool).values()}
    assert in_compose == {it["image"] for it in _containers(tool)}
    assert {f"edgefleet-{it}:{version('edgefleet')}" for it in ("server", "broker")} < in_compose


def test_compose_builds_its_stages_and_limits_every_service(tool):
    for name, service in compose_services(tool).items():
        assert service["read_only"]
        assert service["mem_limit"]
        if name != "database":
            assert (service["build"]["context"], service["build"]["target"]) == (str(PROJECT), name)


@pytest.mark.parametrize("variable", files.COMPOSE_VARIABLES)
def test_compose_asks_for_what_has_no_default(tool, variable):
    refused = files.compose_config(tool, files.COMPOSE_VARIABLES | {variable: ""}, status=1)
    assert variable in refused.stderr


def test_the_server_takes_the_arguments_that_it_is_given(tool, tmp_path):
    command = typer.main.get_command(server_commands.app)
    (in_pod,) = (it["args"] for it in _containers(tool) if it["name"] == "server")
    for name, *words in (compose_services(tool)["server"]["command"], in_pod):
        words = [re.sub(r"\$\(\w+\)", "example.org", it) for it in words]
        given = command.make_context(name, words).params
        given["device_brokers"] = tuple(given.pop("device_broker"))
        del given["data"], given["as_json"], given["passphrase_file"], given["unencrypted"]
        # Also where devices are told `localhost`, listeners must be open to other containers.
        assert load_settings(tmp_path, given).device_bind == ""


def test_every_container_has_probes_and_limits(tool):
    for container in _containers(tool):
        assert {"livenessProbe", "readinessProbe"} <= set(container)
        assert set(container["resources"]["limits"]) == {"cpu", "memory"}
        assert container["securityContext"]["readOnlyRootFilesystem"]


def test_kubernetes_admits_the_manifests_as_restricted(kubectl, tmp_path):
    apply = ["apply", "--validate=strict", "--warnings-as-errors"]
    call(kubectl, *apply, "--kustomize", DEPLOY / "kubernetes")

    # That it is looking: a lapse in security is only a warning, in a namespace that asks for them.
    text = (DEPLOY / "kubernetes/broker.yaml").read_text()
    lax = text.replace("runAsNonRoot: true", "runAsNonRoot: false")
    refused = call(kubectl, *apply, "--namespace=edgefleet", "-f", "-", input=lax, status=1)
    assert "violate PodSecurity" in refused.stderr


@pytest.fixture
def kubectl(tool, tmp_path, require):
    """For a real API server, with no nodes, in a network of its own that has only loopback."""
    require(subprocess.run(["unshare", "--net", "true"]).returncode == 0, "the right to unshare")
    (tmp_path / "tokens").write_text("secret,tester,1,system:masters\n")
    call([tool("openssl"), "ecparam", "-genkey", "-name", "prime256v1", "-out", tmp_path / "key"])
    script = """
        ip link set lo up
        "$1" --unsafe-no-fsync &
        exec "$2" --etcd-servers=http://127.0.0.1:2379 --cert-dir=. --token-auth-file=tokens \
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
            --service-account-issuer=test --service-account-key-file=key \
            --service-account-signing-key-file=key
    """
    command = ["unshare", "--net", "--pid", "--kill-child", "sh", "-ec", script, "sh"]
    command += [tool("etcd"), tool("kube-apiserver")]
    with (log := tmp_path / "log").open("w") as output:
        cluster = subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output)
    client = ["nsenter", f"--net=/proc/{cluster.pid}/ns/net", tool("kubectl"), "--token=secret"]
    client += ["--kubeconfig=/dev/null", f"--cache-dir={tmp_path}/cache"]
    client += [
        "--server=https://127.0.0.1:6443",
        f"--certificate-authority={tmp_path}/apiserver.crt",
    ]

    def is_ready():
        assert cluster.poll() is None, log.read_text()
        if "Serving securely" not in log.read_text():
            return False
        return not subprocess.run([*client, "get", "--raw=/readyz"], capture_output=True).returncode

    try:
        eventually(is_ready, 180)
        yield client
    finally:
        cluster.kill()
        cluster.wait()


def _containers(tool):
    workloads = of_kind(kubernetes_objects(tool), "Deployment", "StatefulSet")
    return [it for load in workloads for it in load["spec"]["template"]["spec"]["containers"]]
