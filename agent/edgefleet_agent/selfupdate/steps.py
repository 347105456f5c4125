"""The old agent's steps on either side of a rehearsal. `check` raises to call one off."""

from edgefleet_agent.core import Core
from edgefleet_agent.decisions.installed_agents import BASE
from edgefleet_agent.selfupdate import records
from edgefleet_agent.selfupdate.environment import Environment
from edgefleet_agent.selfupdate.handover import LauncherLink, Switch
from edgefleet_agent.selfupdate.rehearsal import sound_models
from edgefleet_agent.state.identity import Keystore
from edgefleet_agent.update.fetcher import Fetcher, UpdateSource
from edgefleet_agent.update.installer import Check
from edgefleet_ota.assignment import Order
from edgefleet_ota.errors import TransferError
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import Installed


def install(
    core: Core, keystore: Keystore, seat: LauncherLink, release: Installed, supply: UpdateSource
) -> Environment:
    environment = Environment(core.folder, release, seat.options.base)
    if not (release in seat.agents.held and environment.is_whole()):
        held = [it for it in seat.agents.held if it != BASE]
        Fetcher(core.slots, keystore, AGENT, held, supply).fetch(release)
        folder, files = core.slots.folder(AGENT, release), core.slots.files(AGENT, release)
        environment.build([folder / it.path for it in files])
    return environment


def switch(core: Core, seat: LauncherLink, release: Installed, order: Order, check: Check) -> None:
    models = tuple(sound_models(core))
    with core.journal.lock:
        check()
        if not core.in_touch.is_set():
            raise TransferError("It switches only while it can reach the server.")
        try:
            records.keep(core.folder)
        except OSError:
            if not order.rollback:  # Going back must not need a disk.
                raise
        core.tell("switching", "The agent restarts.", AGENT, release.version)
        seat.part(Switch(release, order, models))
