"""Enrols from a token file when the agent first runs, so that one image serves many boards."""

import logging
import secrets
import threading
from contextlib import suppress
from pathlib import Path

from edgefleet_agent import systemd
from edgefleet_agent.config import Config, read_secret
from edgefleet_agent.decisions.device_state import State
from edgefleet_agent.link import enrolment
from edgefleet_agent.link.new_identity import vault_for_enrolment
from edgefleet_agent.state.identity import identity_record, is_enrolled
from edgefleet_agent.state.journal import state_record
from edgefleet_common.durable import make_folder, overwrite_durably
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.lock import owning
from edgefleet_ota.enrolment import parse_join_token
from edgefleet_ota.mqtt import retry_delay
from edgefleet_targets.probe import probe

log = logging.getLogger(__name__)


def enrol_if_needed(config: Config, stop: threading.Event) -> bool:
    """Enrol, unless that is done or not configured. False if the agent was stopped first.

    It tries until it works, because a board may be switched on long before its network is.
    """
    folder = config.folder
    if config.join_token_file is None:
        return True
    if is_enrolled(folder):
        _erase_token(Path(config.join_token_file), folder)
        return True
    if (state_record(folder).load() or State()).models:  # Serving must not wait.
        return True
    begun = identity_record(folder).load()
    token = parse_join_token(read_secret(Path(config.join_token_file)))
    make_folder(folder, 0o700)
    with owning(folder, "agent"):
        name = config.name or (begun.name if begun else _unique_name())
        found, failures = probe(config.stand_in), 0
        while not stop.is_set():
            try:
                vault = vault_for_enrolment(config)
                request = enrolment.begin(folder, token, name, config.labels, found, vault)
                enrolment.finish(
                    folder, token, enrolment.submit(token, request, config.proxy), vault
                )
            except InputError:
                raise
            except EdgefleetError as error:
                log.warning("Not enrolled yet. %s", error)
                _wait(stop, retry_delay(failures := failures + 1, 1, 300))
            else:
                log.info("Enrolled as %s.", name)
                _erase_token(Path(config.join_token_file), folder)
                return True
    return False


def _erase_token(path: Path, folder: Path) -> None:
    """Or a thief could enrol with it. One outside the agent's own folder may serve others too."""
    if path.resolve().parent == folder.resolve():
        with suppress(OSError):
            overwrite_durably(path, bytes(path.stat().st_size))
            path.unlink()


def _unique_name() -> str:
    """The host name with a random suffix, because boards from one image share a host name."""
    return f"{enrolment.host_name()[:48]}-{secrets.token_hex(4)}"


def _wait(stop: threading.Event, seconds: float) -> None:
    for _ in range(round(seconds * 2)):
        systemd.notify("EXTEND_TIMEOUT_USEC=120000000")
        if stop.wait(0.5):
            return
