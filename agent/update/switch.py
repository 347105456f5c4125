"""The last step of an update: from a proven worker, through shadowing if asked, to serving."""

from collections.abc import Callable

from msgspec.structs import replace

from agent.core import Core
from agent.serving.shadow import Shadow
from agent.serving.worker import Running
from agent.update import lifecycle
from agent.update.lifecycle import Phase


def take_up(
    core: Core, name: str, running: Running, compromise: str | None, check: Callable[[], None]
) -> None:
    """`check` raises if the order has changed. The worker is stopped unless it is taken up."""
    with core.journal.lock:
        station, model = core.station(name), core.journal.state.models[name]
        terms, new = model.order.shadow, running.installed
        try:
            check()
            if terms and model.order_unmet and model.current and not station.outage:
                core.journal.change_model(name, lambda it: lifecycle.shadowing(it, new))
                station.shadow = Shadow(
                    running, compromise, terms, model.order.limits.request_seconds
                )
                core.tell("shadowing", "It is being compared on live inputs.", name, new.version)
                return
            # Record first: after a power cut, the device must know that it is on trial.
            core.journal.change_model(name, lambda it: lifecycle.switched(it, new, compromise))
        except BaseException:
            running.worker.stop()
            raise
        _serve(core, name, running, compromise)


def go_back(core: Core, name: str, running: Running, check: Callable[[], None]) -> None:
    with core.journal.lock:
        try:
            check()
        except BaseException:
            if running is not core.station(name).standby:
                running.worker.stop()
            raise
        core.journal.change_model(
            name, lambda it: lifecycle.returned(it, running.installed), regardless=True
        )
        _serve(core, name, running, None)


def tend_shadow(core: Core, name: str) -> None:
    """Act on a shadow's verdict, or send it away if its order has gone."""
    station = core.station(name)
    if (shadow := station.shadow) is None:
        return
    new, journal = shadow.running.installed, core.journal
    with journal.lock:
        wanted = journal.state.models[name].phase is Phase.SHADOWING
        fault, passed, seen = shadow.fault, shadow.has_passed, shadow.agreement
        # With the old release unable to load, no input will come, and any answer beats none.
        passed = passed or bool(station.outage and not fault)
        if wanted and passed:
            journal.change_model(
                name,
                lambda it: lifecycle.switched(replace(it, agreement=seen), new, shadow.compromise),
            )
            _serve(core, name, shadow.running, shadow.compromise)
        elif wanted and fault:
            journal.change_model(
                name,
                lambda it: lifecycle.failed(replace(it, agreement=seen), fault),
                regardless=True,
            )
            core.tell(fault.code, f"Refused. {fault.message}", name, new.version)
        elif wanted:
            return
        station.shadow = None
    shadow.close()
    if not (wanted and passed):
        shadow.running.worker.stop()


def _serve(core: Core, name: str, running: Running, compromise: str | None) -> None:
    station, model, new = core.station(name), core.journal.state.models[name], running.installed
    old = station.active
    station.limits = model.limits
    ready = model.untried and old is not None and old.installed in model.fallbacks
    station.place(running, keep_old_ready=ready)
    execution = running.worker.loaded.execution
    where = f"{execution.runtime} ({execution.processor}{', standing in' * execution.stand_in})"
    core.tell("switched", f"Serving {new.target} on {where}.", name, new.version)
    for reason in filter(None, (compromise, running.compromise)):
        core.tell("fallback", reason, name, new.version)
