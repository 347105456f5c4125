"""What the base does at a start, for itself and every agent that follows it."""

from contextlib import ExitStack, suppress
from pathlib import Path

from edgefleet_agent.config import Config
from edgefleet_agent.decisions.installed_agents import InstalledAgents, based_on
from edgefleet_agent.selfupdate import records
from edgefleet_agent.selfupdate.handover import Base, LaunchOptions
from edgefleet_agent.state.identity import NotEnrolledError
from edgefleet_common.listen import listen, listen_on_path
from edgefleet_common.lock import owning


def recover(folder: Path) -> None:
    """Recover from a power cut during an agent's trial."""
    if (folder / records.BACKUP).is_dir():
        with owning(folder, "agent"), suppress(OSError):
            records.end_trial(folder)


def acquire(config: Config, stack: ExitStack) -> LaunchOptions:
    """Lock the folder and open the sockets, until `stack` closes."""
    if not (folder := config.folder).is_dir():
        raise NotEnrolledError(folder)
    lock = stack.enter_context(owning(folder, "agent"))
    listeners = [stack.enter_context(listen(config.host, config.port))]
    if config.socket:
        listeners.append(stack.enter_context(listen_on_path(Path(config.socket))))
    base, saved = Base.here(), records.agents_record(folder).load(repair=True)
    agents = based_on(saved or InstalledAgents(), base.fingerprint)
    if saved and agents != saved:
        with suppress(OSError):
            records.agents_record(folder).save(agents)
    descriptors = tuple(it.fileno() for it in listeners)
    return LaunchOptions(
        config=config.with_absolute_paths(),
        base=base,
        agents=agents,
        lock=lock,
        listeners=descriptors,
    )
