"""One MQTT connection on an event loop, where a thread for each would cost too much."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from paho.mqtt.client import Client, MQTTMessage

from edgefleet_ota.mqtt import CONNECT_SECONDS, new_client
from edgefleet_ota.topics import Channel, downlink, topic


class AsyncConnection:
    def __init__(
        self, url: str, device: str, tls: ssl.SSLContext, handle: Callable[[Channel, bytes], None]
    ) -> None:
        self._url, self._device, self._handle = url, device, handle
        self._loop = asyncio.get_running_loop()
        self._client = new_client(url, device, tls)
        self._keep_alive_due = 0.0
        self._channels = {topic(device, channel): channel for channel in Channel}
        self._socket: Any = None
        self._settled = asyncio.Event()
        self.lost = asyncio.Event()

    async def open(self, will: bytes, keepalive: int) -> None:
        """Returns once the subscription is confirmed, or the connection is lost."""
        client, address = self._client, urlsplit(self._url)
        client.will_set(topic(self._device, Channel.GOODBYE), will)
        await asyncio.to_thread(
            client.connect, address.hostname or "", address.port or 8883, keepalive
        )
        if not (link := client.socket()):
            raise ConnectionResetError
        self._socket = link
        if isinstance(link, socket.socket):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message
        client.on_socket_close = self._on_close
        self._loop.add_reader(link.fileno(), self._read)
        await asyncio.wait_for(self._settled.wait(), CONNECT_SECONDS)

    def send(self, channel: Channel, payload: bytes) -> None:
        if self._socket:
            self._client.publish(topic(self._device, channel), payload)
            self._write_when_possible()

    def keep_alive(self, now: float) -> None:
        """Call it often. It lets paho send a ping, and notice one that was not answered."""
        if now >= self._keep_alive_due:
            self._keep_alive_due = now + self._client.keepalive / 4
            self._client.loop_misc()
            self._write_when_possible()

    def close(self) -> None:
        if link := self._socket:
            self._client.disconnect()
            self._on_close()
            link.close()

    def _read(self) -> None:
        self._client.loop_read()
        while self._socket and self._socket.pending():  # TLS holds it, so no event will come.
            self._client.loop_read()
        self._write_when_possible()

    def _write_when_possible(self) -> None:
        if self._socket and self._client.want_write():
            self._loop.add_writer(self._socket.fileno(), self._write)

    def _write(self) -> None:
        self._loop.remove_writer(self._socket.fileno())
        self._client.loop_write()
        self._write_when_possible()

    def _on_connect(self, client: Client, *_: Any) -> None:
        client.subscribe(downlink(self._device))

    def _on_subscribe(self, _client: Client, _data: Any, _id: int, codes: Any, _extra: Any) -> None:
        if any(code.is_failure for code in codes):
            self._loop.call_soon(self.close)
        else:
            self._settled.set()

    def _on_message(self, _client: Client, _data: Any, message: MQTTMessage) -> None:
        if channel := self._channels.get(message.topic):
            self._handle(channel, bytes(message.payload))

    def _on_close(self, *_: Any) -> None:
        if link := self._socket:
            self._socket = None
            self._loop.remove_reader(link.fileno())
            self._loop.remove_writer(link.fileno())
        self.lost.set()
        self._settled.set()
