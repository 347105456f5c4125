"""`python -m benchmarks.settings [DEVICES]`: one threshold to a whole fleet, under traffic.

Two real agents answer requests throughout. The other devices are light ones. Bytes are counted at
the broker's sockets by the kernel, so they hold TLS and MQTT but no TCP headers, and any heartbeat
or report that falls within the change.
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.scale_rig import Rig, report
from tests.support.processes import AGENT, AgentProcess, Traffic, call
from tests.support.releases import MODEL, picture

ORANGE = picture((255, 245, 0))  # About 0.69 red, and 0.31 green.
TARGETS = {"every device has it, s": 30, "bytes a device": 2000, "failed requests": 1}


def devices_bytes(rig):
    """Both ways, on every connection to the broker but the server's own."""
    ports = {it.laddr.port for it in rig.broker.net_connections() if it.status == "LISTEN"}
    own = {it.laddr.port for it in rig.server.family()[0].net_connections() if it.raddr}
    total = 0
    for port in ports:
        command = ["ss", "-HtinO", "state", "established", f"sport = :{port}"]
        for line in subprocess.check_output(command, text=True).splitlines():
            if int(line.split()[3].rpartition(":")[2]) not in own:
                total += sum(map(int, re.findall(r"bytes_(?:sent|received):(\d+)", line)))
    return total


def real_agent(stack, rig, name):
    call(
        AGENT,
        "enroll",
        rig.client.create_token()["token"],
        "--name",
        name,
        "--state",
        rig.folder / name,
    )
    stack.callback((agent := AgentProcess(rig.folder / name)).kill)
    return agent.start("--heartbeat", "30s")


def measure(devices):
    with ExitStack() as stack:
        rig = Rig(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())), devices)
        rig.simulation.begin(seconds=3600)
        agents = [real_agent(stack, rig, name) for name in ("real-1", "real-2")]
        rig.devices += len(agents)
        rig.seconds_until_all_speak(time.time())
        rig.publish("1")
        rig.client.wait_for_rollout(rig.start_rollout("1", waves=["100%"]))
        time.sleep(10)  # For the events of the rollout.
        traffic = [stack.enter_context(Traffic(it.serves, threads=1)) for it in agents]
        before, start = devices_bytes(rig), time.monotonic()
        made = rig.client.set_settings({f"models.{MODEL}.score_threshold": 0.5})
        change = rig.client.wait_for_settings(made["change"]["id"])
        seconds, after = time.monotonic() - start, devices_bytes(rig)
        assert change["counts"] == {"applied": rig.devices}, change
        assert [len(it.post(ORANGE).json()["predictions"]) for it in agents] == [1, 1]
        time.sleep(seconds)
        yield "every device has it, s", seconds
        yield "waves", change["waves_sent"]
        yield "bytes a device", (after - before) / rig.devices
        yield "bytes a device, in as long at rest", (devices_bytes(rig) - after) / rig.devices
        yield "requests", sum(it.answers.total() for it in traffic)
        yield "failed requests", sum(len(it.failures) for it in traffic)


if __name__ == "__main__":
    report(measure(int(sys.argv[1]) if sys.argv[1:] else 1000), TARGETS)
