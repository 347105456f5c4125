"""Running under systemd: the unit, and telling it that the agent is ready and alive."""

import grp
import os

from edgefleet_common.systemd import SANDBOX, quoted_command
from edgefleet_common.systemd import notify as notify

READY_SECONDS = 60  # The longest that readiness waits for a model to load. systemd allows 90.
_UNIT = """\
[Unit]
Description=Edgefleet agent
# It serves without a network, so it waits for none; and it is never given up on.
StartLimitIntervalSec=0
# These load drivers, the last two on a Jetson. One that comes later still is noticed.
After=systemd-modules-load.service systemd-udev-trigger.service
After=nv-load-gpu-libs.service nv-load-display-modules.service

[Service]
Type=notify
# CUDA would load its module through this setuid program, which the sandbox forbids.
ExecStartPre=-+/bin/sh -c "! command -v nvidia-modprobe >/dev/null || nvidia-modprobe -u -c=0"
ExecStart={command} run
Environment=EDGEFLEET_AGENT_STATE=/var/lib/edgefleet-agent
# Drivers keep their compiled kernels under the home folder.
Environment=HOME=/var/cache/edgefleet-agent
Restart=always
RestartSec=2
WatchdogSec=120
# When memory runs out, a worker dies and the agent replaces it.
OOMPolicy=continue
KillMode=mixed

User=edgefleet
{groups}# A core dump would put keys and sealed models on the disk.
LimitCORE=0
StateDirectory=edgefleet-agent
StateDirectoryMode=0700
CacheDirectory=edgefleet-agent
CacheDirectoryMode=0700
RuntimeDirectory=edgefleet-agent
UMask=0007
# Devices stay visible, because accelerators, cameras and the TPM are devices.
CapabilityBoundingSet=
{sandbox}

[Install]
WantedBy=multi-user.target
"""


def unit() -> str:
    # It may open /dev/tpmrm0. A unit that names a missing group does not start.
    groups = "SupplementaryGroups=tss\n" * any(it.gr_name == "tss" for it in grp.getgrall())
    return _UNIT.format(command=quoted_command("edgefleet-agent"), groups=groups, sandbox=SANDBOX)


def is_listening() -> bool:
    return "NOTIFY_SOCKET" in os.environ


def watchdog_seconds() -> float | None:
    """How often to tell systemd that the agent is alive, if it asks for that."""
    allowed = os.environ.get("WATCHDOG_USEC")
    return int(allowed) / 4e6 if allowed else None
