"""`edgefleet demo`."""

from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def demo(
    leave: Annotated[
        bool, typer.Option("--exit", help="Stop at the end, and do not stay up.")
    ] = False,
) -> None:
    """Build, roll out, serve offline, roll back and count with a camera, all on this machine."""
    from edgefleet.demo.script import run

    run(stay=not leave)
