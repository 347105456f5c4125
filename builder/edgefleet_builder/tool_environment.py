"""Runs a tool in its own virtual environment, where its packages cannot clash with ours."""

import fcntl
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from edgefleet_builder.cache_folder import cache_folder
from edgefleet_builder.errors import RefusedError, one_line
from edgefleet_ota.formats import digest_of

ONNX2TF = "2.6.9"
TIMEOUT_SECONDS = 1800
PIP_INSTALL = ("-Im", "pip", "install", "--quiet", "--no-compile")


def tool_environment(
    name: str, installs: Sequence[Sequence[str]], before_install: Callable[[], None] = lambda: None
) -> Path:
    """Returns the environment's Python. On first use, it runs `pip install` for each entry.

    `before_install` may raise, to forbid that.
    """
    key = digest_of(repr((sys.base_prefix, sys.version, installs)).encode())[:12]
    folder = cache_folder() / "environments" / f"{name}-{key}"
    python, finished = folder / "bin" / "python", folder / "finished"
    if finished.exists():
        return python
    before_install()
    what = f"Cannot install {name} in {folder}"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not finished.exists():
                run_tool([sys.executable, "-m", "venv", "--clear", folder], what, folder.parent)
                for arguments in installs:
                    run_tool([python, *PIP_INSTALL, *arguments], what, folder)
                finished.touch()
    except OSError as error:
        advice = "Set EDGEFLEET_CACHE to a folder that can be written."
        raise RefusedError(f"{what}: {error.strerror}. {advice}") from error
    return python


def run_tool(
    command: Sequence[str | Path], failure: str, folder: Path, seconds: int = TIMEOUT_SECONDS
) -> str:
    """Runs a command, and returns its output.

    Raises RefusedError, with `failure` and the last line of that output.
    """
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
            text=True,
            errors="replace",
        )
    except subprocess.TimeoutExpired as error:
        raise RefusedError(f"{failure}: it took over {seconds // 60} minutes.") from error
    if done.returncode != 0:
        last_line = done.stdout.strip().rpartition("\n")[2]
        raise RefusedError(f"{failure}: {one_line(last_line) or f'status {done.returncode}'}")
    return done.stdout
