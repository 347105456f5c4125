"""`edgefleet wheel`."""

from pathlib import Path
from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, emit, err, print_table, say, size
from edgefleet.cli.login import connect

app = typer.Typer(no_args_is_help=True, help="The wheels that the installer takes to new boards.")


@app.command()
def add(
    paths: Annotated[list[Path], typer.Argument(help="Wheels, or folders of them.")],
    as_json: JsonFlag = False,
) -> None:
    """Upload wheels: Edgefleet's own, and those that it needs."""
    added = connect().add_wheels(*paths, progress=err.print)
    note = f"Added {len(added)}. `edgefleet token create --installer` gives the line for a board."
    emit(added, as_json, lambda: say(note))


@app.command("list")
def list_wheels(as_json: JsonFlag = False) -> None:
    """List the server's wheels."""
    wheels = connect().wheels()
    rows = [(it["file"], size(it["bytes"])) for it in wheels]
    emit(wheels, as_json, lambda: print_table(("Wheel", "Size"), rows, "None."))


@app.command()
def remove(
    file: Annotated[str, typer.Argument(help="As listed.")], as_json: JsonFlag = False
) -> None:
    """Delete a wheel from the server. Boards that have installed it keep it."""
    connect().remove_wheel(file)
    emit({"file": file}, as_json, lambda: say(f"Removed {file}."))
