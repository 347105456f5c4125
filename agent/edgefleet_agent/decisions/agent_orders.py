"""What the device was told about its agent, and what came of it. No I/O."""

import msgspec
from msgspec.structs import replace

from edgefleet_agent.decisions.installed_agents import InstalledAgents, Rollback
from edgefleet_ota.assignment import Order
from edgefleet_ota.messages import Installed, ModelStatus, Problem

NOT_RECONNECTED = "not_reconnected"
# Once may be the network. Each switch follows a word from the server, so one outage is one miss.
MISSES_ALLOWED = 1


class AgentState(msgspec.Struct, frozen=True, kw_only=True):
    order: Order = Order(attempt=0)
    failure: Problem | None = None  # While it is set, the order is not tried again.
    bytes_received: int = 0
    tries: int = 0  # Times that the release's code was started here, for this attempt.
    misses: int = 0  # Trials in which it did not reach the server.
    withdrawn: tuple[str, ...] = ()
    heard: tuple[str, ...] = ()  # The agents's rollbacks that have been dealt with.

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
        state = AgentState(heard=state.heard)
    return replace(state, order=order, withdrawn=withdrawn)


def set_back(state: AgentState, rollback: Rollback, agents: InstalledAgents) -> AgentState:
    state = replace(
        state, heard=(*(it.id for it in agents.rollbacks if it.id in state.heard), rollback.id)
    )
    about_the_order = state.order.version in (None, rollback.version)
    if not about_the_order or rollback.attempt not in (None, state.order.attempt):
        return state
    if rollback.problem.code == NOT_RECONNECTED and state.misses < MISSES_ALLOWED:
        return replace(state, misses=state.misses + 1)
    return replace(state, failure=state.failure or rollback.problem)


def describe(state: AgentState, agents: InstalledAgents, *, proving: bool = False) -> ModelStatus:
    """A release on trial does not count as serving, because a wave would pass on that."""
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
