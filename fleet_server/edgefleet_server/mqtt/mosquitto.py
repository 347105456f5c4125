"""Mosquitto's configuration. Paths are relative to the broker's folder, so none needs quoting."""

import os
from collections.abc import Iterable

from edgefleet_ota.topics import MAX_PACKET_BYTES, downlink, uplink
from edgefleet_server.settings import Settings

CONFIG_FILE = "mosquitto.conf"
ACL_FILE = "acl"


def configuration(settings: Settings) -> str:
    lines = [
        "# Written by the Edgefleet server at each start.",
        # Started as root it would become another user, who cannot read the keys.
        *(["user root"] if os.geteuid() == 0 else []),
        "log_dest stderr",
        "log_type error",
        "log_type warning",
        "persistence false",
        "retain_available false",
        "allow_anonymous false",
        f"acl_file {ACL_FILE}",
        f"max_packet_size {MAX_PACKET_BYTES}",
        # The server is one client, and a whole fleet may speak to it at once.
        "max_queued_messages 100000",
        f"max_queued_bytes {64 * 2**20}",
        "set_tcp_nodelay true",
        *_listener(settings.mqtt_port, settings.device_bind, "mqtt"),
    ]
    if settings.websocket_port:
        lines += _listener(settings.websocket_port, settings.device_bind, "websockets")
    return "\n".join(lines) + "\n"


def _listener(port: int, host: str, protocol: str) -> list[str]:
    # Without a family, the WebSocket library ignores an IPv4 host and takes every interface.
    family = ["socket_domain ipv4"] if "." in host else []
    return [
        f"listener {port} {host}".strip(),
        f"protocol {protocol}",
        *family,
        "cafile ../tls/ca.pem",
        "certfile ../tls/server.pem",
        "keyfile ../tls/server.pem",
        "require_certificate true",
        "use_identity_as_username true",
        "use_username_as_clientid true",
    ]


def access_rules(servers: Iterable[str], blocked: Iterable[str]) -> str:
    """Writes the access rules. Unlike a revocation list, they reach connected devices too."""
    everyones = (f"topic read {uplink()}", f"topic write {downlink()}")
    lines = [
        f"pattern write {uplink('%u')}",
        f"pattern read {downlink('%u')}",
        *(line for name in servers for line in (f"user {name}", *everyones)),
        *(line for device in blocked for line in (f"user {device}", "topic deny #")),
    ]
    return "\n".join(lines) + "\n"
