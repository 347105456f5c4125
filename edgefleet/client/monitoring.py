"""Alerts, traffic and the report."""

from collections.abc import Mapping, Sequence

from edgefleet.client.http import Api, Document, given, pairs


class Monitoring(Api):
    def alerts(self, *, everything: bool = False) -> list[Document]:
        return self._list("alerts", everything=everything)

    def acknowledge_alert(self, alert_id: int) -> Document:
        return dict(self._call("POST", "alerts", alert_id, "acknowledge"))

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
        """`per_device_hour` is by target, with "*" for the rest."""
        places = pairs({key: ",".join(values) for key, values in (approved or {}).items()})
        scope = given(seconds=seconds, select=pairs(select), group=group, approved=places)
        prices = given(per_kwh=per_kwh, per_device_hour=pairs(per_device_hour))
        return list(self._call("GET", "report", params=scope | prices))
