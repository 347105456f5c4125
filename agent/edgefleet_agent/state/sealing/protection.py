"""Says in words what a copy of a device's disk would give away."""

from collections.abc import Sequence

from edgefleet_agent.state.sealing.memory_folder import NO_SHARED_MEMORY, has_shared_memory
from edgefleet_agent.state.sealing.models import SealedModels
from edgefleet_ota.messages import MAX_TEXT, Protection

OLDER_AGENT = (
    "It can go back to an agent that could not read sealed data. Install this one by hand."
)
_EXPOSED = "Its disk is not protected: a copy gives away its identity, secrets, samples and models."
_MODELS_LEFT = "Only models are sealed, which stay so where their releases demand it."
_MEANWHILE = "It serves the models that are not sealed, and cannot reach its server."


def describe(
    models: SealedModels,
    sealed_releases: Sequence[str] = (),
    *,
    may_begin: bool = True,
    fault: str | None = None,
) -> Protection:
    """`fault` is why a conversion has not finished."""
    vault, is_ok = models.vault, False
    if vault.is_plain and not vault.is_open:
        state = "locked"
        detail = f"Only sealed models need its TPM, and they do not load. {vault.reason}"
    elif vault.has_key and not vault.is_open and vault.is_lost:
        state = "lost"
        advice = "Stop the agent, and enrol it again."
        detail = f"Its sealed data cannot be read. {vault.reason} {_MEANWHILE} {advice}"
    elif vault.has_key and not vault.is_open:
        state = "locked"
        detail = f"Its sealed data is locked. {vault.reason} {_MEANWHILE} The agent keeps trying."
    elif vault.has_key and not vault.is_wanted:
        state, is_ok = "unprotected", not fault
        left = _MODELS_LEFT if vault.is_plain else "The running agent makes its data plain."
        detail = f"Its agent.toml has seal = false, but it still needs its TPM. {fault or left}"
    elif vault.is_sealing and vault.stored and vault.stored.is_all_sealed:
        state, fault = "sealed", fault or _why_no_models(models)
        names = ", ".join(sealed_releases)
        also = f"So are these models: {names}." if names else "No model is."
        detail = f"Its identity, secrets and samples are sealed to its TPM. {fault or ''} {also}"
        is_ok = not fault
    else:
        state, (why, is_ok) = "unprotected", _why_not(models, may_begin, fault)
        waits = " New models wait, because of seal_models." * (models.seals_all and not is_ok)
        detail = f"{_EXPOSED} {why}{waits}"
    return Protection(state, is_ok, " ".join(detail.split())[:MAX_TEXT])


def _why_no_models(models: SealedModels) -> str | None:
    return NO_SHARED_MEMORY if models.seals_all and not has_shared_memory() else None


def _why_not(models: SealedModels, may_begin: bool, fault: str | None) -> tuple[str, bool]:
    """The reason, and whether nothing needs mending."""
    vault = models.vault
    if not vault.is_wanted:
        return "Its agent.toml has seal = false.", True
    if not vault.tpm.is_present:
        return "It has no TPM 2.0.", not models.seals_all
    if not may_begin:
        return OLDER_AGENT, False
    if vault.fault or fault:
        return str(vault.fault or fault), False
    return "It has a TPM, and the running agent seals it.", True
