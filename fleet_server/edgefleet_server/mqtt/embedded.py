"""amqtt, set up to keep Mosquitto's rules, for a machine without Mosquitto.

It listens on loopback only: it enforces no keepalive or packet limit, and any client with a
certificate can knock another off it.
"""

import asyncio
import logging
import signal
import ssl
import sys
from pathlib import Path
from typing import Any

from amqtt.broker import Broker
from amqtt.contexts import Action
from paho.mqtt.client import topic_matches_sub

from edgefleet_ota.topics import SERVER_ID, downlink, uplink
from edgefleet_server.mqtt.broker import REVOKED_FILE


class _Broker(Broker):  # type: ignore[misc]
    revoked: frozenset[str] = frozenset()

    def reload(self) -> None:
        self.revoked = frozenset(Path(REVOKED_FILE).read_text().split())

    @staticmethod
    def _create_ssl_context(_listener: Any) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="../tls/ca.pem")
        context.load_cert_chain("../tls/server.pem")
        context.verify_mode = ssl.CERT_REQUIRED
        return context

    async def _authenticate(self, session: Any, _listener: Any) -> bool:
        subject = dict(
            pair for part in session.ssl_object.getpeercert()["subject"] for pair in part
        )
        # amqtt sends a will without asking the rules, and shares a kept session with any caller.
        will_is_own = not session.will_flag or self._allows(session, session.will_topic, True)
        named = subject["commonName"] == session.client_id
        return bool(named and will_is_own and session.clean_session)

    async def _topic_filtering(self, session: Any, topic: str, action: Any) -> bool:
        if action is Action.SUBSCRIBE:
            return topic == (
                uplink() if session.client_id == SERVER_ID else downlink(session.client_id)
            )
        return self._allows(session, topic, action is Action.PUBLISH)

    async def retain_message(self, *_: Any, **__: Any) -> None:
        """Retains nothing, because amqtt shows retained messages to the wrong clients."""

    def _allows(self, session: Any, topic: str, sending: bool) -> bool:
        if session.client_id == SERVER_ID:
            return topic_matches_sub(downlink() if sending else uplink(), topic)
        own = uplink(session.client_id) if sending else downlink(session.client_id)
        return session.client_id not in self.revoked and topic_matches_sub(own, topic)


async def _serve(host: str, port: str) -> None:
    listener = {"type": "tcp", "bind": f"[{host}]:{port}" if ":" in host else f"{host}:{port}"}
    broker = _Broker({"listeners": {"default": listener | {"ssl": True}}, "plugins": {}})
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, broker.reload)
    broker.reload()
    await broker.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    logging.basicConfig(level=logging.CRITICAL)
    asyncio.run(_serve(*sys.argv[1:]))
