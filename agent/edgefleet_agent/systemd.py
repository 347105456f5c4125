"""Running under systemd: the unit, and telling it that the agent is ready and alive."""

import os
import socket
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

COMMAND = "edgefleet-agent"
READY_SECONDS = 60  # The longest that readiness waits for a model to load. systemd allows 90.
_UNIT = """\
[Unit]
Description=Edgefleet agent
# It serves without a network, so it waits for none; and it is never given up on.
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart="{command}" run
Environment=EDGEFLEET_AGENT_STATE=/var/lib/edgefleet-agent
Restart=always
RestartSec=2
WatchdogSec=120
# When memory runs out, a worker dies and the agent replaces it.
OOMPolicy=continue
KillMode=mixed

User=edgefleet
StateDirectory=edgefleet-agent
StateDirectoryMode=0700
RuntimeDirectory=edgefleet-agent
UMask=0007
# Devices stay visible, because accelerators and cameras are devices.
CapabilityBoundingSet=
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
SystemCallFilter=@system-service

[Install]
WantedBy=multi-user.target
"""


def unit() -> str:
    command = Path(sys.argv[0]).absolute()
    if command.name != COMMAND:
        command = Path(sysconfig.get_path("scripts"), COMMAND)
    quoted = str(command).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return _UNIT.format(command=quoted)


def is_listening() -> bool:
    return "NOTIFY_SOCKET" in os.environ


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            abstract = address.startswith("@")
            link.sendto(
                state.encode(), socket.MSG_DONTWAIT, f"\0{address[1:]}" if abstract else address
            )


def watchdog_seconds() -> float | None:
    """How often to tell systemd that the agent is alive, if it asks for that."""
    allowed = os.environ.get("WATCHDOG_USEC")
    return int(allowed) / 4e6 if allowed else None
