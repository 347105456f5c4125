"""Hands one event to a webhook or to the site's broker, and returns once that has taken it."""

import base64
import http.client
import threading
from contextlib import closing
from typing import Protocol
from urllib.parse import SplitResult, unquote, urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.settings.values import Output

TIMEOUT_SECONDS = 10


class OutputError(EdgefleetError):
    """Its message never holds the address, which may have a password."""

    code = "output_failing"


class Sender(Protocol):
    def send(self, event: bytes) -> None: ...

    def close(self) -> None: ...


def sender_for(output: Output) -> Sender:
    return _Webhook(urlsplit(output.webhook)) if output.webhook else _Broker(output)


class _Webhook:
    """It follows no redirect, and uses no proxy."""

    def __init__(self, address: SplitResult) -> None:
        self._address, self._headers = address, {"Content-Type": "application/json"}
        if address.username is not None:
            login = unquote(f"{address.username}:{address.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def send(self, event: bytes) -> None:
        address = self._address
        kind = (
            http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        )
        path = (address.path or "/") + f"?{address.query}" * bool(address.query)
        try:
            with closing(kind(address.netloc.rpartition("@")[2], timeout=TIMEOUT_SECONDS)) as link:
                link.request("POST", path, event, self._headers)
                status = link.getresponse().status
        except (OSError, http.client.HTTPException) as error:
            raise OutputError(_cause(error)) from None
        if not 200 <= status < 300:
            raise OutputError(f"It answered {status}.")

    def close(self) -> None:
        """Each event has a connection of its own."""


class _Broker:
    """Publishes at QoS 1, and waits for the broker's acknowledgement."""

    def __init__(self, output: Output) -> None:
        self._address, self._topic = urlsplit(output.mqtt or ""), output.topic
        self._client: Client | None = None

    def send(self, event: bytes) -> None:
        try:
            if not (self._client and self._client.is_connected()):
                self.close()
                self._client = self._connect()
            (message := self._client.publish(self._topic, event, qos=1)).wait_for_publish(
                TIMEOUT_SECONDS
            )
            if not message.is_published():
                raise TimeoutError
        except (OSError, RuntimeError) as error:
            self.close()
            raise OutputError(_cause(error)) from None

    def close(self) -> None:
        if client := self._client:
            self._client = None
            client.disconnect()
            client.loop_stop()

    def _connect(self) -> Client:
        address, answered, verdicts = self._address, threading.Event(), []
        self._client = client = Client(CallbackAPIVersion.VERSION2, reconnect_on_failure=False)
        if address.username is not None:
            client.username_pw_set(
                unquote(address.username), unquote(address.password or "") or None
            )
        if is_secure := address.scheme == "mqtts":
            client.tls_set()

        def on_connect(
            _client: Client, _data: object, _flags: object, reason: object, *_: object
        ) -> None:
            verdicts.append(reason)
            answered.set()

        client.on_connect, client.connect_timeout = on_connect, TIMEOUT_SECONDS
        client.connect(address.hostname or "", address.port or (8883 if is_secure else 1883))
        client.loop_start()
        if not answered.wait(TIMEOUT_SECONDS):
            raise TimeoutError
        if not client.is_connected():
            raise ConnectionRefusedError(0, f"The broker refused: {verdicts[0]}")
        return client


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"It did not answer within {TIMEOUT_SECONDS} s."
    return f"{getattr(error, 'strerror', None) or 'The connection was lost'}."
