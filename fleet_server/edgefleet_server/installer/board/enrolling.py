"""Gives the board an identity, unless it has one that it can use."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from edgefleet_server.installer.board.server import Server
from edgefleet_server.installer.board.system import (
    AGENT,
    GROUPS,
    SERVICE,
    STATE,
    USER,
    InstallError,
    run,
    say,
    succeeds,
)

USED_UP = "The join token is used up. Make another with `edgefleet token create`."


def enrol(token: str, name: str | None, *, has_a_use_left: bool) -> str:
    """Returns the device's id."""
    known: dict[str, Any] = {}
    with suppress(InstallError):
        known = _ask_agent("status")
    if known.get("retired"):
        raise InstallError("It was retired. Run the line with --uninstall --purge, and then again.")
    if known.get("protection", {}).get("state") == "lost":
        say(f"Its TPM cannot unseal the key of {known['name']}. Revoke that device on the server.")
        if not has_a_use_left:
            raise InstallError(USED_UP)
    elif known.get("id"):  # An agent with no identity runs too, to serve what it has.
        say(f"It is enrolled already, as {known['name']}.")
        return str(known["id"])
    with _stopped():
        made = _ask_agent("enroll", token, *([f"--name={name}"] if name else []))
    say(f"Enrolled as {made['name']}.")
    return str(made["id"])


def check_membership(server: Server, device: str) -> None:
    with server.open(f"devices/{quote(device)}") as reply:
        standing = json.load(reply)
    if standing != "enrolled":
        cause = "was revoked" if standing == "revoked" else "is enrolled with another server"
        raise InstallError(
            f"This board {cause}, so it has not joined {server.url}. To enrol it anew, run the "
            "line with --purge, which deletes its models and its agent.toml. Then run a new line."
        )


def _ask_agent(*words: str) -> dict[str, Any]:
    user = {"user": USER, "group": USER, "extra_groups": GROUPS}
    return dict(json.loads(run(AGENT, *words, "--json", "--state", STATE, **user)))


@contextmanager
def _stopped() -> Iterator[None]:
    """Stops the service, which holds the state folder. If the block fails, it serves again."""
    state = run("systemctl", "show", "--value", "--property=ActiveState", SERVICE).strip()
    if state in ("inactive", "failed"):
        yield
        return
    run("systemctl", "stop", SERVICE)
    try:
        yield
    except BaseException:
        succeeds("systemctl", "start", "--no-block", SERVICE)
        raise
