"""The record of a whole device, how an assignment changes it, and the status that it gives."""

from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from edgefleet_agent.decisions import agent_orders, lifecycle, timing
from edgefleet_agent.decisions.agent_orders import AgentState
from edgefleet_agent.decisions.lifecycle import Event, ModelState
from edgefleet_ota.assignment import Assignment, Order, Serial, VerifiedAssignment
from edgefleet_ota.errors import UnsupportedError
from edgefleet_ota.formats import FORMAT
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import MAX_MODELS, ModelStatus


class State(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    serial: Serial = (0, 0)  # The highest seen. No rollback lowers it.
    models: dict[str, ModelState] = {}
    agent: AgentState | None = None  # Once there has been an order about the agent itself.
    bytes_per_second: int | None = None
    benchmark_asked: int = 0
    benchmark_done: int = 0
    broker: str | None = None  # The last that worked.
    stand_in: str | None = None  # As last given to `run`, so that offline commands agree with it.
    camera_faults: tuple[tuple[str, str], ...] = ()  # Cameras and codes, as told to the server.
    retired: bool = False


def assigned(state: State, verified: VerifiedAssignment) -> State:
    """The record after an assignment. A repeated one changes nothing."""
    assignment, models, agent = verified.assignment, dict(state.models), state.agent
    if assignment.serial == state.serial:
        return state
    if state.retired or assignment.retire:
        removed = {name: lifecycle.removed(it, it.order.attempt) for name, it in models.items()}
        return replace(state, serial=assignment.serial, models=removed, retired=True)
    wanted = {name for name, order in assignment.models.items() if not order.remove}
    for name in (models.keys() | wanted) - {AGENT}:
        models[name] = model_assigned(models.get(name, ModelState()), name, assignment)
    if agent or AGENT in assignment.models:
        agent = agent or AgentState()
        order = assignment.models.get(AGENT, agent.order)
        agent = agent_orders.ordered(agent, order, assignment.withdrawn.get(AGENT, ()))
    if sum(not it.order.remove for it in models.values()) + bool(agent) > MAX_MODELS:
        raise UnsupportedError(f"A device runs at most {MAX_MODELS} models.")
    return replace(
        state,
        serial=assignment.serial,
        models=models,
        agent=agent,
        bytes_per_second=assignment.bytes_per_second,
        benchmark_asked=assignment.benchmark,
    )


def model_assigned(model: ModelState, name: str, assignment: Assignment) -> ModelState:
    withdrawn = tuple(sorted({*model.withdrawn, *assignment.withdrawn.get(name, ())}))
    order = assignment.models.get(name, model.order)
    if order.remove and order.attempt < model.order.attempt:  # A bundle has brought it since.
        order = model.order
    if order.remove:
        return lifecycle.removed(replace(model, withdrawn=withdrawn), order.attempt)
    model = timing.asked(lifecycle.ordered(model, order, withdrawn), assignment.timings.get(name))
    return lifecycle.taken_back(model, assignment.taken_back.get(name, ()))


def forget_removed(state: State, has_files: Callable[[str], bool]) -> State:
    """At a start, drop the records of the models that are wholly gone."""
    models = {
        name: it for name, it in state.models.items() if not it.order.remove or has_files(name)
    }
    return replace(state, models=models)


def enrolled_again(state: State) -> State:
    """The models stay, but another identity has its own sequence of orders."""
    models = {
        name: lifecycle.step(replace(model, order=Order(0), timing=None, timed=0), Event.CANCELLED)
        for name, model in state.models.items()
        if not model.order.remove
    }
    return replace(state, serial=(0, 0), models=models, retired=False)


def owner_of(state: State, accelerator: str) -> str | None:
    """The model that has an accelerator which holds one at a time."""
    in_use = ((name, it) for name, it in state.models.items() if it.current or it.is_updating)
    return next((name for name, it in in_use if accelerator in it.accelerators), None)


def claimed(state: State, name: str, accelerator: str) -> State:
    """That model has the accelerator from now on, and no other has."""

    def edited(model: ModelState, is_owner: bool) -> ModelState:
        others = {*model.accelerators} - {accelerator}
        return replace(model, accelerators=tuple(sorted([*others, *[accelerator] * is_owner])))

    return replace(state, models={key: edited(it, key == name) for key, it in state.models.items()})


def recorded_status(model: ModelState) -> ModelStatus:
    """A model's status by its record alone, whatever is loaded."""
    return ModelStatus(
        phase=model.phase.value,
        serving=model.current,
        fallback=model.fallback_reason,
        previous=model.earlier[0].version if model.earlier else None,
        held=tuple(it.version for it in model.earlier),
        attempt=model.order.attempt,
        wanted=model.order.version,
        bytes_received=model.bytes_received,
        failure=model.failure,
        agreement=model.agreement,
    )
