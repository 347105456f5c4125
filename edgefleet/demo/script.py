"""The steps of the demo, and what it prints. Each claim is checked before it is printed."""

import platform
import random
import shlex
import signal
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import httpx

from edgefleet.cli.build_view import watching
from edgefleet.cli.console import out, print_table, say, size
from edgefleet.client import Client
from edgefleet.demo import assets, belts
from edgefleet.demo.assets import MODEL
from edgefleet.demo.local_fleet import TIMEOUT_SECONDS, LocalFleet, wait_until
from edgefleet.demo.resnet18 import REPOSITORY
from edgefleet_builder import build
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.comparison import ChangesError

OWN_TARGET = "x86-cpu" if platform.machine() == "x86_64" else "arm-cpu"
STAND_INS = {
    "this-cpu": None,
    "this-cpu-too": None,
    "npu-stand-in": "intel-npu",
    "jetson-stand-in": "jetson",
}
TARGETS = [OWN_TARGET, *filter(None, STAND_INS.values())]
SHOWN = assets.PHOTOS[:2]
WITH_CAMERA = "this-cpu"
LINK_SECONDS = 86_400


def run(*, stay: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _on_signal)
    with (
        tempfile.TemporaryDirectory(prefix="edgefleet-demo-") as scratch,
        closing(LocalFleet(Path(scratch))) as fleet,
    ):
        client = _run_steps(fleet)
        if stay:
            _print_next_steps(fleet, client)
            with suppress(KeyboardInterrupt):
                _send_traffic(fleet)
    say("The demo has stopped its processes and deleted its files.")


def _on_signal(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # A second Ctrl-C must not cut the cleaning short.
    raise KeyboardInterrupt


def _run_steps(fleet: LocalFleet) -> Client:
    _step(f"1. Build {REPOSITORY} for {', '.join(TARGETS)}")
    specs = assets.prepare(fleet.folder)
    first = _build(specs["1.0.0"], None)
    say("A dozen photos are not an accuracy test. They only show the path.")

    _step("2. Start a server and four agents")
    detector, config = belts.prepare(fleet.folder / "belts")
    client = fleet.start_server()
    token = client.create_token(len(STAND_INS))["token"]
    fleet.start_agents(token, STAND_INS, {WITH_CAMERA: config})
    _await_agents(client)
    say("Two are stand-ins: they run the NPU's and the Jetson's artifacts on this CPU.")

    _step("3. Sign 1.0.0 and roll it out over MQTT")
    _roll_out(client, first)
    _show_predictions(fleet, "1.0.0")

    _step("4. Roll out 1.1.0, which lists three classes, not five. Only what changed travels")
    second = _roll_out(client, _build(specs["1.1.0"], first))
    _show_predictions(fleet, "1.1.0")

    _step("5. Cut the network, by stopping the server and its broker. The devices still answer")
    fleet.stop_server()
    _show_predictions(fleet, "1.1.0")

    _step("6. Reconnect, and roll back. Each device kept 1.0.0, so nothing is downloaded")
    client = fleet.start_server()
    _await_agents(client)
    client.steer_rollout(second["id"], "rollback")
    after = _await_end(client, second, "rolled-back")
    if _received(after) != _received(second):
        raise EdgefleetError("The rollback downloaded something.")
    _show_predictions(fleet, "1.0.0")

    _step("7. 1.2.0 has a mistake in its spec, which its own build cannot see. Try to roll it out")
    client.publish(_build(specs["1.2.0"], first, [OWN_TARGET]))
    _show_refusal(client)
    _show_predictions(fleet, "1.0.0")

    _step(f"8. Give {WITH_CAMERA} a camera and a line from afar, and count what crosses it")
    say("The camera is a made-up clip of coins on two belts. Its detector only finds bright discs.")
    _count_coins(client, detector)
    return client


def _count_coins(client: Client, spec: Path) -> None:
    if not build(spec, ["cpu"], release := spec.with_suffix("")).passed:
        raise EdgefleetError("The detector of coins did not build.")
    client.publish(release)
    started = client.start_rollout(
        f"{belts.MODEL}:1.0.0", select={"name": WITH_CAMERA}, soak_seconds=0, min_samples=0
    )
    _await_end(client, started, "completed")
    values = {"enabled": True, f"lines.{belts.LINE}.points": [[0.5, 0], [0.5, 1]]}
    keys = {f"cameras.{belts.CAMERA}.{key}": it for key, it in values.items()}
    client.set_settings(keys, device=WITH_CAMERA)

    def counted() -> Counter[str]:
        return sum((Counter({it["kind"]: it["count"]}) for it in client.counts()), Counter())

    counts = wait_until(counted, "the camera to count")
    (camera,) = client.cameras(WITH_CAMERA)
    row = (WITH_CAMERA, belts.CAMERA, camera["fps"], belts.LINE, counts["left"], counts["right"])
    print_table(("Device", "Camera", "Frames/s", "Line", "To the left", "To the right"), [row])


def _show_refusal(client: Client) -> None:
    try:
        client.start_rollout(f"{MODEL}:1.2.0")
    except EdgefleetError as error:
        if error.code != ChangesError.code:
            raise
        say("It passed its build and its known answers. Compared with 1.0.0, it was refused:")
        say(str(error))
        say("")
    else:
        raise EdgefleetError("The wrong release was not refused.")


def _step(title: str) -> None:
    out.print(f"\n{title}", style="bold")


def _build(spec: Path, previous: Path | None, targets: list[str] = TARGETS) -> Path:
    folder = spec.with_suffix("")
    with watching() as watch:
        report = build(
            spec, targets, folder, previous=previous, progress=watch if out.is_terminal else None
        )
    if not report.passed:
        raise EdgefleetError(" ".join(it.reason or "" for it in report.artifacts))
    if previous is None:
        rows = [
            (it.target, it.precision, size(it.bytes or 0), f"{it.score:.0f}%")
            for it in report.artifacts
        ]
        print_table(("Target", "Precision", "Size", "Agrees with float"), rows)
    return folder


def _await_agents(client: Client) -> None:
    wait_until(lambda: all(it["online"] for it in client.devices()), "the agents to connect")


def _roll_out(client: Client, folder: Path) -> dict[str, Any]:
    release = client.publish(folder)
    started = client.start_rollout(
        f"{MODEL}:{release['version']}", soak_seconds=0, min_samples=0, waves=["100%"]
    )
    rollout = _await_end(client, started, "completed")
    models = {device["name"]: device["models"][MODEL] for device in client.devices()}
    rows = [
        (name, models[name]["target"], models[name]["runtime"], size(received))
        for name, received in _received(rollout).items()
    ]
    print_table(("Device", "Artifact", "Runtime", "Downloaded"), rows)
    say("")
    return rollout


def _await_end(client: Client, rollout: dict[str, Any], goal: str) -> dict[str, Any]:
    ended = client.wait_for_rollout(rollout["id"], timeout_seconds=TIMEOUT_SECONDS)
    if ended["state"] != goal:
        raise EdgefleetError(f"The rollout is {ended['state']}. {ended['reason']}")
    return ended


def _received(rollout: dict[str, Any]) -> dict[str, int]:
    return {device["name"]: device["bytes_received"] for device in rollout["devices"]}


def _show_predictions(fleet: LocalFleet, version: str) -> None:
    rows = []
    for agent in sorted(fleet.agents):
        answers = [fleet.predict(agent, MODEL, fleet.folder / "photos" / it) for it in SHOWN]
        if any(answer["version"] != version for answer in answers):
            raise EdgefleetError(f"{agent} does not serve {version}.")
        best = [answer["predictions"][0] for answer in answers]
        rows.append((agent, version, *(f"{it['label']} ({it['score']:.2f})" for it in best)))
    print_table(("Device", "Serves", *SHOWN), rows)


def _print_next_steps(fleet: LocalFleet, client: Client) -> None:
    photo = shlex.quote(f"@{fleet.folder / 'photos' / SHOWN[0]}")
    _step("It stays up, with traffic flowing, until Ctrl-C. This link logs in to the dashboard:")
    say(f"  {client.login_link(expires_in_seconds=LINK_SECONDS)}")
    say(f"The camera's live chart is then at {client.url}/devices/{WITH_CAMERA}")
    _step("In another terminal, with the environment active, try:")
    say(f"  export EDGEFLEET_URL={client.url}")
    say(f"  export EDGEFLEET_TOKEN=$(cat {shlex.quote(str(fleet.token_file))})")
    say("  edgefleet device show this-cpu")
    say("  edgefleet counts --step 1m")
    say(f"  curl --data-binary {photo} {fleet.agents['this-cpu']}/v1/models/{MODEL}/predict")


def _send_traffic(fleet: LocalFleet) -> None:
    """Sends a few photos a second, so that the dashboard's charts move."""
    while True:
        photo = fleet.folder / "photos" / random.choice(assets.PHOTOS)
        with suppress(EdgefleetError, httpx.HTTPError):  # The user may be trying a fault.
            fleet.predict(random.choice(list(fleet.agents)), MODEL, photo)
        time.sleep(random.expovariate(5))
