"""Devices from afar: their settings, logs and diagnoses, restarts, and taking things off them."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from edgefleet.client.http import (
    POLL_SECONDS,
    Api,
    Document,
    TimedOutError,
    UnreachableError,
    given,
)
from edgefleet_common.durable import AnyPath, write_durably
from edgefleet_common.errors import EdgefleetError
from edgefleet_common.toml import read_toml
from edgefleet_ota.commands import MAX_LINES
from edgefleet_ota.settings.keys import flatten

FOLLOW_SECONDS = 1.5  # Between two requests for a log, which keeps within the server's limit.
_PASSING = {
    TimedOutError.code: "The device does not answer.",
    UnreachableError.code: "The server cannot be reached.",
    "store": "The server cannot reach its database.",
    "throttled": "Others are reading this log too, so its lines come later.",
}


class Remote(Api):
    """`scope` is `device=NAME`, or `group=NAME` and `select={...}`. Without it, the whole fleet."""

    def set_settings(
        self, values: Mapping[str, object], *, dry_run: bool = False, **scope: Any
    ) -> Document:
        """Set values by dotted key. The reply's `change` is None if nothing differs."""
        return self._edit(values=dict(values), dry_run=dry_run, **scope)

    def unset_settings(
        self, keys: Iterable[str], *, dry_run: bool = False, **scope: Any
    ) -> Document:
        return self._edit(unset=list(keys), dry_run=dry_run, **scope)

    def apply_settings(self, file: AnyPath, *, dry_run: bool = False, **scope: Any) -> Document:
        """Set a TOML file's values, and unset what only an earlier file had."""
        values = flatten(read_toml(Path(file)))
        values.pop("format", None)
        return self._edit(values=values, from_file=True, dry_run=dry_run, **scope)

    def settings(self) -> list[Document]:
        return self._list("settings")

    def device_settings(self, name: str) -> Document:
        return dict(self._call("GET", "devices", name, "settings"))

    def retry_settings(self, name: str) -> Document:
        return dict(self._call("POST", "devices", name, "settings", "retry"))

    def settings_history(self, most: int | None = None) -> list[Document]:
        return self._list("settings", "changes", most=most)

    def settings_change(self, number: int) -> Document:
        return dict(self._call("GET", "settings", "changes", number))

    def roll_back_settings(self, number: int) -> Document:
        return dict(self._call("POST", "settings", "changes", number, "rollback"))

    def wait_for_settings(self, number: int, *, timeout_seconds: float | None = None) -> Document:
        """Wait until a change, or its rollback, has reached the devices that are online."""
        return _settled(lambda: self.settings_change(number), f"Change {number}", timeout_seconds)

    def remove_model(self, model: str, **scope: Any) -> Document:
        return dict(self._call("POST", "models", model, "removals", json=given(**scope)))

    def wait_for_removal(self, number: int, *, timeout_seconds: float | None = None) -> Document:
        return _settled(
            lambda: self._call("GET", "removals", number), "The removal", timeout_seconds
        )

    def retire_device(self, name: str) -> Document:
        return dict(self._call("POST", "devices", name, "retire"))

    def device_logs(
        self,
        name: str,
        *,
        since_seconds: float | None = None,
        lines: int | None = None,
        timeout_seconds: float = 60,
    ) -> list[Document]:
        """The newest lines of an agent's log: 200, or with `since_seconds` all since then."""
        query = given(since_seconds=since_seconds, lines=lines)
        query = query if since_seconds is None else {"lines": MAX_LINES} | query
        return list(self._command(name, "logs", timeout_seconds, **query)["lines"])

    def follow_device_logs(
        self,
        name: str,
        *,
        timeout_seconds: float = 60,
        on_delay: Callable[[str], None] = lambda reason: None,
        **query: Any,
    ) -> Iterator[Document]:
        """Yield what `device_logs` gives, and then each new line.

        It waits while the device or the server is away, and tells `on_delay` why, once each time.
        """
        lines = self.device_logs(name, timeout_seconds=timeout_seconds, **query)
        newest = lines or self.device_logs(name, lines=1, timeout_seconds=timeout_seconds)
        after, is_delayed = newest[-1]["at"] if newest else 0, False
        while True:
            yield from lines
            time.sleep(FOLLOW_SECONDS)
            seconds = max(timeout_seconds, 30)
            try:
                lines = self._command(name, "logs", seconds, after=after, lines=MAX_LINES)["lines"]
                is_delayed = False
            except EdgefleetError as error:
                if error.code not in _PASSING:
                    raise
                if not is_delayed:
                    on_delay(_PASSING[error.code])
                lines, is_delayed = [], True
            after = lines[-1]["at"] if lines else after

    def restart_device(self, name: str, *, timeout_seconds: float = 120) -> Document:
        """Restart a device's agent, and wait until it is back."""
        return self._command(name, "restart", timeout_seconds)

    def diagnose_device(self, name: str, out: AnyPath, *, timeout_seconds: float = 120) -> Document:
        """Write a ZIP file with a device's state, settings, packages and log."""
        done = self._command(name, "diagnose", timeout_seconds)
        with self._stream("GET", "devices", name, "commands", done["number"], "file") as reply:
            write_durably(Path(out), reply.read(), private=True)
        return done

    def _edit(self, **body: Any) -> Document:
        return dict(self._call("POST", "settings", "changes", json=given(**body)))

    def _command(self, name: str, action: str, seconds: float, **query: Any) -> Document:
        body = {"action": action, "expires_in_seconds": seconds, **query}
        command = self._call("POST", "devices", name, "commands", json=body)
        while command["state"] == "waiting":
            time.sleep(POLL_SECONDS)
            command = self._call("GET", "devices", name, "commands", command["number"])
        if (command["state"], action) == ("expired", "restart"):
            raise TimedOutError(
                f"{name} did not answer within {seconds:g} s. It is away, or it is still "
                f"restarting. See `edgefleet device show {name}`."
            )
        if command["state"] == "expired":
            raise TimedOutError(
                f"{name} did not answer within {seconds:g} s, and will no longer take that "
                f"command. See `edgefleet device show {name}`."
            )
        if command["state"] == "failed":
            raise EdgefleetError(f"{name} could not do that. {command['reason']}")
        return dict(command)


def _settled(look: Callable[[], Document], what: str, seconds: float | None) -> Document:
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    while not (found := look())["settled"]:
        if time.monotonic() > deadline:
            raise TimedOutError(f"{what} has not finished in {seconds:g} s, and goes on.")
        time.sleep(POLL_SECONDS)
    return found
