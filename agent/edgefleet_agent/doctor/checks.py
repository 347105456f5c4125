"""The doctor's checks, each of which tries the real thing."""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from edgefleet_agent.cameras.reader import CameraError, Reader, opening
from edgefleet_agent.serving import children, wire
from edgefleet_ota.messages import MAX_TEXT, CheckResult, Protection
from edgefleet_ota.settings.values import Camera
from edgefleet_targets.capabilities import Capabilities
from edgefleet_targets.chat.spec import LLAMA_CPP
from edgefleet_targets.profiles import builtin_targets
from edgefleet_targets.runtimes import BUILTIN, NO_CPU

MODEL_SECONDS = 180  # TensorRT builds an engine even for a tiny model.
LEAST_DISK_BYTES = 50 * 10**6
UNANSWERED = "getting no answer from its server, although the broker let it in"
IDLE = "It is idle, so models run on the CPU."
UNTRIED = "No model was tried, as only its maker's compiler can write one."
_CAMERA_MENDS = {
    "Permission denied": "Put the agent's user in the group that owns it, usually video or audio.",
    "No such file": "Plug it in, or correct its source.",
    "busy": "Stop the other program that uses it.",
    "Unauthorized": "Correct the user and the password in its source.",
    "Install ": "",
    "libcamera://": "",
    "listen = true": "",
}


class Attempt(msgspec.Struct, frozen=True):
    """Where to run a tiny model."""

    runtime: str
    processor: str
    accelerator: str = ""
    present: tuple[str, ...] = ()  # Every kind of accelerator that the device has.
    is_offered: bool = True  # The runtime lists the processor.


def check_hardware(found: Capabilities) -> Iterator[CheckResult]:
    """Runs a tiny model on each built-in runtime that is installed, and on each accelerator."""
    if all(it.is_missing for it in found.runtimes.values()):
        advice = "Install Edgefleet's extra onnxruntime, or the runtime for this board."
        yield _result("runtime", False, f"None is installed, so no model can run. {advice}")
    for name, runtime in found.runtimes.items():
        if name in BUILTIN and runtime.version and name not in NO_CPU:
            yield _check_model(f"runtime {name}", Attempt(name, "cpu"), found)
        elif name in BUILTIN and not (runtime.version or runtime.is_missing):
            yield _result(f"runtime {name}", False, runtime.problem or "")
    if llama := found.runtimes.get(LLAMA_CPP):
        starts = f"Its server starts: {llama.version}, on {' and '.join(llama.processors)}."
        yield _result(f"runtime {LLAMA_CPP}", not llama.problem, llama.problem or starts)
    present = tuple(found.hardware.accelerators)
    for target in builtin_targets().values():
        if (kind := target.needs.accelerator) and kind in present:
            is_offered = target.processor in found.runtimes[target.runtime].processors
            attempt = Attempt(target.runtime, target.processor, kind, present, is_offered)
            yield _check_model(f"accelerator {kind}", attempt, found)


def check_disk(folder: Path) -> CheckResult:
    folder = next(it for it in (folder, *folder.parents) if it.exists())
    if not os.access(folder, os.W_OK):
        advice = "Mount it for writing, and give it to the agent's user."
        return _result("disk", False, f"The agent cannot write to {folder}. {advice}")
    free = shutil.disk_usage(folder).free
    advice = " Make room, or updates will wait." * (free < LEAST_DISK_BYTES)
    return _result("disk", not advice, f"{folder} has {free / 1e6:,.0f} MB free.{advice}")


def check_server(state: str) -> CheckResult:
    advice = "Check the network, and that the server's MQTT port is open. Models serve meanwhile."
    if "its key is sealed" in state:
        advice = "See the check of sealing."
    elif state == UNANSWERED:
        advice = "Check that the server runs, and look for it in `edgefleet device list --revoked`."
    ok, said = state.startswith("connected"), f"The device is {state.rstrip('.')}."
    return _result("server", ok, said if ok else f"{said} {advice}")


def check_sealing(protection: Protection) -> CheckResult:
    return _result("sealing", protection.ok, protection.detail)


def check_camera(name: str, problem: str | None) -> CheckResult:
    if problem is None:
        return _result(f"camera {name}", True, "It gives frames.")
    mends = (mend for words, mend in _CAMERA_MENDS.items() if words in problem)
    mend = next(mends, "Check that it is on and connected, and its source and options.")
    return _result(f"camera {name}", False, f"{problem} {mend}")


def camera_problem(camera: Camera) -> str | None:
    """Opens a camera that no agent is reading, and waits for one frame."""
    try:
        with closing(Reader(opening(camera))) as reader:
            reader.next_frame()
    except CameraError as error:
        return str(error)
    return None


def _check_model(name: str, attempt: Attempt, found: Capabilities) -> CheckResult:
    said: list[str] = []  # The advice, and then the fault.
    fault = "It crashed."
    try:
        with _child("edgefleet_agent.doctor.tiny_model_main", MODEL_SECONDS) as link:
            link.sendall(msgspec.json.encode(attempt))
            with link.makefile("rb") as lines:
                while len(said) < 2 and (line := lines.readline()):
                    said.append(msgspec.json.decode(line, type=str))
    except TimeoutError:
        fault = f"It gave no answer within {MODEL_SECONDS} s."
    except ConnectionError:
        pass
    runtime = found.runtimes[attempt.runtime]
    if not (fault := said[1] if said[1:] else fault):
        where = f"{attempt.processor}, with {attempt.runtime} {runtime.version}"
        return _result(name, True, f"A tiny model ran on {where}.")
    if fault == IDLE:
        return _result(f"idle {name}", True, f"{IDLE} {said[0]}")
    if fault == UNTRIED:
        ready = f"Its driver and {attempt.runtime} {runtime.version} are installed."
        return _result(name, True, f"{ready} {UNTRIED}")
    if runtime.is_missing:  # The general advice, to install the extra, would be wrong here.
        fault = f"{attempt.runtime} is not installed."
    return _result(name, False, " ".join([f"{fault[:300].rstrip('. ')}.", *said[:1]]))


@contextmanager
def _child(module: str, seconds: float) -> Iterator[socket.socket]:
    link, theirs = wire.pair()
    with link:
        with theirs:
            process = children.spawn(module, theirs)
        try:
            link.settimeout(seconds)
            yield link
        finally:
            process.kill()
            process.communicate()


def _result(name: str, ok: bool, detail: str) -> CheckResult:
    return CheckResult(name, ok, detail.strip()[:MAX_TEXT])
