"""Puts the commands together, and turns errors into messages and exit statuses."""

import json
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from edgefleet.cli import (
    admin,
    alert,
    build,
    cameras,
    capture,
    demo,
    deploy,
    device,
    exchange,
    group,
    key,
    login,
    passphrases,
    predict,
    release,
    remote,
    report,
    rollout,
    sample,
    sample_files,
    server,
    server_folder,
    settings,
    simulate,
    target,
    token,
    unit,
    webhook,
    wheel,
)
from edgefleet.cli.console import err, printable
from edgefleet_common.errors import EdgefleetError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for verbs in (
    build,
    predict,
    deploy,
    report,
    cameras,
    simulate,
    demo,
    server,
    server_folder,
    unit,
    login,
    admin,
):
    app.add_typer(verbs.app)
for noun in (
    target,
    release,
    rollout,
    device,
    settings,
    group,
    capture,
    sample,
    token,
    wheel,
    alert,
    webhook,
    key,
):
    app.add_typer(noun.app, name=noun.__name__.rpartition(".")[2])
release.app.add_typer(exchange.app)
sample.app.add_typer(sample_files.app)
device.app.add_typer(remote.devices)
device.app.add_typer(cameras.devices)
app.add_typer(remote.models, name="model")
app.add_typer(admin.users, name="user")
app.add_typer(admin.tokens, name="api-token")


def _print_version(asked: bool) -> None:
    if asked:
        print(version("edgefleet"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Take a trained model to a fleet of edge devices."""
    passphrases.take_from_environment()


def run() -> None:
    try:
        app(prog_name="edgefleet")
    except EdgefleetError as error:
        _fail(error.code, str(error), error.exit_status)
    except OSError as error:
        _fail("system", str(error), 1)


def _fail(code: str, message: str, status: int) -> None:
    err.print("Error:", "\n".join(map(printable, message.splitlines())), style="red")
    if "--json" in sys.argv:
        print(json.dumps({"error": {"code": code, "message": message}}))
    sys.exit(status)
