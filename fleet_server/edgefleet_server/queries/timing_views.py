"""What devices found when they timed a release, by kind of hardware."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from pydantic import BaseModel, Field

from edgefleet_server.devices import inventory, timings
from edgefleet_server.devices.placement import Placer
from edgefleet_server.domain import fastest
from edgefleet_server.domain.fastest import Option
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.devices import Device, DeviceTiming

METHOD = (
    "Measured on each device: the median time for one known input with its preparation, in runs "
    "that took turns with the artifact that served."
)

State = Literal["timing", "timed", "failed", "no answer", "not asked"]


class FigureView(BaseModel):
    target: str
    threads: int = Field(description="0 is the runtime's choice, or the devices' own setting.")
    ms: float
    low_ms: float = Field(description="The lower quartile.")
    high_ms: float
    runs: int
    memory_bytes: int


class DeviceTimingView(BaseModel):
    device: str
    asked: float
    state: State
    busy: float | None = Field(description="The share of its processor that other work took.")
    figures: list[FigureView]
    problems: dict[str, str] = Field(description="By target: why it was not timed.")
    refused: dict[str, str] = Field(description="By target: why it did not keep that winner.")


class HardwareTimingView(BaseModel):
    hardware: str
    target: str | None = Field(description="What devices of this kind get, if they can afford it.")
    threads: int
    settled: bool
    verdict: str
    method: str = METHOD
    devices: list[DeviceTimingView]


def of_release(work: Work, model: str, version: str) -> list[HardwareTimingView]:
    placer, kinds = Placer(work, model, version), timings.by_kind(work, model, version)
    views = (_view(work, placer, kind, rows) for kind, rows in kinds.items() if rows)
    return sorted(views, key=lambda it: it.hardware)


def of_device(work: Work, device: Device) -> dict[str, HardwareTimingView]:
    """The timings of a device's kind of hardware, for each NAME:VERSION that it serves."""
    found, kind = {}, timings.kind_of(device.hello)
    for model in device.status.models if device.status else ():
        if (now := device.serving(model)) and (
            rows := timings.of_kind(work, model, kind, now.version)
        ):
            placer = Placer(work, model, now.version)
            view = found[f"{model}:{now.version}"] = _view(work, placer, kind, rows)
            if view.target not in (None, now.target):
                view.verdict += f" This device serves {now.target}."
    return found


def _view(
    work: Work, placer: Placer, kind: str, rows: Sequence[DeviceTiming]
) -> HardwareTimingView:
    devices = {it.id: it for it in inventory.load(work, [row.device for row in rows])}
    alike = (it for it in devices.values() if timings.kind_of(it.hello) == kind)
    placement = next(
        (it for one in alike if (it := placer.place(one, despite_pin=True)).choices), None
    )
    best, settled, verdict = None, False, "The devices that timed it have changed since."
    if placement:
        reports, targets = timings.reports_in(rows), [it.target for it in placement.suited]
        best = Option(placement.choices[0].target, placement.choices[0].threads)
        settled = fastest.is_settled(Option(targets[0]), targets, reports)
        verdict = fastest.in_words(best, targets, reports, timings.barred_in(rows))
    return HardwareTimingView(
        hardware=rows[0].hardware,
        target=best.target if best else None,
        threads=best.threads if best else 0,
        settled=settled,
        verdict=verdict,
        devices=[_device_view(it, devices[it.device].name) for it in rows],
    )


def _device_view(row: DeviceTiming, name: str) -> DeviceTimingView:
    found, figures = row.found, row.found.figures if row.found else ()
    return DeviceTimingView(
        device=name,
        asked=row.asked,
        state=_state(row),
        busy=found.busy if found else None,
        figures=[
            FigureView(**msgspec.structs.asdict(it)) for it in sorted(figures, key=lambda it: it.ms)
        ],
        problems=found.problems if found else {},
        refused=row.refused,
    )


def _state(row: DeviceTiming) -> State:
    if row.found:
        return "timed" if row.found.figures else "failed"
    if not row.number:
        return "not asked"
    return "timing" if row.is_open else "no answer"
