"""`edgefleet server`."""

import gc
import logging
import shlex
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgefleet.cli import passphrases
from edgefleet.cli.console import JsonFlag, emit, say
from edgefleet.cli.options import (
    DEFAULT_DATA,
    DatabaseUrl,
    DataFolder,
    PassphraseFile,
    S3Endpoint,
    StorageUrl,
)
from edgefleet_common.errors import InputError
from edgefleet_common.passphrases import HOW_TO_GIVE, NoPassphraseError
from edgefleet_common.systemd import notify
from edgefleet_common.units import parse_bytes, parse_seconds

if TYPE_CHECKING:
    from edgefleet_server.server import Server

app = typer.Typer()


@app.command()
def server(
    data: DataFolder = DEFAULT_DATA,
    port: Annotated[int | None, typer.Option(help="For the API. At first 8400.")] = None,
    enroll_port: Annotated[int | None, typer.Option(help="For devices. At first 8401.")] = None,
    mqtt_port: Annotated[int | None, typer.Option(help="For devices. At first 8883.")] = None,
    websocket_port: Annotated[
        int | None, typer.Option(help="MQTT over WebSocket too, as on 443 for firewalled sites.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="The name or IP by which devices reach this machine.")
    ] = None,
    bind: Annotated[
        str | None, typer.Option(help="Where the API listens. Off loopback it uses TLS.")
    ] = None,
    broker: Annotated[
        str | None, typer.Option(help="auto, mosquitto, embedded, or your own mqtts://HOST:PORT.")
    ] = None,
    device_broker: Annotated[
        list[str] | None,
        typer.Option(help="The broker's URL for devices, as behind NAT. Repeatable; '' resets it."),
    ] = None,
    device_enrolment: Annotated[
        str | None, typer.Option(help="The enrolment URL for devices, likewise.")
    ] = None,
    otlp_endpoint: Annotated[
        str | None, typer.Option(help="Send OpenTelemetry there, as http://HOST:4318. '' stops it.")
    ] = None,
    database: DatabaseUrl = None,
    storage: StorageUrl = None,
    s3_endpoint: S3Endpoint = None,
    replicas: Annotated[
        bool | None, typer.Option(help="Let up to 16 servers share this folder and the load.")
    ] = None,
    sample_quota: Annotated[
        str | None, typer.Option(help="Room for samples from the field. At first 20G.")
    ] = None,
    sample_retention: Annotated[
        str | None, typer.Option(help="For samples with no label. At first 90d; 0 is for ever.")
    ] = None,
    labelled_retention: Annotated[
        str | None, typer.Option(help="For labelled samples. At first 0.")
    ] = None,
    passphrase_file: PassphraseFile = None,
    unencrypted: Annotated[
        bool, typer.Option("--unencrypted", help="Store keys, models and samples as plain files.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run the fleet server. Options are saved in its folder, and a port of 0 takes a free one."""
    from edgefleet_server.server import running

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    changes: dict[str, Any] = {
        "port": port,
        "enroll_port": enroll_port,
        "mqtt_port": mqtt_port,
        "websocket_port": websocket_port,
        "otlp_endpoint": otlp_endpoint,
        "address": address,
        "bind": bind,
        "broker": broker,
        "device_brokers": tuple(filter(None, device_broker)) if device_broker else None,
        "device_enrolment": device_enrolment,
        "database": database,
        "storage": storage,
        "s3_endpoint": s3_endpoint,
        "replicas": replicas,
        "sample_quota": None if sample_quota is None else parse_bytes(sample_quota),
        "sample_seconds": parse_seconds(sample_retention) if sample_retention else None,
        "labelled_sample_seconds": parse_seconds(labelled_retention)
        if labelled_retention
        else None,
    }
    passphrase = _passphrase(data, passphrase_file, unencrypted, changes)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with running(data.absolute(), passphrase=passphrase, **changes) as started:
        settings = started.settings
        document = {"url": settings.api_url, "broker": started.broker.kind}
        emit(document, as_json, lambda: _greet(started, data))
        sys.stdout.flush()
        notify("READY=1")
        gc.freeze()  # Or each batch of messages would have it look through every library again.
        gc.set_threshold(20_000)
        sys.setswitchinterval(0.001)  # Each SQL statement waits this long behind a busy thread.
        stop.wait()


def _passphrase(
    data: Path, file: Path | None, unencrypted: bool, changes: dict[str, Any]
) -> str | None:
    from edgefleet_server.settings import load_settings
    from edgefleet_server.store import data_key

    if data_key.is_encrypted(data):
        if unencrypted:
            raise InputError(f"The server in {data} is encrypted. Leave out --unencrypted.")
        return passphrases.for_server(data, file)
    if unencrypted:
        return None
    passphrase = passphrases.given(file)
    if passphrase or not (data_key.is_new(data) and load_settings(data, changes).faces_network):
        return passphrase
    if passphrase := passphrases.ask("A passphrase to encrypt the new server", twice=True):
        return passphrase
    raise NoPassphraseError(
        f"A new server that faces a network needs a passphrase. {HOW_TO_GIVE}. With --unencrypted, "
        "whoever gets its disk has its keys, models and samples."
    )


def _greet(started: "Server", data: Path) -> None:
    from edgefleet_server.governance.access import ADMIN_FILE
    from edgefleet_server.mqtt.broker import GET_MOSQUITTO
    from edgefleet_server.settings import FOLDER

    settings, kind = started.settings, started.broker.kind
    words = ["edgefleet", "login", settings.api_url, "--token-file", str(data / ADMIN_FILE)]
    if settings.api_url.startswith("https"):
        words += ["--ca", str(data / "tls" / started.tls.authority.name)]
    say(f"The server is ready at {settings.api_url}")
    say(f"  Enrolment  {settings.endpoints.enrolment}")
    say(f"  Broker     {', '.join(settings.endpoints.brokers)} ({kind})")
    if not started.fleet.database.is_file:
        say(f"  Database   {started.fleet.database.name}")
    if settings.storage != FOLDER:
        say(f"  Storage    {settings.storage}")
    if settings.replicas:
        say(f"  Replica    {started.replica.name}")
    if started.fleet.vault.is_encrypted:
        say("  Encrypted  Keys, secrets, models and samples")
    elif settings.faces_network:
        say("  Encrypted  No. To encrypt it, start it with a passphrase")
    say(f"  Log in     {shlex.join(words)}")
    if kind == "embedded":
        say(f"The embedded broker serves this machine only. {GET_MOSQUITTO} for a real fleet.")
    elif settings.device_bind:
        say("Only devices on this machine can connect. For others, give --address HOST.")
