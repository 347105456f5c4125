"""Decides whether a device carries out a command: once, in this run, and only while it is fresh."""

from edgefleet_agent.decisions.conversation import Reporter
from edgefleet_ota.commands import Command
from edgefleet_ota.errors import MisaddressedError
from edgefleet_ota.trust.envelope import Envelope, open_envelope
from edgefleet_ota.trust.fleet import FleetInfo


class CommandFilter:
    def __init__(self, device: str, reporter: Reporter) -> None:
        self._device, self._reporter, self._last = device, reporter, 0

    def take(self, envelope: Envelope, fleet: FleetInfo, now: float) -> Command | None:
        """The command to run. None for a repeat or a late one, which the server signs afresh."""
        command = open_envelope(envelope, fleet, Command)
        if command.device != self._device:
            raise MisaddressedError("The command is for another device.")
        sent = self._reporter.sent_at.get(command.counter)
        is_fresh = sent is not None and now - sent <= command.seconds
        if (
            command.instance != self._reporter.instance
            or command.number <= self._last
            or not is_fresh
        ):
            return None
        self._last = command.number
        return command
