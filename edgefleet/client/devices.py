"""Join tokens, devices and alerts."""

from collections.abc import Mapping

from edgefleet.client.http import Api, Document, given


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

    def admit_device(self, request: bytes) -> Document:
        """The reply to a file from `edgefleet-agent enroll --request`."""
        return dict(self._call("POST", "enrolments", content=request))

    def import_report(self, report: bytes) -> Document:
        return dict(self._call("POST", "field-reports", content=report))

    def alerts(self, *, acknowledged: bool = False) -> list[Document]:
        return list(self._call("GET", "alerts", params={"acknowledged": acknowledged}))

    def acknowledge_alert(self, alert_id: int) -> Document:
        return dict(self._call("POST", "alerts", alert_id, "acknowledge"))
