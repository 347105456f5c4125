"""Downloads by real processes through Mosquitto: on a slow link, under a cap, and of 1 GB."""

import re
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.slow_link import SlowLink
from edgefleet import Client
from edgefleet_ota.manifest import encode_manifest
from edgefleet_ota.release import describe_file, read_release
from tests.support.processes import AGENT, OPERATOR, AgentProcess, Daemon, call
from tests.support.releases import MODEL, make_release
from tests.support.waiting import eventually

BITS_PER_SECOND = 2_000_000
SIZE = 10_000_000  # About a compressed INT8 ResNet-18.


@contextmanager
def fleet_of_one(link=None, env=None):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        detour = ["--device-broker", f"mqtts://127.0.0.1:{link.port}"] if link else []
        server = Daemon(
            [*OPERATOR, "server", "--data", folder / "data", *detour], folder / "log", env
        )
        stack.callback(server.kill)
        server.start("--broker", "mosquitto", "--port", 0, "--enroll-port", 0, "--mqtt-port", 0)
        if link:
            link.lead_to(
                msgspec.json.decode((folder / "data/server.json").read_bytes())["mqtt_port"]
            )
        client = Client(server.url, (folder / "data/admin-token").read_text())
        token = client.create_token()["token"]
        call(AGENT, "enroll", token, "--name", "one", "--state", folder / "one")
        stack.callback((agent := AgentProcess(folder / "one")).kill)
        yield folder, server, client, agent


def publish_weights(folder, client, size, name=MODEL):
    release, chance = (
        make_release(folder, "1", name=name),
        np.random.default_rng(list(name.encode())),
    )
    with (release / "cpu/weights.bin").open("wb") as file:  # Random, so that nothing compresses.
        file.writelines(chance.bytes(10**6) for _ in range(size // 10**6))
    manifest = read_release(release)["cpu"].manifest
    files = (*manifest.model_files, describe_file(release, "cpu/weights.bin"))
    manifest = msgspec.structs.replace(manifest, model_files=files)
    (release / manifest.path).write_bytes(encode_manifest(manifest))
    client.publish(release)


def update(folder, client, agent, size):
    publish_weights(folder, client, size)
    agent.start("--heartbeat", "30s")
    return roll_out(client)


def roll_out(client, name=MODEL):
    """Seconds from the start of the rollout until the device has checked every file."""
    eventually(lambda: client.device("one")["online"])
    start = time.monotonic()
    rollout = client.start_rollout(f"{name}:1", soak_seconds=0, min_samples=0)["id"]
    eventually(lambda: {"proving", "updated"} & client.rollout(rollout)["counts"].keys(), 1800)
    seconds = time.monotonic() - start
    assert client.wait_for_rollout(rollout)["state"] == "completed"
    return seconds


def plain_tcp(link):
    def send():
        with listener.accept()[0] as connection:
            connection.recv(1)
            connection.sendall(bytes(SIZE))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        link.lead_to(listener.getsockname()[1])
        threading.Thread(target=send).start()
        start = time.monotonic()
        with socket.create_connection(("127.0.0.1", link.port)) as connection:
            connection.sendall(b"?")
            assert len(connection.makefile("rb").read(SIZE)) == SIZE
    return time.monotonic() - start


def peak_megabytes(process):
    return (
        int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1e3
    )


def main():
    print(f"{SIZE / 1e6:.0f} MB at {BITS_PER_SECOND / 1e6:g} Mbit/s: the share of the link kept")
    for round_trip in (0.3, 0.6):
        with fleet_of_one(SlowLink(BITS_PER_SECOND, round_trip)) as (folder, _, client, agent):
            ours = update(folder, client, agent, SIZE)
        peer = plain_tcp(SlowLink(BITS_PER_SECOND, round_trip))
        shares = [SIZE * 8 / BITS_PER_SECOND / seconds for seconds in (ours, peer)]
        print(f"  {round_trip} s round trip: ours {shares[0]:.0%}, plain TCP {shares[1]:.0%}")

    with fleet_of_one() as (folder, _, client, agent):
        client.change_device("one", bytes_per_second=500_000)
        print(f"Capped at 500 kB/s: {SIZE / update(folder, client, agent, SIZE) / 1e3:.0f} kB/s")

    print("Peak resident memory, MB")
    for size in (SIZE, 10**9):
        with fleet_of_one() as (folder, server, client, agent):
            seconds = update(folder, client, agent, size)
            peaks = map(peak_megabytes, (*server.family(), agent.process))
            figures = "server {:.0f}, broker {:.0f}, agent {:.0f}".format(*peaks)
            print(f"  {size / 1e6:5.0f} MB in {seconds:.0f} s: {figures}")


if __name__ == "__main__":
    main()
