"""Puts a device's status into words for the server, over MQTT or in a file."""

import itertools
import secrets
import time

from edgefleet_agent.device import Device
from edgefleet_ota.field_report import MAX_REPORT_BYTES, FieldReport, sign_report
from edgefleet_ota.messages import Problem, Status


class Reporter:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._counter = itertools.count()
        self.instance = secrets.token_hex(4)
        self.refusal: Problem | None = None

    def status(self, connection: str, *, with_hello: bool, live: bool = True) -> Status:
        device, hello = self._device, self._device.hello()
        serial, models = device.snapshot(live=live)
        return Status(
            instance=self.instance,
            connection=connection,
            counter=next(self._counter),
            heartbeat_seconds=device.settings.heartbeat_seconds,
            serial=serial,
            root=device.keystore.trust.root_id,
            hello_digest=hello.digest,
            hello=hello if with_hello else None,
            models=models,
            refusal=self.refusal,
        )

    def field_report(self, *, live: bool) -> tuple[bytes, int]:
        """The signed file, and how many records it holds. They stay until a receipt comes back."""
        device, identity = self._device, self._device.keystore.identity
        device.monitor.spool_metrics()
        batch = device.spool.oldest(MAX_REPORT_BYTES // 2)
        report = FieldReport(
            self.status("file", with_hello=True, live=live), batch, int(time.time())
        )
        return sign_report(report, identity.device, identity.key), len(batch.records)
