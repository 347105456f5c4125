"""Join tokens, devices and alerts."""

import time
from collections.abc import Mapping

from edgefleet.client.http import POLL_SECONDS, Api, Document, TimedOutError, given


class Devices(Api):
    def create_token(
        self,
        uses: int = 1,
        *,
        expires_in_seconds: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Document:
        body = given(uses=uses, expires_in_seconds=expires_in_seconds, labels=labels)
        return dict(self._call("POST", "join-tokens", json=body))

    def devices(self, select: Mapping[str, str] | None = None) -> list[Document]:
        pairs = list(map("=".join, (select or {}).items()))
        return list(self._call("GET", "devices", params={"select": pairs}))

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
        """An empty value removes its label, and a rate of 0 lifts the cap."""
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
            fresh = [it for it in self.device(name)["benchmarks"] if it not in before["benchmarks"]]
            if {it["model"] for it in fresh} >= before["models"].keys():
                return fresh
            if time.monotonic() > deadline:
                raise TimedOutError(
                    f"{name} has not answered yet. See `edgefleet device show {name}` later."
                )
            time.sleep(POLL_SECONDS)

    def admit_device(self, request: bytes) -> Document:
        """The reply to a file from `edgefleet-agent enroll --request`."""
        return dict(self._call("POST", "enrolments", content=request))

    def import_report(self, report: bytes) -> Document:
        return dict(self._call("POST", "field-reports", content=report))

    def alerts(self, *, acknowledged: bool = False) -> list[Document]:
        return list(self._call("GET", "alerts", params={"acknowledged": acknowledged}))

    def acknowledge_alert(self, alert_id: int) -> Document:
        return dict(self._call("POST", "alerts", alert_id, "acknowledge"))
