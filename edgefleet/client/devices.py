"""Join tokens, devices and groups."""

import io
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from edgefleet.client.device_table import read_device_table
from edgefleet.client.http import (
    POLL_SECONDS,
    Api,
    Document,
    TimedOutError,
    UnreachableError,
    given,
    pairs,
)
from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.field_report import MAX_REPORT_BYTES


class Devices(Api):
    def create_token(
        self,
        uses: int = 1,
        *,
        expires_in_seconds: float | None = None,
        labels: Mapping[str, str] | None = None,
        needs_approval: bool = False,
    ) -> Document:
        body = given(
            uses=uses,
            expires_in_seconds=expires_in_seconds,
            labels=labels,
            needs_approval=needs_approval,
        )
        return dict(self._call("POST", "join-tokens", json=body))

    def tokens(self) -> list[Document]:
        return self._list("join-tokens")

    def revoke_token(self, token_id: int) -> None:
        self._call("DELETE", "join-tokens", token_id)

    def devices(
        self,
        select: Mapping[str, str] | None = None,
        group: str | None = None,
        *,
        revoked: bool = False,
    ) -> list[Document]:
        """List the devices. With `revoked`, list those that were revoked instead."""
        return self._list("devices", **given(select=pairs(select), group=group, revoked=revoked))

    def hardware(
        self, select: Mapping[str, str] | None = None, group: str | None = None
    ) -> list[Document]:
        return list(self._call("GET", "hardware", params=given(select=pairs(select), group=group)))

    def device(self, name: str) -> Document:
        return dict(self._call("GET", "devices", name))

    def change_device(
        self,
        name: str,
        *,
        new_name: str | None = None,
        labels: Mapping[str, str] | None = None,
        bytes_per_second: int | None = None,
    ) -> Document:
        """Change a device's name, labels or bandwidth cap.

        An empty value removes its label, and a rate of 0 lifts the cap.
        """
        body = given(name=new_name, labels=labels, bytes_per_second=bytes_per_second)
        return dict(self._call("PATCH", "devices", name, json=body))

    def revoke_device(self, name: str) -> Document:
        return dict(self._call("POST", "devices", name, "revoke"))

    def benchmark_device(self, name: str, *, timeout_seconds: float = 120) -> list[Document]:
        """Have a device measure its models, and wait for the results."""
        before, deadline = (
            self._call("POST", "devices", name, "benchmark"),
            time.monotonic() + timeout_seconds,
        )
        while True:
            now = self.device(name)
            fresh: list[Document] = now["benchmarks"][
                : now["benchmarks_done"] - before["benchmarks_done"]
            ]
            if {it["model"] for it in fresh} >= before["models"].keys():
                return fresh
            if time.monotonic() > deadline:
                raise TimedOutError(
                    f"{name} has not answered yet. See `edgefleet device show {name}` later."
                )
            time.sleep(POLL_SECONDS)

    def admit_device(self, request: bytes) -> Document:
        """Return the reply to a file from `edgefleet-agent enroll --request`."""
        return dict(self._call("POST", "enrolments", content=request))

    def import_report(self, report: bytes | BinaryIO) -> Document:
        """Take in a file from `edgefleet-agent report`, and the samples that follow its first line.

        The result counts the new `samples`, and has the count of any `refused` by their reason.
        """
        file = io.BytesIO(report) if isinstance(report, bytes) else report
        lines = iter(lambda: file.readline(MAX_REPORT_BYTES + 1), b"")
        done = self._call("POST", "field-reports", content=next(lines, b""))
        samples, refused = 0, Counter[str]()
        for line in filter(bytes.strip, lines):
            try:
                samples += self._call("POST", "field-reports", "samples", content=line)["is_new"]
            except UnreachableError:
                raise
            except EdgefleetError as error:
                refused[str(error)] += 1
        return dict(done, samples=samples, refused=dict(refused))

    def import_labels(self, table: AnyPath) -> Document:
        """Label devices from a CSV file with a `name` column, and one for each label."""
        return dict(self._call("POST", "labels", json={"devices": read_device_table(Path(table))}))

    def approve_device(self, name: str) -> Document:
        return dict(self._call("POST", "devices", name, "approve"))

    def pin_device(
        self, name: str, model: str, version: str | None = None, *, accept_changes: bool = False
    ) -> Document:
        body = given(version=version, accept_changes=accept_changes)
        return dict(self._call("PUT", "devices", name, "pins", model, json=body))

    def unpin_device(self, name: str, model: str) -> Document:
        return dict(self._call("DELETE", "devices", name, "pins", model))

    def groups(self) -> list[Document]:
        return self._list("groups")

    def save_group(self, name: str, select: Mapping[str, str]) -> Document:
        return dict(self._call("PUT", "groups", name, json={"select": select}))

    def delete_group(self, name: str) -> None:
        self._call("DELETE", "groups", name)
