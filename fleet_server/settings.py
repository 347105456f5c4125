"""How the server is reached. It is saved in its folder, because devices remember it too."""

import ipaddress
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from device_targets.errors import InputError
from ota.durable import write_durably
from ota.formats import FORMAT, decode, encode_readably
from ota.trust.fleet import Endpoints

FILE = "server.json"
LOOPBACK = "127.0.0.1"
MANAGED_BROKERS = ("auto", "mosquitto", "embedded")


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    port: int = 8400
    enroll_port: int = 8401
    mqtt_port: int = 8883
    bind: str = LOOPBACK  # For the operator's API.
    address: str = LOOPBACK  # By which devices reach this machine.
    broker: str = "auto"  # One of MANAGED_BROKERS, or the URL of the operator's own.
    device_brokers: tuple[str, ...] = ()  # What devices are told, where that differs.

    @property
    def device_bind(self) -> str:
        """Where to listen for devices. Empty means every interface."""
        if self.address == "localhost":
            return LOOPBACK
        return self.address if is_loopback(self.address) else ""

    @property
    def broker_url(self) -> str:
        """By which the server itself reaches the broker."""
        if self.broker in MANAGED_BROKERS:
            return url("mqtts", self.device_bind or LOOPBACK, self.mqtt_port)
        return self.broker

    @property
    def api_url(self) -> str:
        if is_loopback(self.bind):
            return url("http", self.bind, self.port)
        return url("https", self.address, self.port)

    @property
    def endpoints(self) -> Endpoints:
        managed = self.broker in MANAGED_BROKERS
        broker = url("mqtts", self.address, self.mqtt_port) if managed else self.broker
        enrolment = url("https", self.address, self.enroll_port)
        return Endpoints(self.device_brokers or (broker,), enrolment)


def load_settings(folder: Path, changes: dict[str, Any]) -> Settings:
    """As saved, with the changes that are not None."""
    path = folder / FILE
    saved = decode(path.read_bytes(), Settings, f"file {path}") if path.exists() else Settings()
    given = {key: value for key, value in changes.items() if value is not None}
    settings = msgspec.structs.replace(saved, **given)
    if not _is_host(settings.address):
        raise InputError(f"{settings.address!r} is not a host name or an IP address.")
    own = () if settings.broker in MANAGED_BROKERS else (settings.broker,)
    for text in (*own, *settings.device_brokers):
        if not re.fullmatch(r"mqtts://.+:\d{1,5}", text) or not _is_host(host_of(text)):
            raise InputError(
                f"{text!r} is not a broker. Give mqtts://HOST:PORT; "
                f"--broker also takes {', '.join(MANAGED_BROKERS)}."
            )
    return settings


def save_settings(folder: Path, settings: Settings) -> None:
    write_durably(folder / FILE, encode_readably(settings))


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host == "localhost"


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def host_of(address: str) -> str:
    try:
        return urlsplit(address).hostname or ""
    except ValueError:
        return ""


def _is_host(text: str) -> bool:
    if address := ip_address(text):
        return not address.is_unspecified
    return re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?", text) is not None
