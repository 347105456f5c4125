"""What a new agent must do with each model, in its rehearsal and again before it takes requests."""

from edgefleet_agent.core import Core
from edgefleet_agent.serving.worker import Running
from edgefleet_agent.update.prover import ACCELERATOR_SECONDS, UnfitError
from edgefleet_ota.errors import RejectedError, TamperedError
from edgefleet_ota.messages import MAX_TEXT, Problem


def prove_model(core: Core, name: str, accelerator_seconds: float = ACCELERATOR_SECONDS) -> Running:
    """Load it, check its known answers, and let it serve.

    Unlike the keeper, this falls back to nothing and records nothing: the agent is the suspect.
    """
    model = core.journal.state.models.get(name)
    if model is None or model.current is None:
        raise UnfitError(Problem("unreadable_state", f"It finds no record of {name}."))
    try:
        running, _ = core.prover.reload(
            name, model.current, core.check_running, accelerator_seconds
        )
    except (RejectedError, TamperedError) as error:
        message = f"With this agent, {name}:{model.current.version} fails. {error}"
        raise UnfitError(Problem(error.code, message[:MAX_TEXT])) from error
    core.station(name).place(running)
    return running
