"""A process that runs a tiny model on one processor, because a broken driver can crash or hang.

It writes a line of advice first, which so outlasts a crash. Then it writes what went wrong, or an
empty line. Each line is a JSON string.
"""

import grp
import os
import pwd
import socket
import stat
from pathlib import Path

import msgspec
import numpy as np

from edgefleet_agent.doctor.checks import IDLE, UNTRIED, Attempt
from edgefleet_agent.serving.children import run_as_child
from edgefleet_common.errors import EdgefleetError
from edgefleet_targets.runtimes import NO_CPU, LoadRequest, Setup, load_adapter, setup_of
from edgefleet_targets.runtimes.tiny_models import tiny_model


def serve(link: socket.socket) -> None:
    attempt = msgspec.json.decode(link.recv(2**16), type=Attempt)
    setup = setup_of(attempt.runtime, attempt.accelerator, attempt.present)
    advice = advice_for(setup, Path("/")) if setup else f"Install {attempt.runtime} again."
    link.sendall(msgspec.json.encode(advice) + b"\n")
    if setup and setup.may_idle and not attempt.is_offered:
        outcome = IDLE
    elif setup and attempt.runtime in NO_CPU:
        outcome = UNTRIED if advice == setup.advice else "It cannot be used."
    else:
        outcome = _fault(attempt)
    link.sendall(msgspec.json.encode(outcome) + b"\n")


def advice_for(setup: Setup, root: Path) -> str:
    """The mend for a device file that this user cannot open, or else the adapter's own advice."""
    for node in (it for pattern in setup.nodes for it in sorted(root.glob(pattern))):
        if os.access(node, os.R_OK):
            continue
        user, about = _user(), node.stat()
        if about.st_gid and about.st_mode & stat.S_IRGRP:
            group = next((it.gr_name for it in grp.getgrall() if it.gr_gid == about.st_gid), None)
            command = f"usermod -aG {group or about.st_gid} {user}"
            return f"{user} may not open {node}. Run `{command}`, and restart the agent."
        rule = f'KERNEL=="{node.name}", GROUP="video", MODE="0660"'
        return f"Only root may open {node}. Add the udev rule `{rule}`, and reboot."
    return setup.advice


def _user() -> str:
    uid = os.getuid()
    return next((it.pw_name for it in pwd.getpwall() if it.pw_uid == uid), str(uid))


def _fault(attempt: Attempt) -> str:
    request = LoadRequest(tiny_model(attempt.runtime, attempt.processor), attempt.processor)
    try:
        model = load_adapter(attempt.runtime).open_model(request)
        (info,) = model.inputs
        given = np.resize(np.arange(-50, 51), info.shape).astype(info.dtype)
        (answer,) = model.infer({info.name: given}).values()
    except EdgefleetError as error:
        return str(error)
    return "" if np.allclose(answer, -given, atol=0.5) else "It computes wrong answers."


if __name__ == "__main__":
    run_as_child(serve)
