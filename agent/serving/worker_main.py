"""The worker process: loads one artifact, proves it, then answers until its supervisor goes."""

import fcntl
import os
import signal
import socket
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from agent.serving.wire import Answer, Load, Loaded, Refusal, receive, send
from device_targets.errors import EdgefleetError, ModelError
from device_targets.pipeline import Pipeline
from ota.known_answers import check_known_answers
from ota.manifest import manifest_path, parse_manifest
from ota.release import Artifact

TIMED_RUNS = 7


def serve(link: socket.socket) -> None:
    request, _ = receive(link)
    assert isinstance(request, Load)
    try:
        pipeline, loaded = _load(request)
    except Exception as error:  # noqa: BLE001 - Whatever it is, the supervisor must hear of it.
        send(link, _refusal(error))
        return
    send(link, loaded)
    while True:
        _, data = receive(link)
        try:
            prepared = pipeline.prepare(data)
            start = time.perf_counter()
            predictions = pipeline.answer(prepared)
            reply = Answer((time.perf_counter() - start) * 1000), msgspec.json.encode(predictions)
        except Exception as error:  # noqa: BLE001
            send(link, _refusal(error))
        else:
            send(link, *reply)


def _load(request: Load) -> tuple[Pipeline, Loaded]:
    release = Path(request.release)
    manifest = parse_manifest((release / manifest_path(request.target)).read_bytes())
    cache = release / ".cache" if os.access(release, os.W_OK) else None
    pipeline, execution = Artifact(release, manifest).open(
        on_cpu=request.on_cpu, threads=request.threads, cache=cache
    )
    milliseconds = None
    if request.check_answers:
        check_known_answers(manifest.known_answers, pipeline, release)
        if request.measure:
            milliseconds = _time(pipeline, release / manifest.known_answers.cases[0].file)
    return pipeline, Loaded(execution, milliseconds)


def _time(pipeline: Pipeline, sample: Path) -> float:
    prepared, times = pipeline.prepare(sample.read_bytes()), []
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        pipeline.answer(prepared)
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, EdgefleetError):
        return Refusal(error.code, str(error))
    return Refusal(ModelError.code, f"{type(error).__name__}: {error}")


def _die_with_the_supervisor() -> None:
    """Standard input is a pipe that it never writes to. Its closing raises SIGIO, which kills.

    That works even in the middle of a native call, such as a long engine build.
    """
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
    # A shutdown signals every process. Dying first would look like the model's fault.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


if __name__ == "__main__":
    _die_with_the_supervisor()
    with suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
