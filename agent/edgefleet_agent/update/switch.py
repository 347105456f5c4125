"""The last step of an update: from a proven worker, through comparing it, to serving."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

from msgspec.structs import replace

from edgefleet_agent.core import Core
from edgefleet_agent.decisions import lifecycle
from edgefleet_agent.decisions.lifecycle import Phase
from edgefleet_agent.serving.recent import Input
from edgefleet_agent.serving.shadow import Shadow
from edgefleet_agent.serving.shadow_rules import Evidence, shadow_rules
from edgefleet_agent.serving.station import Station
from edgefleet_agent.serving.wire import Meet, with_predictions
from edgefleet_agent.serving.worker import GoneError, Running
from edgefleet_agent.update.prover import UnfitError
from edgefleet_common.errors import InputError, ModelError
from edgefleet_ota.comparison import FEWEST_SAMPLES
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.messages import Problem

# Where nothing waits for traffic, inputs that are flowing are still looked at, within these.
GLANCE_SECONDS, GLANCE_INPUTS, FLOWING_SECONDS = 10, 50, 1


Answered = tuple[Input, bytes]  # With the old release's predictions.


def take_up(
    core: Core,
    name: str,
    running: Running,
    compromise: str | None,
    check: Callable[[], None],
    recorded: Iterable[Answered],
) -> None:
    """`check` raises if the order has changed. The worker is stopped unless it is taken up.

    Raises UnfitError if it compares badly with the old release.
    """
    station, new = core.station(name), running.installed
    try:
        shadow = _compare_at_once(core, name, running, compromise, check, recorded)
        verdict = shadow.verdict if shadow else None
        seen = verdict.agreement if verdict else None
        with core.journal.lock:
            check()
            if verdict and verdict.fault:
                core.journal.change_model(
                    name, lambda it: replace(it, agreement=seen), even_if_unsaved=True
                )
                raise UnfitError(verdict.fault)
            if verdict and not verdict.passed:
                core.journal.change_model(name, lambda it: lifecycle.shadowing(it, new))
                station.shadow = shadow
                core.tell("shadowing", "It is being compared on live inputs.", name, new.version)
                return
            # Record first: after a power cut, the device must know that it is on trial.
            core.journal.change_model(
                name,
                lambda it: lifecycle.switched(
                    replace(it, agreement=seen or it.agreement), new, compromise
                ),
            )
            _serve(core, name, running, compromise)
    except BaseException:
        if running not in station.workers:
            running.worker.stop()
        raise


def _compare_at_once(
    core: Core,
    name: str,
    running: Running,
    compromise: str | None,
    check: Callable[[], None],
    recorded: Iterable[Answered],
) -> Shadow | None:
    """On all that needs no waiting. None if there is no sound release to hold it against."""
    station, model = core.station(name), core.journal.state.models[name]
    old = model.current
    if not old or not model.order_unmet or station.outage or old.version in model.withdrawn:
        return None
    if old.version == running.installed.version or not (
        rules := shadow_rules(model.order, old.version)
    ):
        return None
    if station.is_vacated:  # No live input can come, so what was recorded is all there is.
        rules = dataclasses.replace(rules, needed=0)
    limits = model.order.limits
    meet = Meet(
        str(core.slots.folder(name, old)), old.target, rules.judge, rules.vouched, rules.strict
    )
    try:
        core.slots.check_description(name, old)
        fault = running.worker.ask(meet, b"", 8 * limits.request_seconds)[0].fault
    except TamperedError:  # The new release is then the way to mend it.
        return None
    except (InputError, ModelError, GoneError) as error:
        fault = Problem("crashed", f"It failed on the old release's known inputs. {error}"[:500])
    shadow = Shadow(running, compromise, rules, station.recent, limits.request_seconds)
    shadow.seen = Evidence(fault=fault)
    if not fault and rules.floor is not None and not rules.strict:
        for given, predictions in recorded:
            check()
            shadow.compare(given, predictions)
        if not (rules.needed or station.is_vacated) and shadow.seen.offered < FEWEST_SAMPLES:
            _glance(station, shadow, check)
    return shadow


def recent_answers(station: Station) -> Iterator[Answered]:
    """Asks the old release again, one input at a time, so that serving need keep no answers."""
    for given in station.recent.inputs():
        with suppress(InputError, ModelError, GoneError):
            if old := station.active:
                asked = given._replace(request=with_predictions(given.request))
                answer, body = station.ask_aside(old, asked.request, asked.data)
                yield asked, answer.predictions or bytes(body)


def record_answers(core: Core, name: str, check: Callable[[], None]) -> list[Answered]:
    """Before the old release stops. It waits for inputs as long as a shadow would."""
    station, model = core.station(name), core.journal.state.models[name]
    rules = shadow_rules(model.order, model.current.version) if model.current else None
    if rules is None or rules.floor is None:
        return []
    recent, deadline = station.recent, time.monotonic() + GLANCE_SECONDS
    with recent.recording():
        while not (recent.has(rules.needed or FEWEST_SAMPLES) or station.outage):
            flowing = time.monotonic() < min(deadline, recent.asked_at + FLOWING_SECONDS)
            if not (rules.needed or flowing):
                break
            check()
            time.sleep(0.05)
        return list(recent_answers(station))


def room_to_go_back(core: Core, name: str) -> AbstractContextManager[None]:
    """A release that came in by stopping the old one must leave in the same way."""
    station, model = core.station(name), core.journal.state.models[name]
    active, standby = station.active, station.standby
    if not (model.limits.stop_then_start and active) or (standby and not standby.worker.death()):
        return nullcontext()
    return station.vacated() if core.prover.free < active.worker.memory_bytes() else nullcontext()


def _glance(station: Station, shadow: Shadow, check: Callable[[], None]) -> None:
    deadline, station.shadow = time.monotonic() + GLANCE_SECONDS, shadow
    try:
        while (now := time.monotonic()) < min(deadline, station.recent.asked_at + FLOWING_SECONDS):
            if shadow.seen.offered >= GLANCE_INPUTS:
                break
            check()
            time.sleep(min(0.05, deadline - now))
    finally:
        station.shadow = None
        shadow.close()


def go_back(core: Core, name: str, running: Running, check: Callable[[], None]) -> None:
    with core.journal.lock:
        try:
            check()
        except BaseException:
            core.station(name).retire(running)
            raise
        core.journal.change_model(
            name, lambda it: lifecycle.returned(it, running.installed), even_if_unsaved=True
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
        verdict = shadow.verdict
        fault, passed, seen = verdict.fault, verdict.passed, verdict.agreement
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
                even_if_unsaved=True,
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
    station.limits, station.on_trial = model.limits, model.untried
    ready = model.untried and old is not None and old.installed in model.fallbacks
    station.place(running, keep_old_ready=ready)
    execution = running.worker.loaded.execution
    where = f"{execution.runtime} ({execution.processor}{', standing in' * execution.stand_in})"
    core.tell("switched", f"Serving {new.target} on {where}.", name, new.version)
    for reason in filter(None, (compromise, running.compromise)):
        core.tell("fallback", reason, name, new.version)
