"""Addresses, and opening a listening socket or saying in plain words why it cannot be done."""

import ipaddress
import socket
from pathlib import Path

from edgefleet_common.errors import EdgefleetError, InputError

LOOPBACK = "127.0.0.1"


def listen(host: str, port: int) -> socket.socket:
    """Opens a listening socket.

    Port 0 takes any that is free, and an empty host every interface.
    """
    if not 0 <= port <= 65_535:
        raise InputError(f"{port} is not a port. Use 1 to 65535, or 0 for any that is free.")
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise EdgefleetError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another."
        ) from error
    # Connections inherit it. Otherwise a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def listen_on_path(path: Path) -> socket.socket:
    """Opens a Unix socket for its owner and group. It replaces one that a dead process left."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        with socket.socket(socket.AF_UNIX) as trial:
            if path.is_socket() and trial.connect_ex(str(path)):
                path.unlink()
        listener.bind(str(path))
        path.chmod(0o660)
        listener.listen()
    except OSError as error:
        listener.close()
        raise EdgefleetError(f"Cannot listen on {path}: {error.strerror or error}.") from error
    return listener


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
