"""`edgefleet login`, and finding the server for every other command."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from edgefleet.cli.console import JsonFlag, ask_secret, emit, say
from edgefleet_common.durable import write_durably
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.formats import FORMAT, decode, encode_readably

if TYPE_CHECKING:
    from edgefleet.client import Client

app = typer.Typer()

DEFAULT_URL = "http://127.0.0.1:8400"


class _Login(msgspec.Struct):
    url: str
    token: str
    ca: str | None = None
    format: int = FORMAT


@app.command()
def login(
    url: Annotated[str, typer.Argument(help="The server's address.")] = DEFAULT_URL,
    user: Annotated[str | None, typer.Option(help="Log in with this user's password.")] = None,
    token_file: Annotated[
        Path | None,
        typer.Option(help="Such as the server's admin-token. Otherwise it is asked for."),
    ] = None,
    ca: Annotated[Path | None, typer.Option(help="The server's tls/ca.pem, for https.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Save the server's address and an API token for the other commands."""
    from edgefleet.client import Client

    if user:
        client = Client.log_in(url, user, ask_secret("Password"), ca=ca)
    else:
        token = token_file.read_text(errors="replace") if token_file else ask_secret("API token")
        client = Client(url, token, ca=ca)
    with client:
        caller = client.who_am_i()
    saved = _Login(client.url, client.token, str(ca.resolve()) if ca else None)
    write_durably(_saved_path(), encode_readably(saved), private=True)
    note = f"Logged in to {client.url} as {caller['name']} ({caller['role']})."
    emit({"url": client.url, **caller}, as_json, lambda: say(note))


@app.command()
def logout(as_json: JsonFlag = False) -> None:
    """End the saved login, and forget it."""
    if _saved_path().exists() and not os.environ.get("EDGEFLEET_TOKEN"):
        with suppress(EdgefleetError):  # A server that is away must not keep the token here.
            connect().log_out()
    _saved_path().unlink(missing_ok=True)
    emit({}, as_json, lambda: say("Logged out."))


@app.command()
def dashboard(as_json: JsonFlag = False) -> None:
    """Print a link that logs you in to the dashboard. It works for five minutes."""
    link = connect().login_link()
    emit({"url": link}, as_json, lambda: print(link))


def connect() -> "Client":
    """Makes a client from the environment, or else from the saved login.

    A saved token goes only to the server that it was saved for.
    """
    from edgefleet.client import Client

    path = _saved_path()
    saved = decode(path.read_bytes(), _Login, f"file {path}") if path.exists() else None
    url = os.environ.get("EDGEFLEET_URL") or (saved.url if saved else DEFAULT_URL)
    if saved and saved.url != url.rstrip("/"):
        saved = None
    token = os.environ.get("EDGEFLEET_TOKEN") or (saved and saved.token)
    if not token:
        raise InputError(
            f"There is no API token for {url}. Run `edgefleet login`, or set EDGEFLEET_URL and "
            "EDGEFLEET_TOKEN."
        )
    return Client(url, token, ca=os.environ.get("EDGEFLEET_CA") or (saved.ca if saved else None))


def _saved_path() -> Path:
    return Path(typer.get_app_dir("edgefleet")) / "login.json"
