"""What the device was ordered to do about its agent, and what came of it."""

import msgspec
from msgspec.structs import replace

from edgefleet_agent.decisions.installed_agents import InstalledAgents, Rollback
from edgefleet_ota.assignment import Order
from edgefleet_ota.messages import Installed, ModelStatus, Problem

NOT_RECONNECTED = "not_reconnected"
# Once may be the network. Each switch follows a reply from the server, so one outage is one miss.
MISSES_ALLOWED = 1


class AgentState(msgspec.Struct, frozen=True, kw_only=True):
    order: Order = Order(attempt=0)
    failure: Problem | None = None  # While it is set, the order is not tried again.
    bytes_received: int = 0
    tries: int = 0  # Times that the release's code was started here, for this attempt.
    misses: int = 0  # Trials in which it did not reach the server.
    withdrawn: tuple[str, ...] = ()
    # The ids of the launcher's rollbacks that have been reported.
    reported: tuple[str, ...] = msgspec.field(default=(), name="heard")

    def wanted(self, agents: InstalledAgents) -> Installed | None:
        """The release to switch to."""
        order = self.order
        if self.failure or not order.version or not order.choices:
            return None
        release = Installed(order.version, order.choices[0].target, order.choices[0].manifest)
        return None if release == agents.current else release


def ordered(state: AgentState, order: Order, withdrawn: tuple[str, ...]) -> AgentState:
    withdrawn = tuple(sorted({*state.withdrawn, *withdrawn}))
    if order.version in withdrawn:
        order = Order(order.attempt)
    if order.attempt != state.order.attempt:
        state = AgentState(reported=state.reported)
    return replace(state, order=order, withdrawn=withdrawn)


def rolled_back(state: AgentState, rollback: Rollback, agents: InstalledAgents) -> AgentState:
    """The launcher has left a release. That fails the order, if the order was for that release."""
    still_listed = (it.id for it in agents.rollbacks if it.id in state.reported)
    state = replace(state, reported=(*still_listed, rollback.id))
    about_the_order = state.order.version in (None, rollback.version)
    if not about_the_order or rollback.attempt not in (None, state.order.attempt):
        return state
    if rollback.problem.code == NOT_RECONNECTED and state.misses < MISSES_ALLOWED:
        return replace(state, misses=state.misses + 1)
    return replace(state, failure=state.failure or rollback.problem)


def agent_status(
    state: AgentState, agents: InstalledAgents, *, proving: bool = False
) -> ModelStatus:
    """The agent's own status, in the form of a model's.

    A release on trial does not count as serving, because a wave would pass on that.
    """
    held = tuple(it.version for it in agents.held[1:] if it.version not in state.withdrawn)
    return ModelStatus(
        phase=("proving" if proving else "fetching") if state.wanted(agents) else "steady",
        serving=agents.current,
        previous=held[0] if held else None,
        held=held,
        attempt=state.order.attempt,
        wanted=state.order.version,
        bytes_received=state.bytes_received,
        failure=state.failure,
    )
