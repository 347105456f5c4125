"""Where the agent is installed, and how the installer runs commands and writes files."""

from __future__ import annotations

import os
import pwd
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

USER, SERVICE = "edgefleet", "edgefleet-agent"
# They own the TPM, microphones, cameras and accelerators. CUDA on a Jetson needs the last two.
GROUPS = ("tss", "audio", "video", "render")
HOME = Path("/opt/edgefleet")
PYTHON, AGENT, COPY = HOME / "bin/python", HOME / "bin" / SERVICE, HOME / "installer.py"
COMMAND = Path("/usr/local/bin", SERVICE)  # A link, so that people need not know HOME.
CONFIG = Path("/etc/edgefleet/agent.toml")
STATE, CACHE = Path("/var/lib", SERVICE), Path("/var/cache", SERVICE)


class InstallError(Exception):
    pass


def run(*command: object, **options: Any) -> str:
    words = list(map(str, command))
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", cwd="/", **options
    )
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip())[-2000:]
        raise InstallError(f"{Path(words[0]).name} failed:\n{said}")
    return str(done.stdout)


def succeeds(*command: object) -> bool:
    with suppress(InstallError, FileNotFoundError):
        run(*command)
        return True
    return False


def read_text(path: Path) -> str:
    return path.read_text("utf-8", "surrogateescape") if path.is_file() else ""


def write_text(path: Path, text: str, *, secret: bool = False) -> None:
    """Replaces a file whole. Only root and the agent can read a secret one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
        draft.write(text.encode(errors="surrogateescape"))
        draft.flush()
        os.fchown(draft.fileno(), 0, pwd.getpwnam(USER).pw_gid if secret else 0)
        os.fchmod(draft.fileno(), 0o640 if secret else 0o644)
        os.fsync(draft.fileno())
    Path(draft.name).replace(path)


def say(text: str) -> None:
    print(text, flush=True)
