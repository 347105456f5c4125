"""`edgefleet group`."""

from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, YesFlag, confirm, emit, print_table, say
from edgefleet.cli.login import connect
from edgefleet_common.units import parse_pairs

app = typer.Typer(no_args_is_help=True, help="Saved selections of devices.")


@app.command("set")
def save(
    name: str,
    select: Annotated[list[str], typer.Option(metavar="KEY=VALUE", help="Repeatable.")],
    as_json: JsonFlag = False,
) -> None:
    """Make or change a group. Devices that come into it follow its latest rollouts."""
    group = connect().save_group(name, parse_pairs(select))
    emit(group, as_json, lambda: say(f"Saved {name}. Devices in it now: {group['devices']}."))


@app.command("list")
def list_groups(as_json: JsonFlag = False) -> None:
    """List the groups."""
    groups = connect().groups()
    rows = [
        (it["name"], ", ".join(map("=".join, it["select"].items())), it["devices"]) for it in groups
    ]
    emit(
        groups,
        as_json,
        lambda: print_table(("Group", "Selects", "Devices"), rows, "No groups yet."),
    )


@app.command()
def delete(name: str, yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Delete a group. Its devices keep what they run."""
    confirm(f"Devices that enrol later no longer follow the rollouts to {name}.", yes)
    connect().delete_group(name)
    emit({"name": name}, as_json, lambda: say(f"Deleted {name}."))
