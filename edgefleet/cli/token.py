"""`edgefleet token`."""

from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, emit, err, local_time, print_table, say
from edgefleet.cli.device_view import labels_of
from edgefleet.cli.login import connect
from edgefleet_common.errors import EdgefleetError
from edgefleet_common.units import parse_pairs, parse_seconds

app = typer.Typer(no_args_is_help=True, help="Join tokens, with which devices enrol.")


@app.command()
def create(
    uses: Annotated[int, typer.Option(help="How many devices may enrol with it.")] = 1,
    expires: Annotated[str, typer.Option(help="How long it lasts.")] = "7d",
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Given to its devices.")
    ] = None,
    approval: Annotated[
        bool, typer.Option("--approval", help="Its devices get nothing until approved.")
    ] = False,
    installer: Annotated[
        bool, typer.Option("--installer", help="Print the line that installs the agent with it.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a join token. Only the token, or its line, goes to standard output."""
    seconds, labels, client = parse_seconds(expires), parse_pairs(label or ()), connect()
    if installer and all(it["name"] != "edgefleet" for it in client.wheels()):
        raise EdgefleetError(
            "The server has no wheel of Edgefleet to give a board. Build them with `make wheels`, "
            "and run `edgefleet wheel add dist`."
        )
    made = client.create_token(
        uses, expires_in_seconds=seconds, labels=labels, needs_approval=approval
    )

    def show() -> None:
        print(made["installer" if installer else "token"], flush=True)
        where = "On each" if uses > 1 else "On the device"
        step = f"{where}, run {'that line.' if installer else '`edgefleet-agent enroll TOKEN`.'}"
        err.print(
            f"Good for {uses} device{'s' * (uses > 1)} until {local_time(made['expires'])}. {step}"
        )
        if made.get("local_only"):
            err.print(
                "Only the server's own machine can use it, because it names a loopback address. "
                "For others, restart the server with --address HOST, and make a new token."
            )

    emit(made, as_json, show)


@app.command("list")
def list_tokens(as_json: JsonFlag = False) -> None:
    """List the join tokens that can still be used."""
    tokens = connect().tokens()
    rows = [(it["id"], it["uses_left"], local_time(it["expires"]), labels_of(it)) for it in tokens]
    emit(
        tokens,
        as_json,
        lambda: print_table(("Token", "Uses left", "Expires", "Labels"), rows, "None."),
    )


@app.command()
def revoke(
    token_id: Annotated[int, typer.Argument(metavar="ID")], as_json: JsonFlag = False
) -> None:
    """Let no more devices enrol with a join token."""
    connect().revoke_token(token_id)
    emit({"id": token_id}, as_json, lambda: say(f"Revoked join token {token_id}."))
