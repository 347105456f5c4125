"""`edgefleet alert`."""

from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, emit, local_time, print_table, say
from edgefleet.cli.login import connect

app = typer.Typer(no_args_is_help=True, help="What needs an operator.")


@app.command("list")
def list_alerts(
    everything: Annotated[
        bool, typer.Option("--all", help="Acknowledged and resolved ones too.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the open alerts."""
    alerts = connect().alerts(everything=everything)
    columns = ("Alert", "Raised", *["State"] * everything, "Device", "Message")
    rows = [
        (
            it["id"],
            local_time(it["raised"]),
            *[it["state"]] * everything,
            it["device"] or "",
            it["message"],
        )
        for it in alerts
    ]
    empty = "There have been no alerts." if everything else "Nothing needs attention."
    emit(alerts, as_json, lambda: print_table(columns, rows, empty))


@app.command()
def acknowledge(
    alert_id: Annotated[int, typer.Argument(metavar="ID")], as_json: JsonFlag = False
) -> None:
    """Close an alert."""
    emit(connect().acknowledge_alert(alert_id), as_json, lambda: say(f"Closed alert {alert_id}."))
