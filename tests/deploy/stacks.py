"""Starts what the Compose file and the manifests describe, with their own commands and checks.

Each returns its containers by name, in the order in which they started.
"""

import os
import re
import subprocess
from functools import partial

from tests.deploy.files import COMPOSE_VARIABLES, compose_services, kubernetes_objects, of_kind
from tests.deploy.sandbox import Container

PUBLIC_NAME = "edgefleet.test"
PASSPHRASE = "open sesame"
_SECRETS = {
    ("database", "password"): COMPOSE_VARIABLES["EDGEFLEET_DATABASE_PASSWORD"],
    ("server", "passphrase"): PASSPHRASE,
}


def named_volume(folder, root, place):
    """Docker gives a new one the owner of the folder that it covers."""
    if not folder.exists():
        folder.mkdir()
        covered = (root.path / place.lstrip("/")).stat()
        os.chown(folder, covered.st_uid, covered.st_gid)
    return folder


def start_compose(roots, network):
    services, started = compose_services(network.tool, EDGEFLEET_ADDRESS=PUBLIC_NAME), {}
    network.name(network.machine, PUBLIC_NAME)
    for name in ("database", "server", "broker"):
        service, host = services.pop(name), network.new_host()
        assert set(service.get("depends_on", ())) <= set(started)
        network.name(host, name)
        for port in service.get("ports", ()):
            network.publish(port["published"], host, port["target"], port.get("host_ip", "0.0.0.0"))
        container = Container(
            root := roots[service["image"]],
            host,
            service["command"],
            user=service.get("user", ""),
            env=service.get("environment", {}),
            scratch=tuple(it.partition(":")[0] for it in service.get("tmpfs", ())),
        )
        for it in service["volumes"]:
            folder = named_volume(network.folder / it["source"], root, it["target"])
            mounts = container.read_only if it.get("read_only") else container.writable
            mounts[it["target"]] = folder / it["volume"].get("subpath", "")
        for it in service.get("secrets", ()):
            (secrets := network.folder / "secrets").mkdir(0o755)
            (secrets / it["source"]).write_text(f"{PASSPHRASE}\n")
            container.read_only["/run/secrets"] = secrets
        own = service.get("healthcheck")
        started[name] = container.start()
        container.await_health(own and partial(container.succeeds, own["test"][1:]))
    assert not services
    return started


def start_kubernetes(roots, network):
    """Without a kubelet. Services lead to one pod each: the first, or for a balancer the last."""
    objects, started, checks = kubernetes_objects(network.tool), {}, []
    maps = {it["metadata"]["name"]: it["data"] for it in of_kind(objects, "ConfigMap")}
    for name in next(iter(maps.values())).values():
        network.name(network.machine, name)
    workloads = {it["metadata"]["name"]: it for it in of_kind(objects, "Deployment", "StatefulSet")}
    for name in ("database", "server", "broker"):
        workload = workloads.pop(name)["spec"]
        pod = workload["template"]["spec"]
        (main,) = pod["containers"]
        hosts = [network.new_host() for _ in range(workload.get("replicas", 1))]
        _route(network, of_kind(objects, "Service"), workload["template"], hosts)
        for number, host in enumerate(hosts):
            for spec in pod.get("initContainers", ()):
                assert _container(roots, host, pod, spec, maps).start().process.wait(180) == 0
            started[f"{name}-{number}"] = container = _container(
                roots, host, pod, main, maps
            ).start()
            checks += [(container, main, kind) for kind in main if kind.endswith("Probe")]
        if name == "database":  # A cluster would start the server again until it is there.
            container.await_health(partial(_probe, container, main, "readinessProbe"))
    assert not workloads
    for container, spec, kind in checks:
        container.await_health(partial(_probe, container, spec, kind))
    return started


def _route(network, services, template, hosts):
    for service in services:
        if service["spec"]["selector"].items() <= template["metadata"]["labels"].items():
            network.name(hosts[0], service["metadata"]["name"])
            (port,) = service["spec"]["ports"]
            target = _port(template["spec"]["containers"][0], port["targetPort"])
            if service["spec"].get("type") == "LoadBalancer":
                network.publish(port["port"], hosts[-1], target)
            else:  # As `kubectl port-forward`.
                network.publish(port["port"], hosts[0], target, "127.0.0.1")


def _container(roots, host, pod, spec, maps):
    env = {}
    for source in spec.get("envFrom", ()):
        env |= maps[source["configMapRef"]["name"]]
    for it in spec.get("env", ()):
        secret = it.get("valueFrom", {}).get("secretKeyRef")
        env[it["name"]] = _SECRETS[secret["name"], secret["key"]] if secret else it["value"]
    who = pod["securityContext"]
    empty = {it["name"] for it in pod["volumes"] if "emptyDir" in it}
    container = Container(
        roots[spec["image"]],
        host,
        [re.sub(r"\$\((\w+)\)", lambda it: env[it[1]], word) for word in spec.get("args", ())],
        spec.get("command"),
        user=f"{who['runAsUser']}:{who['runAsGroup']}" if "runAsUser" in who else "",
        group=who.get("fsGroup"),
        env=env,
        scratch=tuple(it["mountPath"] for it in spec["volumeMounts"] if it["name"] in empty),
    )
    for it in spec["volumeMounts"]:
        if it["name"] not in empty:
            folder = _claim(host.network.folder / it["name"], who.get("fsGroup"))
            mounts = container.read_only if it.get("readOnly") else container.writable
            mounts[it["mountPath"]] = folder / it.get("subPath", "")
    return container


def _claim(folder, group):
    """A new volume is root's, and open to the pod's `fsGroup`."""
    folder.mkdir(exist_ok=True)
    if group:
        os.chown(folder, 0, group)
        folder.chmod(0o2775)
    return folder


def _probe(container, spec, kind):
    probe, network = spec[kind], container.host.network
    if "exec" in probe:
        return container.succeeds(probe["exec"]["command"])
    target = probe.get("httpGet") or probe["tcpSocket"]
    place = f"{container.host.address}:{_port(spec, target['port'])}"
    command = [network.tool("socat"), "/dev/null", f"TCP:{place}"]
    if "httpGet" in probe:  # The kubelet checks no certificate.
        url = f"{target.get('scheme', 'http')}://{place}{target['path']}"
        command = [network.tool("curl"), "--fail", "--insecure", "--noproxy", "*", url]
    return subprocess.run([*network.machine.enter, *command], capture_output=True).returncode == 0


def _port(spec, name):
    (number,) = (it["containerPort"] for it in spec["ports"] if it["name"] == name)
    return number
