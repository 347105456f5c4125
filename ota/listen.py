"""Opens a listening socket, or says in plain words why it cannot."""

import socket

from device_targets.errors import EdgefleetError, InputError


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any that is free. An empty host means every interface."""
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
