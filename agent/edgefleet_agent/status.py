"""What a device says of each model, to the server and to a person."""

from edgefleet_agent.decisions.lifecycle import ModelState
from edgefleet_agent.serving.station import Station
from edgefleet_ota.messages import MAX_TEXT, ModelStatus


def describe_model(model: ModelState, station: Station | None) -> ModelStatus:
    """Without a station, as it is recorded. With one, what really answers."""
    serving, execution, reasons = model.current, None, [model.compromise]
    if station and (running := station.active):
        serving, execution = running.installed, running.worker.loaded.execution
        reasons.append(running.compromise)
        if model.current and serving != model.current:
            reasons = [f"{model.current.version} cannot be loaded."]
    if station and station.outage:
        serving, execution, reasons = None, None, [station.outage]
    return ModelStatus(
        phase=model.phase.value,
        serving=serving,
        execution=execution,
        fallback=" ".join(filter(None, reasons))[:MAX_TEXT] or None,
        previous=model.fallbacks[0].version if model.fallbacks else None,
        held=tuple(it.version for it in model.fallbacks),
        attempt=model.order.attempt,
        wanted=model.order.version,
        bytes_received=model.bytes_received,
        failure=model.failure,
        agreement=shadow.verdict.agreement
        if station and (shadow := station.shadow)
        else model.agreement,
    )


def sentences(name: str, status: ModelStatus) -> list[str]:
    serving, execution = status.serving, status.execution
    line = f"{name}: {serving.version}, {serving.target}" if serving else f"{name}: nothing serves"
    if execution:
        line += f", on {execution.runtime} {execution.runtime_version} ({execution.processor})"
        line += ", standing in for the real hardware" * execution.stand_in
    notes = [
        status.phase == "trial" and "On trial.",
        status.phase in ("fetching", "proving")
        and f"{status.phase.title()} {status.wanted}: {status.bytes_received / 1e6:.1f} MB so far.",
        status.phase == "shadowing" and f"Comparing {status.wanted} with it on live inputs.",
        status.delay and status.delay.message,
        status.fallback and f"Fallback: {status.fallback}",
        status.failure and f"Gave up {status.wanted or 'a release'}: {status.failure.message}",
        status.previous and f"Can roll back to {status.previous}.",
    ]
    return [line, *(f"  {note}" for note in notes if note)]
