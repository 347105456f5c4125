"""Prepares the system for the agent's service, and removes it again."""

from __future__ import annotations

import grp
import hashlib
import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from edgefleet_server.installer.board.packages import own_packages
from edgefleet_server.installer.board.system import (
    AGENT,
    CACHE,
    COMMAND,
    CONFIG,
    GROUPS,
    HOME,
    SERVICE,
    STATE,
    USER,
    read_text,
    run,
    say,
    succeeds,
    write_text,
)

STARTED_WITH = HOME / "started-with"
TOKEN_FILE = STATE / "join-token"  # There the agent can erase it, once it has enrolled.
TPM = Path("/dev/tpmrm0")
UNIT = Path(f"/etc/systemd/system/{SERVICE}.service")
RULES = Path("/etc/udev/rules.d/60-edgefleet.rules")
RULES_TEXT = """\
# Lets Edgefleet's agent use accelerators and the TPM. A rule with a higher number overrides these.
KERNEL=="ethosu[0-9]*", GROUP="video", MODE="0660"
KERNEL=="kfd|rknpu|fastrpc-cdsp", GROUP="render", MODE="0660"
SUBSYSTEM=="accel", GROUP="render", MODE="0660"
KERNEL=="tpmrm[0-9]*", GROUP="tss", MODE="0660"
"""
NODES = ("ethosu*", "kfd", "rknpu", "fastrpc-cdsp", "accel/*", "tpmrm*")


def add_tpm_tools() -> None:
    if shutil.which("tpm2"):
        return
    say("Installing tpm2-tools, with which the agent seals its key to a TPM.")
    apt = ("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-oDPkg::Lock::Timeout=60")
    command = (*apt, "install", "--no-install-recommends", "--no-remove", "tpm2-tools")
    if not (succeeds(*command) or (succeeds(*apt, "update") and succeeds(*command))):
        say("That failed. The disk is not protected until you install tpm2-tools.")


def add_user() -> None:
    for group in GROUPS:
        run("groupadd", "--system", "--force", group)
    if not succeeds("id", USER):
        home = ("--home-dir", CACHE, "--no-create-home")
        run("useradd", "--system", "--user-group", "--shell", "/bin/false", *home, USER)
    run("usermod", "--append", "--groups", ",".join(GROUPS), USER)
    write_text(RULES, RULES_TEXT)
    succeeds(
        "udevadm", "control", "--reload"
    )  # It fails in a container or an image, and is not needed.
    for node in (it for pattern in NODES for it in Path("/dev").glob(pattern)):
        succeeds("udevadm", "trigger", "--settle", f"--name-match={node}")
    STATE.mkdir(0o700, exist_ok=True)
    shutil.chown(STATE, USER, USER)


def configure(url: str, first_boot_token: str | None) -> None:
    """Adds the settings that the file lacks, and changes none that it has."""
    settings, text = {"state": str(STATE)}, read_text(CONFIG).lstrip("\ufeff")
    if (proxy := getproxies().get("https")) and not proxy_bypass(urlsplit(url).netloc):
        settings["proxy"] = proxy
    if first_boot_token:
        write_text(TOKEN_FILE, f"{first_boot_token}\n", secret=True)
        shutil.chown(TOKEN_FILE, USER)
        settings["join_token_file"] = str(TOKEN_FILE)
    own_keys = re.split(r"(?m)^\s*\[", text)[0]  # A label may be named state too.
    present = re.findall(r"""(?m)^[\s"']*(\w+)[\s"']*=""", own_keys)
    if missing := {key: it for key, it in settings.items() if key not in present}:
        lines = "".join(f"{key} = {json.dumps(it)}\n" for key, it in missing.items())
        write_text(CONFIG, lines + text, secret=True)


def what_the_service_runs() -> str:
    """A digest of all that a restart would change. While it holds, the models are left alone."""
    records = [it for folder in own_packages() for it in Path(folder).glob("*.dist-info/RECORD")]
    groups = sorted(it.gr_name for it in grp.getgrall() if USER in it.gr_mem)
    is_shared = "packages = true" in read_text(HOME / "pyvenv.cfg")
    texts = [read_text(it) for it in (*sorted(records), UNIT)]
    changed = CONFIG.stat().st_mtime_ns  # Not its text: anyone may read this, and guess a password.
    return hashlib.sha256(json.dumps([texts, groups, is_shared, changed]).encode()).hexdigest()


def uninstall(purge: bool) -> int:
    if UNIT.exists():
        succeeds("systemctl", "disable", SERVICE)
        succeeds("systemctl", "stop", SERVICE)
    for file in (UNIT, RULES, *([CONFIG] if purge else [])):
        file.unlink(missing_ok=True)
    if COMMAND.is_symlink() and COMMAND.readlink() == AGENT:
        COMMAND.unlink()
    succeeds("systemctl", "daemon-reload")
    for folder in (CACHE, *([STATE] if purge else []), HOME):
        if folder.exists():
            shutil.rmtree(folder)
    if purge:
        succeeds("userdel", USER)
        with suppress(OSError):  # A server may keep a file there too.
            CONFIG.parent.rmdir()
        say("Removed the agent, its models and its key. Revoke the device on the server.")
    else:
        say(f"Removed the agent. {STATE} and {CONFIG} stay, for the next install.")
    return 0
