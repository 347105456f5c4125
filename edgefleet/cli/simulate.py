"""`edgefleet simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, emit, err, say
from edgefleet_common.errors import InputError
from edgefleet_common.units import parse_pairs, parse_seconds

app = typer.Typer()

MOST_AGENTS = 500  # Unless --no-light insists. Each takes a few megabytes and eight threads.


@app.command()
def simulate(
    join_token: Annotated[str, typer.Argument(help="With enough uses for the devices.")],
    devices: Annotated[int, typer.Option(min=1, max=50_000)] = 10,
    target: Annotated[
        list[str] | None, typer.Option(help="The hardware to play, in turn. Default: this CPU's.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For each device.")
    ] = None,
    fault: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND@VERSION[/TARGET]",
            help="What goes wrong: slow, errors, collapse, crash, silence or wrong-answers.",
        ),
    ] = None,
    rate: Annotated[float, typer.Option(min=0, max=1000, help="Requests a second, on each.")] = 2,
    heartbeat: Annotated[
        str | None, typer.Option(help="Default: 5s, or for light devices 30s, as an agent's.")
    ] = None,
    light: Annotated[
        bool | None,
        typer.Option(help="For load: devices that run and keep no model. Default: above 500."),
    ] = None,
    report_every: Annotated[
        str | None, typer.Option(help="For light devices' metrics. Default: each heartbeat.")
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(help="Keep them here, and enrolled, to come back as the same devices."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run simulated devices until stopped, each with its own key and its own MQTT connection."""
    from edgefleet.simulator.fleet import run
    from edgefleet.simulator.scenario import Scenario, parse_fault

    light = devices > MOST_AGENTS and not fault if light is None else light
    if light and fault:
        raise InputError("Light devices run no model, so they have no faults. Leave out --light.")
    if report_every and not light:
        raise InputError("An agent reports at each heartbeat. Use --heartbeat, or add --light.")
    heartbeat = heartbeat or ("30s" if light else "5s")
    scenario = Scenario(
        token=join_token,
        targets=tuple(target or ()),
        labels=parse_pairs(label or ()),
        faults=tuple(map(parse_fault, fault or ())),
        rate=rate,
        heartbeat_seconds=_period(heartbeat),
        report_seconds=_period(report_every or heartbeat),
        light=light,
    )
    running = f"{devices} {'light ' * light}simulated devices are running. Ctrl-C stops them."
    sent = run(scenario, devices, state, lambda: err.print(running))
    kept = "They stay enrolled, and rollouts wait for them until they return or are revoked."
    err.print(kept if state else "They have left the fleet.")
    note = (
        f"They made {sent['reports']:,} reports, with {sent['requests']:,} requests and "
        f"{sent['events']:,} events. {sent['unacknowledged']:,} got no receipt."
    )
    emit({"devices": devices, **sent}, as_json, lambda: say(note) if light else None)


def _period(text: str) -> float:
    return min(max(parse_seconds(text), 0.1), 86_400)
