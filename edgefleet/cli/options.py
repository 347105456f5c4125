"""Options that several of the server's commands share."""

from pathlib import Path
from typing import Annotated

import typer

ReleaseName = Annotated[str, typer.Argument(metavar="NAME:VERSION")]
Select = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE", help="Only devices with this label, or name=NAME. Repeatable."
    ),
]
KeyFiles = Annotated[
    list[Path] | None, typer.Option("--key", help="A key that is kept off the server. Repeatable.")
]
DataFolder = Annotated[Path, typer.Option("--data", help="The server's folder.")]
DEFAULT_DATA = Path("edgefleet-data")
GroupName = Annotated[str | None, typer.Option("--group", help="Only this group's devices.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow it, and exit with 0 only on success.")]
Timeout = Annotated[str | None, typer.Option(help="Stop waiting after this long, as 10m.")]
