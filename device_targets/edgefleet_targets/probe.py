"""Finds out what this machine can do: its processor, and what each runtime adapter finds.

Each adapter is asked in a child process, because a vendor's library can crash or hang on a broken
driver, and never gives its memory back.
"""

import os
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from edgefleet_common.errors import UnavailableError
from edgefleet_targets.capabilities import Capabilities, Hardware, hardware_gap
from edgefleet_targets.chat.spec import LLAMA_CPP
from edgefleet_targets.profiles import Target
from edgefleet_targets.runtimes import (
    BUILTIN,
    NO_CPU,
    MissingRuntimeError,
    RuntimeInfo,
    adapter_modules,
    find_accelerators,
    load_adapter,
    read_system_file,
    setup_of,
)
from edgefleet_targets.runtimes.llama_cpp import programs as llama_cpp

# The features that bear on inference. The full list would cost a kilobyte in every greeting.
FEATURES = frozenset(
    {"avx2", "fma", "f16c", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8"}
    | {"asimd", "asimdhp", "asimddp", "i8mm", "bf16", "sve", "sve2"}
)
TIMEOUT_SECONDS = 120
ROOT = Path("/")
_CHILD = f"import sys; from {__name__} import report; report(sys.argv[1])"
_MARK = b"edgefleet found: "  # A vendor's library may print too.


class Findings(msgspec.Struct, frozen=True):
    """What one adapter found."""

    accelerators: dict[str, str] = {}
    runtime: RuntimeInfo = RuntimeInfo()


def probe(stand_in: str | None = None) -> Capabilities:
    names = [it for it in adapter_modules() if it not in NO_CPU or find_accelerators(it, ROOT)]
    found = {name: probe_adapter(name) for name in sorted(names)}
    accelerators = {kind: text for it in found.values() for kind, text in it.accelerators.items()}
    hardware = replace(probe_cpu(), accelerators=accelerators)
    runtimes = {name: it.runtime for name, it in found.items()}
    if not (programs := llama_cpp.probe()).is_missing:  # They are processes of their own.
        runtimes[LLAMA_CPP] = programs
    return Capabilities(hardware, runtimes, stand_in)


def probe_cpu(root: Path = ROOT) -> Hardware:
    """The processor and the memory, without accelerators."""
    lines = read_system_file(root / "proc/cpuinfo")
    cpu = dict(re.findall(r"^(.+?)[ \t]*:[ \t]*(.*)$", lines, re.MULTILINE))
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    board = read_system_file(root / "sys/firmware/devicetree/base/model")
    return Hardware(
        architecture=platform.machine(),
        cpu_model=board or cpu.get("model name", ""),
        cpu_features=tuple(sorted(FEATURES.intersection(flags))),
        cores=len(os.sched_getaffinity(0)),
        memory_bytes=psutil.virtual_memory().total,
    )


def missing_hardware(target: Target, root: Path = ROOT) -> str | None:
    """Why this machine is not the target's own hardware, or None if it is.

    Another plugin's adapter is asked only as a last resort, and in a child process.
    """
    wanted, found = target.needs.accelerator, dict[str, str]()
    nearest = dict.fromkeys([target.runtime, *BUILTIN])
    for name in (*nearest, *sorted(adapter_modules().keys() - nearest)) if wanted else ():
        if wanted not in found:
            is_near = name in nearest
            found |= find_accelerators(name, root) if is_near else _found_by_child(name)
    return hardware_gap(target, replace(probe_cpu(root), accelerators=found))


@cache  # A build opens hundreds of models.
def _found_by_child(name: str) -> dict[str, str]:
    return probe_adapter(name).accelerators


def probe_adapter(name: str) -> Findings:
    command, problem = [sys.executable, "-c", _CHILD, name], None
    try:
        # From the root folder, so that no module in the caller's folder can shadow ours.
        child = subprocess.run(command, capture_output=True, cwd="/", timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        output, problem = error.stdout or b"", f"{name} did not start within {TIMEOUT_SECONDS} s."
    else:
        output, last_line = child.stdout, child.stderr.strip().rpartition(b"\n")[2]
        if child.returncode != 0:
            said = last_line.decode(errors="replace")
            problem = f"{name} crashed with status {child.returncode}. {said}"
    reports = [it.removeprefix(_MARK) for it in output.splitlines() if it.startswith(_MARK)]
    found = msgspec.json.decode(reports[-1], type=Findings) if reports else Findings()
    return replace(found, runtime=RuntimeInfo(problem=problem)) if problem else found


def report(name: str) -> None:
    """Runs in the child. The hardware goes first, so that it is known even if the runtime dies."""
    _print(found := Findings(find_accelerators(name, ROOT)))
    try:
        info = load_adapter(name).probe()
    except MissingRuntimeError as error:
        # The extra brings a build for the CPU, which would hide an accelerator's own.
        setups = [setup_of(name, kind, found.accelerators) for kind in found.accelerators]
        advice = [f"{name} is not installed. {it.advice}" for it in setups if it]
        info = RuntimeInfo(problem=advice[0] if advice else str(error), is_missing=True)
    except UnavailableError as error:
        info = RuntimeInfo(problem=str(error))
    _print(replace(found, runtime=info))


def _print(found: Findings) -> None:
    print(f"\n{_MARK.decode()}{msgspec.json.encode(found).decode()}", flush=True)
