"""Finds llama.cpp's programs, and asks what they can use."""

import os
import re
import shutil
import subprocess
from functools import cache

from edgefleet_common.errors import UnavailableError
from edgefleet_targets.runtimes import MissingRuntimeError, RuntimeInfo

FOLDER_VARIABLE = "EDGEFLEET_LLAMA_CPP"
SERVER = "llama-server"
PRECISIONS = ("int8", "fp16", "fp32")
TIMEOUT_SECONDS = 60


def find_program(name: str) -> str:
    if found := shutil.which(name, path=os.environ.get(FOLDER_VARIABLE) or None):
        return os.path.abspath(found)  # noqa: PTH100 - A link keeps its own name.
    raise MissingRuntimeError(
        f"llama.cpp's {name} is not installed. Language models need it on the PATH, or in the "
        f"folder that {FOLDER_VARIABLE} names."
    )


def environment() -> dict[str, str]:
    """Without llama.cpp's own variables, which could make it log prompts or open a port."""
    return {key: it for key, it in os.environ.items() if not key.startswith("LLAMA_")}


def probe() -> RuntimeInfo:
    try:
        server = find_program(SERVER)
        processors = ("cpu", "gpu") if gpus(server) else ("cpu",)
        return RuntimeInfo(version_of(server), dict.fromkeys(processors, PRECISIONS))
    except UnavailableError as error:
        return RuntimeInfo(problem=str(error), is_missing=isinstance(error, MissingRuntimeError))


@cache
def version_of(server: str) -> str:
    """Its number and, as some packagers leave that at 1, its commit."""
    found = re.search(r"^version: (\S+)(?: \((\w+)\))?", _ask(server, "--version"), re.MULTILINE)
    return "+".join(filter(None, found.groups()))[:64] if found else "unknown"


def gpus(server: str) -> list[str]:
    return [it for it in devices(server) if it not in ("BLAS", "CPU")]


def devices(server: str) -> list[str]:
    return re.findall(r"^\s+(\w+): .* MiB free\)", _ask(server, "--list-devices"), re.MULTILINE)


def _ask(server: str, option: str) -> str:
    try:
        done = subprocess.run(
            [server, option],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment(),
            cwd="/",  # It loads back ends from the folder that it starts in.
            timeout=TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"{SERVER} does not start: {error}.") from error
    said = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        raise UnavailableError(f"{SERVER} ends with status {done.returncode}. {said[-200:]}")
    return said
