"""Prepares the vault for an enrolment, so that a new key is never on the disk in the clear."""

import logging
import shutil
from itertools import count
from pathlib import Path

from edgefleet_agent.config import Config
from edgefleet_agent.decisions.installed_agents import InstalledAgents, based_on
from edgefleet_agent.selfupdate.environment import all_can_unseal
from edgefleet_agent.selfupdate.handover import Base
from edgefleet_agent.selfupdate.records import agents_record
from edgefleet_agent.state.folder import SET_ASIDE
from edgefleet_agent.state.identity import is_enrolled, vault_of
from edgefleet_agent.state.sealing.tpm import NoAnswerError, TpmError, tpm_of_this_machine
from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_common.durable import flush_tree, make_folder, move_durably

log = logging.getLogger(__name__)

# The key goes last. Until then, an enrolment that is repeated after a power cut finds it lost.
_SEALED = ("samples.*", "settings.*", "identity.*", "sealing.*")


def vault_for_enrolment(config: Config, *, give_up_sealed: bool = False) -> Vault:
    """An open vault, or one without a key where none can be had. It needs the folder's lock.

    Raises NoAnswerError for a TPM that may still answer.
    """
    folder, tpm = config.folder, tpm_of_this_machine()
    (vault := vault_of(folder, tpm, is_wanted=config.seal)).unlock()
    if vault.has_key and not (vault.is_open or vault.is_plain):
        if not (vault.is_lost or give_up_sealed):
            advice = "If the TPM is gone for good, enrol with --give-up-sealed."
            raise TpmError(f"{folder} holds sealed data. {vault.reason} {advice}")
        _set_aside(folder)
        vault = vault_of(folder, tpm, is_wanted=config.seal)
    is_due = vault.is_wanted and vault.tpm.is_present and not vault.has_key
    if is_due and not is_enrolled(folder) and _all_can_unseal(folder):
        if new := vault.new_key():
            vault.adopt(*new)
        elif isinstance(vault.fault, NoAnswerError) and not give_up_sealed:
            advice = "Try again, or set seal = false in agent.toml to do without it."
            raise NoAnswerError(f"{vault.reason} {advice}")
    return vault


def _all_can_unseal(folder: Path) -> bool:
    base = Base.here()
    agents = based_on(agents_record(folder).load() or InstalledAgents(), base.fingerprint)
    return all_can_unseal(folder, agents, base)


def _set_aside(folder: Path) -> None:
    """Keeps what cannot be read here, since the disk may yet return to its own board."""
    aside = next(it for n in count(1) if not (it := folder / f"{SET_ASIDE}-{n}").exists())
    make_folder(aside, 0o700)
    for path in folder.glob("sealing.*"):
        shutil.copy(path, aside)
    flush_tree(aside)
    for pattern in _SEALED:
        for path in folder.glob(pattern):
            move_durably(path, aside / path.name)
    log.warning("What was sealed to the earlier key is now in %s.", aside)
