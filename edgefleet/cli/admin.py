"""`edgefleet user`, `api-token` and `audit`."""

import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgefleet.cli.console import (
    JsonFlag,
    YesFlag,
    ask_secret,
    confirm,
    emit,
    err,
    local_time,
    print_table,
    say,
)
from edgefleet.cli.login import connect
from edgefleet_common.dates import parse_range
from edgefleet_common.units import parse_seconds

if TYPE_CHECKING:
    from edgefleet.client import Client

app = typer.Typer()
users = typer.Typer(no_args_is_help=True, help="People who log in with a password.")
tokens = typer.Typer(no_args_is_help=True, help="Tokens with which programs use the API.")

_ROLE = typer.Option(help="viewer, operator or admin.")
Samples = Annotated[
    bool | None,
    typer.Option(help="May see samples from the field. Only a new admin may by default."),
]
_DATES = "this date or time: 2026-03-14, 2026-03-14 09:30, yesterday, or 7d ago."


@users.command("add")
def add_user(
    name: str,
    role: Annotated[str, _ROLE] = "viewer",
    samples: Samples = None,
    as_json: JsonFlag = False,
) -> None:
    """Add a user. The password is asked for, or read from standard input."""
    user = connect().add_user(
        name, role.lower(), ask_secret("Password", twice=True), samples=samples
    )
    emit(user, as_json, lambda: say(f"Added {user['name']} as {_access(user)}."))


@users.command("set")
def change_user(
    name: str,
    role: Annotated[str | None, _ROLE] = None,
    password: Annotated[bool, typer.Option("--password", help="Ask for a new one.")] = False,
    samples: Samples = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Change a user's role, permission or password."""
    client = connect()
    if role and role.lower() != "admin" and (own := _own_access(client, name.lower())):
        confirm(f"{name} is no longer an admin.{own}", yes)
    new = ask_secret("New password", twice=True) if password else None
    user = client.change_user(name, role=role and role.lower(), password=new, samples=samples)
    emit(user, as_json, lambda: say(f"Saved {user['name']}, {_access(user)}."))


@users.command("list")
def list_users(as_json: JsonFlag = False) -> None:
    """List the users."""
    found = connect().users()
    rows = [(it["name"], _access(it)) for it in found]
    emit(found, as_json, lambda: print_table(("User", "Role"), rows, "No users yet."))


@users.command("remove")
def remove_user(name: str, yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Remove a user."""
    own = _own_access(client := connect(), name.lower())
    confirm(f"{name} is logged out everywhere, and cannot log in again.{own}", yes)
    client.remove_user(name)
    emit({"name": name}, as_json, lambda: say(f"Removed {name}."))


@tokens.command("create")
def create_token(
    name: str,
    role: Annotated[str, _ROLE] = "viewer",
    expires: Annotated[str, typer.Option(help="How long it lasts.")] = "90d",
    samples: Samples = None,
    as_json: JsonFlag = False,
) -> None:
    """Make an API token. Only the token goes to standard output, and it is not shown again."""
    made = connect().create_api_token(
        name, role.lower(), expires_in_seconds=parse_seconds(expires), samples=samples
    )
    emit(made, as_json, lambda: print(made["token"], flush=True))
    also = ", and the permission for samples," * made["samples"]
    err.print(f"It has the {made['role']} role{also} until {local_time(made['expires'])}.")


@tokens.command("list")
def list_tokens(as_json: JsonFlag = False) -> None:
    """List the API tokens."""
    found = connect().api_tokens()
    rows = [(it["name"], _access(it), local_time(it["expires"]) or "never") for it in found]
    emit(found, as_json, lambda: print_table(("Token", "Role", "Expires"), rows))


@tokens.command("revoke")
def revoke_token(name: str, yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Revoke an API token."""
    own = _own_access(client := connect(), f"token:{name}")
    confirm(f"Whatever uses {name} stops working at once.{own}", yes)
    client.revoke_api_token(name)
    emit({"name": name}, as_json, lambda: say(f"Revoked {name}."))


@app.command()
def audit(
    who: Annotated[
        str | None, typer.Option(help="A user, token:NAME, device:NAME or server.")
    ] = None,
    action: Annotated[str | None, typer.Option(help="Such as start_rollout.")] = None,
    search: Annotated[
        str | None, typer.Option(help="A release, a device's name, or part of a subject.")
    ] = None,
    since: Annotated[str | None, typer.Option(help=f"From {_DATES}")] = None,
    until: Annotated[str | None, typer.Option(help=f"To the end of {_DATES}")] = None,
    limit: Annotated[int, typer.Option(min=1, help="It does not apply to --csv.")] = 50,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all that match, as CSV.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show who did what, newest first."""
    start, end = parse_range(since, until, time.time())
    wanted: dict[str, Any] = {"who": who, "action": action, "search": search}
    if as_csv and not as_json:
        connect().export_audit(sys.stdout.buffer, since=start, until=end, **wanted)
        return
    found = connect().audit(since=start, until=end, limit=limit, **wanted)
    rows = [(local_time(it["at"]), it["sentence"]) for it in found]
    emit(found, as_json, lambda: print_table(("Time", "Entry"), rows, "No entry matches."))
    if len(found) == limit and not as_json:
        err.print(f"Those are the latest {limit}. --limit shows more.")


def _access(holder: dict[str, Any]) -> str:
    return f"{holder['role']}{', with samples' * holder['samples']}"


def _own_access(client: "Client", name: str) -> str:
    yours: bool = client.who_am_i()["name"] == name
    return " That is your own access, and you cannot give it back to yourself." * yours
