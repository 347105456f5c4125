"""Alerts, webhooks, traffic and the report."""

from collections.abc import Mapping, Sequence

from edgefleet.client.http import Api, Document, given, pairs
from edgefleet_common.errors import InputError


class Monitoring(Api):
    def alerts(self, *, everything: bool = False) -> list[Document]:
        return self._list("alerts", everything=everything)

    def acknowledge_alert(self, alert_id: int) -> Document:
        return dict(self._call("POST", "alerts", alert_id, "acknowledge"))

    def webhooks(self) -> list[Document]:
        """List the webhooks. This and the other webhook methods need the admin role."""
        return self._list("webhooks")

    def webhook(self, webhook_id: int | str) -> Document:
        """Find a webhook by its id or its name, as the other webhook methods do."""
        for found in self.webhooks():
            if str(webhook_id) in (str(found["id"]), found["name"]):
                return found
        raise InputError(f"There is no webhook {webhook_id}. See `edgefleet webhook list`.")

    def add_webhook(self, url: str, *, name: str | None = None) -> Document:
        return dict(self._call("POST", "webhooks", json=given(url=url, name=name)))

    def rename_webhook(self, webhook_id: int | str, name: str) -> Document:
        return dict(self._call("PATCH", "webhooks", self._id_of(webhook_id), json={"name": name}))

    def test_webhook(self, webhook_id: int | str) -> Document:
        """Posts a test message. The result's `problem` is None if the receiver took it."""
        return dict(self._call("POST", "webhooks", self._id_of(webhook_id), "test"))

    def remove_webhook(self, webhook_id: int | str) -> None:
        self._call("DELETE", "webhooks", self._id_of(webhook_id))

    def traffic(
        self,
        *,
        seconds: float | None = None,
        select: Mapping[str, str] | None = None,
        group: str | None = None,
    ) -> list[Document]:
        return list(
            self._call(
                "GET", "traffic", params=given(seconds=seconds, select=pairs(select), group=group)
            )
        )

    def report(
        self,
        *,
        seconds: float | None = None,
        select: Mapping[str, str] | None = None,
        group: str | None = None,
        per_kwh: float | None = None,
        per_device_hour: Mapping[str, float | str] | None = None,
        approved: Mapping[str, Sequence[str]] | None = None,
    ) -> list[Document]:
        """Report each artifact's figures. `per_device_hour` is by target, with "*" for the rest."""
        places = pairs({key: ",".join(values) for key, values in (approved or {}).items()})
        scope = given(seconds=seconds, select=pairs(select), group=group, approved=places)
        prices = given(per_kwh=per_kwh, per_device_hour=pairs(per_device_hour))
        return list(self._call("GET", "report", params=scope | prices))

    def _id_of(self, webhook: int | str) -> int:
        return webhook if isinstance(webhook, int) else int(self.webhook(webhook)["id"])
