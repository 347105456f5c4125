"""Times a model in a new process, where the builder's own memory and threads cannot count."""

import subprocess
import sys
import time
from collections.abc import Callable
from copy import copy
from functools import partial
from itertools import cycle
from pathlib import Path

import msgspec
import numpy as np
import psutil

from edgefleet_builder.report import Performance
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.release import read_release
from edgefleet_targets.pipeline import Execution, Pipeline, PipelineSpec, open_runtime
from edgefleet_targets.probe import probe_cpu
from edgefleet_targets.profiles import Target
from edgefleet_targets.runtimes import Runtime, load_adapter
from edgefleet_targets.tensors import Tensors

BATCHES = (4, 8)
LEAST_RUNS, MAX_RUNS = 3, 200
SECONDS = 0.8
TIMEOUT_SECONDS = 600
_CHILD = f"from {__name__} import main; main()"


class ProgramTimingRequest(msgspec.Struct, frozen=True, tag=True):
    release: str
    target: str
    samples: list[bytes]


class TimingRequest(msgspec.Struct, frozen=True, tag=True):
    target: Target
    model: str
    pipeline: PipelineSpec
    sample: bytes
    tokenizer: str | None


def measure(request: TimingRequest | ProgramTimingRequest) -> Performance | None:
    """Times a model. Returns None if that fails, which is no reason to fail its build."""
    try:
        child = subprocess.run(
            [sys.executable, "-c", _CHILD],
            input=msgspec.json.encode(request),
            capture_output=True,
            cwd="/",  # So that no module in the caller's folder can shadow ours.
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError:
        return None
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=Performance)


def describe_hardware(execution: Execution) -> str:
    machine = probe_cpu().cpu_model or "this machine"
    kind = "a stand-in CPU" if execution.stand_in else "this kind of hardware"
    return f"on {kind} ({machine}, {execution.runtime} {execution.runtime_version})"


def main() -> None:
    """Runs in the new process: reads a request from standard input, and prints the result."""
    request = msgspec.json.decode(
        sys.stdin.buffer.read(), type=TimingRequest | ProgramTimingRequest
    )
    result = _time_model(request) if isinstance(request, TimingRequest) else _time_program(request)
    print(f"\n{msgspec.json.encode(result).decode()}")


def _time_model(request: TimingRequest) -> Performance:
    load_adapter(request.target.cpu_runtime)
    before = psutil.Process().memory_info().rss
    runtime, execution = open_runtime(request.target, Path(request.model), on_cpu=True, threads=1)
    tokenizer = Path(request.tokenizer) if request.tokenizer else None
    inputs = Pipeline(request.pipeline, (), runtime, tokenizer).prepare(request.sample).tensors
    result = _performance(_times(partial(runtime.infer, inputs), SECONDS), before, execution)
    batches = _batch_throughput(runtime, inputs) if request.pipeline.batch else {}
    return msgspec.structs.replace(result, throughput=result.throughput | batches)


def _time_program(request: ProgramTimingRequest) -> Performance:
    artifact = read_release(Path(request.release))[request.target]
    load_adapter(artifact.manifest.target.cpu_runtime)
    before = psutil.Process().memory_info().rss
    program, execution = artifact.open_program(on_cpu=True, threads=1, allow_code=True)
    items = cycle(map(program.read, request.samples))
    for _ in request.samples:  # So that decoding is not timed.
        next(items)
    times = _times(lambda: program.answer(copy(next(items))), SECONDS, len(request.samples))
    return _performance(times, before, execution)


def _performance(times: list[float], memory_before: int, execution: Execution) -> Performance:
    p50, p95, p99 = (round(float(ms), 3) for ms in np.percentile(times, [50, 95, 99]))
    throughput = {"1": round(1000 / float(np.median(times)), 1)}
    memory, method = max(0, _peak_memory() - memory_before), describe_hardware(execution)
    return Performance(p50, p95, p99, len(times), throughput, memory, method, execution.stand_in)


def _batch_throughput(runtime: Runtime, inputs: Tensors) -> dict[str, float]:
    found = {}
    for size in BATCHES if all(info.shape[:1] == (-1,) for info in runtime.inputs) else ():
        batch = {name: value.repeat(size, axis=0) for name, value in inputs.items()}
        try:
            found[str(size)] = round(
                1000 * size / float(np.median(_times(partial(runtime.infer, batch), 0.3))), 1
            )
        except EdgefleetError:  # The batch is open in name only.
            break
    return found


def _times(run: Callable[[], object], seconds: float, least: int = LEAST_RUNS) -> list[float]:
    run()
    times: list[float] = []
    while len(times) < least or (len(times) < MAX_RUNS and sum(times) < 1000 * seconds):
        start = time.perf_counter()
        run()
        times.append(1000 * (time.perf_counter() - start))
    return times


def _peak_memory() -> int:
    """Reads this process's peak memory. getrusage would include the parent's peak."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024
