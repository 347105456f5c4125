"""One MQTT connection, from its start to its loss. Its owner decides when to make another."""

import logging
import os
import random
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import socks
from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion

from edgefleet_ota.errors import TransferError
from edgefleet_ota.topics import MAX_PAYLOAD_BYTES, Channel, device_in, parse_topic, topic

log = logging.getLogger(__name__)

CONNECT_SECONDS = 20

Handler = Callable[[str, Channel, bytes], None]


def retry_delay(failures: int, first: float = 1, longest: float = 60) -> float:
    """Seconds to wait: doubled by each failure, and random so that a fleet is spread out."""
    return min(longest, first * 2.0 ** min(failures, 30)) * random.uniform(0.25, 1)


def new_client(url: str, client_id: str, tls: ssl.SSLContext) -> Client:
    """A paho client for this broker that is not yet connected, and never reconnects by itself."""
    address = urlsplit(url)
    client = Client(
        CallbackAPIVersion.VERSION2,
        client_id,
        transport="websockets" if address.scheme == "wss" else "tcp",
        reconnect_on_failure=False,
    )
    client.ws_set_options(address.path or "/mqtt")
    client.tls_set_context(tls)
    client.connect_timeout = CONNECT_SECONDS
    return client


class Connection:
    def __init__(
        self,
        url: str,
        client_id: str,
        tls: ssl.SSLContext,
        handle: Handler,
        proxy: str | None = None,
    ) -> None:
        """`url` is mqtts:// or wss://, and `proxy` is an HTTP one that allows CONNECT.

        `handle` gets each message's device, channel and payload, on the network thread.
        """
        self._url = url
        self.lost = threading.Event()
        self.on_stray: Callable[[str, int], object] = lambda device, size: None
        self._handle = handle
        self._last_sent: MQTTMessageInfo | None = None
        self._settled = threading.Event()
        self._refusal = ""
        self._client = new_client(url, client_id, tls)
        if proxy:
            through = urlsplit(proxy)
            self._client.proxy_set(
                proxy_type=socks.HTTP,
                proxy_addr=through.hostname,
                proxy_port=through.port,
                proxy_username=through.username and unquote(through.username),
                proxy_password=through.password and unquote(through.password),
            )
        self._client.on_message = self._on_message
        self._client.on_subscribe = self._on_subscribe
        self._client.on_disconnect = self._on_disconnect

    def set_will(self, device: str, channel: Channel, payload: bytes) -> None:
        self._client.will_set(topic(device, channel), payload)

    def open(self, subscription: str, keepalive: int) -> None:
        """Connect, and return once the broker has confirmed the subscription."""

        def on_connect(client: Client, _data: Any, _flags: Any, reason: Any, _extra: Any) -> None:
            if reason.is_failure:
                self._refusal = str(reason)
            else:
                client.subscribe(subscription)

        self._client.on_connect, url = on_connect, self._url
        try:
            address = urlsplit(url)
            self._client.connect(address.hostname or "", address.port or 8883, keepalive)
            # Without this, each small request waits for the previous one's acknowledgement.
            self._on_socket(lambda link: link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1))
        except (OSError, ValueError) as error:
            self.close()
            raise TransferError(f"Cannot reach the broker at {url}: {error}") from error
        self._client.loop_start()
        if not self._settled.wait(CONNECT_SECONDS) or self.lost.is_set() or self._refusal:
            self.close()
            raise TransferError(f"The broker at {url} did not let us in. {self._refusal}".strip())

    def send(self, device: str, channel: Channel, payload: bytes) -> None:
        """Send at QoS 0. A message that matters is repeated until it is answered."""
        self._last_sent = self._client.publish(topic(device, channel), payload)

    def drain(self) -> None:
        """Wait until what was sent has left this process, or the connection is lost."""
        with suppress(RuntimeError):  # It was not connected.
            last = self._last_sent
            while last and not last.is_published() and not self.lost.is_set():
                last.wait_for_publish(1)

    def close(self) -> None:
        self._client.disconnect()
        self.lost.wait(1 if self._client.socket() else 0)
        with suppress(OSError):  # If it is still open, it is too slow or dead to say goodbye on.
            self._on_socket(lambda link: link.shutdown(socket.SHUT_RDWR))
        self._client.loop_stop()
        self.lost.set()
        # Break the cycle through the callbacks, so that paho's own sockets close now.
        client = self._client
        client.on_connect = client.on_message = client.on_subscribe = client.on_disconnect = None

    def _on_socket(self, act: Callable[[socket.socket], None]) -> None:
        """Apply `act` to the TCP socket beneath TLS and any WebSocket."""
        if wrapped := self._client.socket():
            with socket.socket(fileno=os.dup(wrapped.fileno())) as link:
                link.setblocking(False)
                act(link)

    def _on_subscribe(self, _client: Client, _data: Any, _id: int, codes: Any, _extra: Any) -> None:
        if any(code.is_failure for code in codes):
            self._refusal = "It refused the subscription. Check its access rules."
        self._settled.set()

    def _on_disconnect(self, *_: Any) -> None:
        self.lost.set()
        self._settled.set()

    def _on_message(self, _client: Client, _data: Any, message: MQTTMessage) -> None:
        try:
            address = parse_topic(message.topic)
            if address and len(message.payload) <= MAX_PAYLOAD_BYTES:
                self._handle(*address, bytes(message.payload))
            else:
                self.on_stray(device_in(message.topic), len(message.payload))
        except Exception:  # Anything that escapes would end paho's network thread.
            log.exception("Dropped a message that could not be handled.")
