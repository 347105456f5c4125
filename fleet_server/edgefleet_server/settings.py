"""The server's saved settings: how it is reached, and where it keeps things."""

import re
from pathlib import Path
from secrets import token_hex
from typing import Any
from urllib.parse import urlsplit

import msgspec

from edgefleet_common.durable import write_durably
from edgefleet_common.errors import InputError
from edgefleet_common.listen import LOOPBACK, ip_address, is_loopback, url
from edgefleet_ota.formats import FORMAT, decode, encode_readably
from edgefleet_ota.topics import SERVER_ID
from edgefleet_ota.trust.fleet import Endpoints
from edgefleet_server.vault import PLAIN, Vault

FILE = "server.json"
MANAGED_BROKERS = ("auto", "mosquitto", "embedded")
SQLITE, FOLDER = "sqlite", "folder"
MAX_REPLICAS = 16
REPLICA_NAMES = tuple(f"{SERVER_ID}-{number + 1}" for number in range(MAX_REPLICAS))
_SECRETS = ("database", "otlp_endpoint", "share_name")  # A URL may hold a password.
_ENCRYPTED = "encrypted:"


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    port: int = 8400
    enroll_port: int = 8401
    mqtt_port: int = 8883
    websocket_port: int | None = None  # A second way in to the broker, for firewalled sites.
    bind: str = LOOPBACK  # For the operator's API.
    address: str = LOOPBACK  # By which devices reach this machine.
    broker: str = "auto"  # One of MANAGED_BROKERS, or the URL of the operator's own.
    device_brokers: tuple[str, ...] = ()  # What devices are told, where that differs.
    device_enrolment: str = ""
    otlp_endpoint: str = ""
    database: str = SQLITE  # Or a PostgreSQL URL, which may hold a password.
    storage: str = FOLDER  # Or s3://BUCKET/PREFIX.
    s3_endpoint: str = ""  # Empty for Amazon's.
    replicas: bool = False
    # Of their shared subscription. A device that knew it could join, and swallow a share.
    share_name: str = ""
    sample_quota: int = 20 * 10**9  # Bytes.
    sample_seconds: float = 90 * 86_400  # For how long those with no label are kept. 0 is for ever.
    labelled_sample_seconds: float = 0

    @property
    def client_names(self) -> tuple[str, ...]:
        """The names under which the server may connect to the broker."""
        return (SERVER_ID, *(REPLICA_NAMES if self.replicas else ()))

    @property
    def device_bind(self) -> str:
        """The address on which to listen for devices. Empty means every interface."""
        if self.address == "localhost":
            return LOOPBACK
        return self.address if is_loopback(self.address) else ""

    @property
    def is_local_only(self) -> bool:
        """Whether devices are told an address that only this machine can reach."""
        told = self.endpoints
        return any(
            all(is_loopback(host_of(it)) for it in urls)
            for urls in (told.brokers, [told.enrolment])
        )

    @property
    def faces_network(self) -> bool:
        told = self.endpoints
        hosts = (self.bind, self.address, *map(host_of, (*told.brokers, told.enrolment)))
        return not all(map(is_loopback, hosts))

    @property
    def broker_url(self) -> str:
        """The URL by which the server itself reaches the broker."""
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
        brokers = [self.broker]
        if self.broker in MANAGED_BROKERS:
            brokers = [url("mqtts", self.address, self.mqtt_port)]
            brokers += (
                [url("wss", self.address, self.websocket_port)] if self.websocket_port else []
            )
        enrolment = self.device_enrolment or url("https", self.address, self.enroll_port)
        return Endpoints(self.device_brokers or tuple(brokers), enrolment)


def load_settings(folder: Path, changes: dict[str, Any], vault: Vault = PLAIN) -> Settings:
    """Reads the saved settings, applies the changes that are not None, and checks the result."""
    path = folder / FILE
    saved = decode(path.read_bytes(), Settings, f"file {path}") if path.exists() else Settings()
    given = {key: value for key, value in changes.items() if value is not None}
    decrypted = {
        key: vault.decrypt_text(value.removeprefix(_ENCRYPTED), f"{key} in {FILE}")
        for key in _SECRETS
        if key not in given and (value := getattr(saved, key)).startswith(_ENCRYPTED)
    }
    settings = msgspec.structs.replace(saved, **decrypted | given)
    if not _is_host(settings.address):
        raise InputError(f"{settings.address!r} is not a host name or an IP address.")
    own = () if settings.broker in MANAGED_BROKERS else (settings.broker,)
    for text in (*own, *settings.device_brokers):
        if not _is_url(text, "mqtts|wss"):
            raise InputError(
                f"{text!r} is not a broker. Give mqtts://HOST:PORT or wss://HOST:PORT; "
                f"--broker also takes {', '.join(MANAGED_BROKERS)}."
            )
    if settings.device_enrolment and not _is_url(settings.device_enrolment, "https"):
        raise InputError(f"{settings.device_enrolment!r} is not of the form https://HOST:PORT.")
    if not re.fullmatch(r"(https?://[!-~]+)?", settings.otlp_endpoint):
        raise InputError(
            f"{settings.otlp_endpoint!r} is not an OTLP/HTTP address, as http://HOST:4318."
        )
    if any(0 < it < 3600 for it in (settings.sample_seconds, settings.labelled_sample_seconds)):
        raise InputError("A retention is at least 1h, or 0 for ever. Give a unit, as in 90d.")
    _check_stores(settings)
    return _for_replicas(settings) if settings.replicas else settings


def save_settings(folder: Path, settings: Settings, vault: Vault) -> None:
    encrypted = {
        key: _ENCRYPTED + vault.encrypt_text(value, f"{key} in {FILE}")
        for key in _SECRETS
        if vault.is_encrypted and (value := getattr(settings, key)) not in ("", SQLITE)
    }
    stored = msgspec.structs.replace(settings, **encrypted)
    write_durably(folder / FILE, encode_readably(stored), private=True)


def host_of(address: str) -> str:
    try:
        return urlsplit(address).hostname or ""
    except ValueError:
        return ""


def _for_replicas(settings: Settings) -> Settings:
    needs = {
        "--database postgresql://...": settings.database != SQLITE,
        "--broker mqtts://HOST:PORT": settings.broker not in MANAGED_BROKERS,
        "--device-enrolment https://HOST:PORT": settings.device_enrolment,
    }
    if missing := [option for option, given in needs.items() if not given]:
        raise InputError(
            f"Replicas need {' and '.join(missing)}. For one server, give --no-replicas."
        )
    return msgspec.structs.replace(settings, share_name=settings.share_name or token_hex(16))


def _check_stores(settings: Settings) -> None:
    place = r"postgres(ql)?://([^/@]*@)?(\[[\w:]+\]|[^/@:]*)(:\d{1,5})?/[^/?@]+(\?.*)?"
    if not re.fullmatch(f"{SQLITE}|{place}", settings.database):
        raise InputError(  # Not repeated, because of the password.
            f"The database is {SQLITE}, or postgresql://USER:PASSWORD@HOST:PORT/NAME. "
            "In a password, write @ as %40 and / as %2F."
        )
    if not re.fullmatch(rf"{FOLDER}|s3://[\w.-]{{3,63}}(/[\w./-]*)?", settings.storage, re.ASCII):
        raise InputError(f"{settings.storage!r} is neither {FOLDER} nor s3://BUCKET/PREFIX.")
    endpoint = r"https?://(\[[\w:]+\]|[A-Za-z0-9.-]+)(:\d{1,5})?/?"
    if settings.s3_endpoint and not re.fullmatch(endpoint, settings.s3_endpoint):
        raise InputError(f"{settings.s3_endpoint!r} is not of the form https://HOST:PORT.")


def _is_url(text: str, schemes: str) -> bool:
    return bool(re.fullmatch(rf"({schemes})://[^/@]+:\d{{1,5}}", text)) and _is_host(host_of(text))


def _is_host(text: str) -> bool:
    if address := ip_address(text):
        return not address.is_unspecified
    return re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?", text) is not None
