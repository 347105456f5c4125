"""The installer's steps, and its options."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import getproxies

from edgefleet_server.installer.board.enrolling import USED_UP, check_membership, enrol
from edgefleet_server.installer.board.packages import install_packages
from edgefleet_server.installer.board.runtimes import EXTRAS, PROPRIETARY
from edgefleet_server.installer.board.server import Server
from edgefleet_server.installer.board.service import (
    STARTED_WITH,
    TPM,
    UNIT,
    add_tpm_tools,
    add_user,
    configure,
    uninstall,
    what_the_service_runs,
)
from edgefleet_server.installer.board.system import (
    AGENT,
    COMMAND,
    COPY,
    SERVICE,
    STATE,
    InstallError,
    read_text,
    run,
    say,
    write_text,
)


def install(args: argparse.Namespace) -> int:
    if not shutil.which("systemctl") or not (args.image or Path("/run/systemd/system").is_dir()):
        raise InstallError("This needs a running systemd. To prepare an image, add --image.")
    server = Server(args.token)
    python, machine = f"cp3{sys.version_info[1]}", platform.machine()
    with server.open(f"wheels?python={python}&architecture={machine}") as reply:
        offer = json.load(reply)
    if not offer["can_enrol"] and not (STATE / "identity.json").exists():
        raise InstallError(USED_UP)
    if all(it["name"] != "edgefleet" for it in offer["wheels"]):
        advice = "Add one with `edgefleet wheel add`."
        raise InstallError(
            f"The server has no wheel of Edgefleet for {python} on {machine}. {advice}"
        )
    install_packages(server, offer["wheels"], args.extra, args.accept_terms)
    with server.open("script") as reply:
        write_text(COPY, reply.read().decode())
    with suppress(OSError):  # Another installation may have the name, or /usr be read-only.
        COMMAND.symlink_to(AGENT)
    if args.image or TPM.exists():
        add_tpm_tools()
    add_user()
    configure(server.url, args.token if args.image else None)
    write_text(UNIT, run(AGENT, "unit"))
    run("systemctl", "enable", SERVICE)
    if args.image:
        write_text(STARTED_WITH, what_the_service_runs())
        say("Installed. Each board that boots from this image enrols under a name of its own.")
        return 0
    device = enrol(args.token, args.name, has_a_use_left=offer["can_enrol"])
    run("systemctl", "daemon-reload")
    runs = what_the_service_runs()  # Held against a file, as an earlier line may have been cut.
    run("systemctl", "start" if runs == read_text(STARTED_WITH) else "restart", SERVICE)
    write_text(STARTED_WITH, runs)
    say("The agent is running. Checking this board:")
    status = subprocess.run([AGENT, "doctor", "--state", STATE], cwd="/").returncode
    check_membership(server, device)  # Late, as a restored server must first hear from it.
    if status:
        say(f"It is installed and enrolled. Mend what failed, and run `{AGENT} doctor` as root.")
    return status


def _arguments() -> argparse.Namespace:
    job = "Installs Edgefleet's agent on this board, enrols it and starts it. It is safe to repeat."
    parser = argparse.ArgumentParser("installer", description=job)
    add = parser.add_argument
    add("token", nargs="?", metavar="JOIN_TOKEN")
    add("--name", help="default: the host name, with a suffix if that is taken")
    add("--extra", action="append", default=[], choices=[*EXTRAS, "text"], help="may be repeated")
    terms = "install that maker's runtime for its NPU, whose terms you have read and accept"
    add("--accept-terms", action="append", default=[], choices=[*PROPRIETARY], help=terms)
    add("--image", action="store_true", help="start nothing: each copy enrols at its first boot")
    add("--uninstall", action="store_true", help="remove the agent, but not its identity or models")
    add("--purge", action="store_true", help="remove those too, its configuration and its user")
    args = parser.parse_args()
    if not (args.token or args.uninstall or args.purge):
        parser.error("give a join token, or --uninstall")
    if args.image and (args.name or (STATE / "identity.json").exists()):
        parser.error("an image takes no --name, and must not be enrolled: its copies would clash")
    return args


def main() -> int:
    args = _arguments()
    if sys.version_info < (3, 10) or sys.maxsize < 2**32:
        raise InstallError("The agent needs a 64-bit system, with Python 3.10 or later.")
    if os.geteuid() != 0:
        if not shutil.which("sudo"):
            raise InstallError("Run this as root.")
        proxies = [f"{scheme}_proxy={it}" for scheme, it in getproxies().items()]
        os.execvp("sudo", ["sudo", "env", *proxies, sys.executable, *sys.orig_argv[1:]])
    os.umask(0o022)
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    try:
        return uninstall(args.purge) if args.uninstall or args.purge else install(args)
    finally:
        os.sync()  # A board is often unplugged as soon as this ends.


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (InstallError, OSError, HTTPException) as failure:
        sys.exit(f"Error: {failure}")
