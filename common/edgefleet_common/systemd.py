"""What the agent and the server share under systemd: a sandbox, and the way to notify it."""

import os
import socket
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

SANDBOX = """\
LockPersonality=yes
NoNewPrivileges=yes
PrivateTmp=yes
ProtectControlGroups=yes
ProtectHome=yes
ProtectHostname=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectProc=invisible
ProtectSystem=strict
RestrictAddressFamilies=AF_INET AF_INET6 AF_NETLINK AF_UNIX
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallErrorNumber=EPERM
SystemCallFilter=@system-service"""


def quoted_command(name: str) -> str:
    """The path of one of this installation's commands, as ExecStart takes it."""
    command = Path(sys.argv[0]).absolute()
    if command.name != name:
        command = Path(sysconfig.get_path("scripts"), name)
    escaped = str(command).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            abstract = address.startswith("@")
            link.sendto(
                state.encode(), socket.MSG_DONTWAIT, f"\0{address[1:]}" if abstract else address
            )
