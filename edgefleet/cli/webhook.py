"""`edgefleet webhook`."""

from typing import Annotated

import typer

from edgefleet.cli.console import JsonFlag, YesFlag, confirm, emit, print_table, say
from edgefleet.cli.login import connect
from edgefleet_common.errors import EdgefleetError

app = typer.Typer(no_args_is_help=True, help="Where alerts are posted.")

Which = Annotated[str, typer.Argument(metavar="WEBHOOK", help="Its name or id.")]


@app.command()
def add(
    url: str,
    name: Annotated[str | None, typer.Option(help="By default, the URL's host.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Post every alert to a URL."""
    made = connect().add_webhook(url, name=name)
    note = (
        f"Added {made['name']}. Its secret, which is not shown again: {made['secret']}\n"
        f"Next: edgefleet webhook test {made['id']}"
    )
    emit(made, as_json, lambda: say(note))


@app.command("list")
def list_webhooks(as_json: JsonFlag = False) -> None:
    """List the webhooks, and what waits for each."""
    found = connect().webhooks()
    columns = ("Id", "Name", "URL", "State", "Waiting", "Problem")
    rows = [
        (it["id"], it["name"], it["url"], it["state"], it["waiting"], it["problem"] or "")
        for it in found
    ]
    emit(found, as_json, lambda: print_table(columns, rows, "No webhooks."))


@app.command("test")
def send_test(webhook_id: Which, as_json: JsonFlag = False) -> None:
    """Post a test message, and fail unless the receiver takes it."""
    tried = connect().test_webhook(webhook_id)
    if as_json or not tried["problem"]:
        emit(tried, as_json, lambda: say(f"{tried['name']} took the test."))
    if tried["problem"]:
        raise EdgefleetError(f"The test of {tried['name']} failed. {tried['problem']}")


@app.command()
def rename(webhook_id: Which, name: str, as_json: JsonFlag = False) -> None:
    """Give a webhook another name."""
    done = connect().rename_webhook(webhook_id, name)
    emit(done, as_json, lambda: say(f"Webhook {done['id']} is now {done['name']}."))


@app.command()
def remove(webhook_id: Which, yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Remove a webhook."""
    found = (client := connect()).webhook(webhook_id)
    confirm(f"{found['name']} gets no more alerts, not even those that wait for it.", yes)
    client.remove_webhook(found["id"])
    emit({"id": found["id"]}, as_json, lambda: say(f"Removed {found['name']}."))
