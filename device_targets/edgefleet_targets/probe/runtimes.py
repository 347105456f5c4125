"""Asks a runtime what it can do, in a child process.

An import can crash or hang on a broken driver, and its memory is never given back.
"""

import subprocess
import sys

import msgspec

from edgefleet_common.errors import UnavailableError
from edgefleet_targets.runtimes import RuntimeInfo, load_adapter

TIMEOUT_SECONDS = 120
_CHILD = f"import sys; from {__name__} import report; report(sys.argv[1])"


def probe_runtime(name: str) -> RuntimeInfo:
    try:
        # From the root folder, so that no module in the caller's folder can shadow ours.
        child = subprocess.run(
            [sys.executable, "-c", _CHILD, name],
            capture_output=True,
            cwd="/",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return RuntimeInfo(problem=f"{name} did not start within {TIMEOUT_SECONDS} s.")
    if child.returncode != 0:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return RuntimeInfo(problem=f"{name} crashed with status {child.returncode}. {last_words}")
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=RuntimeInfo)


def report(name: str) -> None:
    try:
        info = load_adapter(name).probe()
    except UnavailableError as error:
        info = RuntimeInfo(problem=str(error))
    print(f"\n{msgspec.json.encode(info).decode()}")
