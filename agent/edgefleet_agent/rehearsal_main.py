"""The new agent's side of a rehearsal. It has no link to the server, and writes only to copies."""

import socket
import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import msgspec

import edgefleet_agent.cli
from edgefleet_agent.api.server import serve
from edgefleet_agent.device import Device
from edgefleet_agent.selfupdate import records
from edgefleet_agent.selfupdate.handover import MAX_MESSAGE_BYTES
from edgefleet_agent.selfupdate.rehearsal import RehearsalPlan, RehearsalResult, prove_model
from edgefleet_agent.serving.children import run_as_child
from edgefleet_agent.serving.worker import CANDIDATE_OOM_SCORE
from edgefleet_agent.settings import Settings
from edgefleet_agent.state.sealing.vault import LockedError
from edgefleet_agent.update.prover import UnfitError
from edgefleet_common.listen import LOOPBACK, listen
from edgefleet_ota.formats import decode
from edgefleet_ota.messages import MAX_TEXT, Problem


def rehearse(link: socket.socket) -> None:
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(CANDIDATE_OOM_SCORE))
    plan, problem = decode(link.recv(MAX_MESSAGE_BYTES), RehearsalPlan, "rehearsal's plan"), None
    folder, stop = Path(plan.folder), threading.Event()
    settings = Settings(
        threads=plan.threads, allow_code=plan.allow_code, tpm=plan.tpm, seal_models=plan.seal_models
    )
    with closing(Device(folder, settings)) as device:
        device.sealer.unlock()
        listener = listen(LOOPBACK, 0)
        port = listener.getsockname()[1]
        api = threading.Thread(target=serve, args=(device, [listener], None, stop), daemon=True)
        api.start()
        try:
            if (vault := device.keystore.vault).has_key and not vault.is_open:
                raise UnfitError(Problem(LockedError.code, f"It gets no key. {vault.reason}"))
            for name in plan.processors:  # One at a time, to bound the memory.
                _try_model(device, name, plan, port)
        except UnfitError as error:
            problem = Problem.of(error)
        finally:
            stop.set()
    records.copy(folder, folder)
    result = RehearsalResult(code_path=edgefleet_agent.cli.__file__, problem=problem)
    link.send(msgspec.json.encode(result))


def _try_model(device: Device, name: str, plan: RehearsalPlan, port: int) -> None:
    running = prove_model(device.prover, name, device.stopping.check, plan.seconds)
    try:
        now, before = running.worker.loaded.execution.processor, plan.processors[name]
        if running.fallback_reason and now != before:
            message = f"It takes {name} off the {before}. {running.fallback_reason}"
            raise UnfitError(Problem("fallback", message[:MAX_TEXT]))
        sample = device.slots.artifact(name, running.installed).known_input()
        with closing(HTTPConnection(LOOPBACK, port)) as api:
            api.request("POST", f"/v1/models/{name}/predict", sample)
            if (reply := api.getresponse()).status != 200:
                said = reply.read(300).decode(errors="replace")
                message = f"Its API answered a request to {name} with {reply.status}: {said}"
                raise UnfitError(Problem("errors", message))
    finally:
        running.worker.stop()


if __name__ == "__main__":
    run_as_child(rehearse)
