"""`edgefleet simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from edgefleet.cli.console import err
from ota.units import parse_pairs, parse_seconds

app = typer.Typer()


@app.command()
def simulate(
    join_token: Annotated[str, typer.Argument(help="With enough uses for the devices.")],
    devices: Annotated[int, typer.Option(min=1, max=10_000)] = 10,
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
    heartbeat: str = "5s",
    state: Annotated[
        Path | None, typer.Option(help="Keep them here, to come back as the same devices.")
    ] = None,
) -> None:
    """Run devices until stopped: the real agent over real MQTT, with a simulated runtime."""
    from edgefleet.simulator.faults import parse_fault
    from edgefleet.simulator.fleet import Scenario, run

    scenario = Scenario(
        token=join_token,
        targets=tuple(target or ()),
        labels=parse_pairs(label or ()),
        faults=tuple(map(parse_fault, fault or ())),
        rate=rate,
        heartbeat_seconds=min(max(parse_seconds(heartbeat), 0.1), 86_400),
    )
    run(
        scenario,
        devices,
        state,
        lambda: err.print(f"{devices} simulated devices are running. Ctrl-C stops them."),
    )
