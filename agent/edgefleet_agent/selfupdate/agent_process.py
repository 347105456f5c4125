"""One run of an agent, as its launcher sees it."""

import ctypes
import os
import select
import signal
import socket
import subprocess
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from edgefleet_agent.decisions.installed_agents import InstalledAgents
from edgefleet_agent.selfupdate.handover import MAX_MESSAGE_BYTES, LaunchOptions, Message

STOP_SECONDS = 45
PR_SET_PDEATHSIG = 1


class AgentProcess:
    def __init__(self, python: str, module: str, options: LaunchOptions) -> None:
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._open = [self._link]
        options, prctl = replace(options, link=theirs.fileno()), ctypes.CDLL(None).prctl
        # Only the launcher talks to systemd, because it outlives each agent.
        kept = {k: v for k, v in os.environ.items() if k not in ("NOTIFY_SOCKET", "WATCHDOG_USEC")}
        with theirs:
            self._process = subprocess.Popen(
                [python, "-m", module, "run"],
                stdin=subprocess.DEVNULL,
                pass_fds=options.descriptors,
                cwd="/",  # So that no module in the caller's folder can shadow the release's.
                env=kept | options.as_variable(),
                preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)),
            )

    def receive(self, seconds: float) -> Message | None:
        """The next message. None after a silence, or for one that a later version has added."""
        if select.select(self._open, [], [], seconds)[0]:
            with suppress(ConnectionError, msgspec.MsgspecError):
                if data := self._link.recv(MAX_MESSAGE_BYTES):
                    message: Message = msgspec.json.decode(data, type=Message)
                    return message
                self._open = []
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(seconds)
        return None

    def send(self, agents: InstalledAgents) -> None:
        with suppress(ConnectionError):
            self._link.send(msgspec.json.encode(agents))

    def death(self) -> str | None:
        """How it died, once all its messages have been received."""
        status = self._process.poll()
        if status is None or (self._open and select.select(self._open, [], [], 0)[0]):
            return None
        return f"died of signal {-status}" if status < 0 else f"exited with status {status}"

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Stop the agent, giving it time to finish the requests in hand."""
        self._link.close()
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        self._process.kill()
        self._process.wait()
