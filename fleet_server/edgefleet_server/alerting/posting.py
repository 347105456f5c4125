"""Posts to a webhook once, signed as Standard Webhooks are, and within a time limit."""

import asyncio
import base64
import hmac
import re
import threading
import time
from functools import cache
from ssl import SSLContext
from typing import NamedTuple

import httpx

from edgefleet_common.listen import ip_address, is_loopback

SECRET_PREFIX = "whsec_"
TIMEOUT_SECONDS = 10  # For the whole try, because a receiver may send its answer a byte at a time.
_HOST = re.compile(r"(?=.{1,254}$)([\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)


class Outcome(NamedTuple):
    problem: str | None
    status: int | None = None  # If the receiver answered.


class Receiver(NamedTuple):
    url: str
    secret: str


def why_unusable(url: str) -> str | None:
    """Says what is wrong with a URL, or None. It looks nothing up, and connects to nothing."""
    try:
        parsed = httpx.URL(url)
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise ValueError("it must start with http:// or https://, and a host")
        if not ip_address(parsed.host) and not _HOST.fullmatch(parsed.raw_host.decode()):
            raise ValueError(f"{parsed.host!r} is not a host name")
        if parsed.port is not None and not 0 < parsed.port <= 65_535:
            raise ValueError("its port must be from 1 to 65535")
    except (ValueError, httpx.InvalidURL) as error:
        return f"That is not a webhook's URL: {str(error).rstrip('.')}."
    return None


def post(
    receiver: Receiver,
    message_id: str,
    body: str,
    now: float,
    stopping: threading.Event | None = None,
) -> Outcome:
    if problem := why_unusable(receiver.url):
        return Outcome(problem)
    key, stamp = base64.b64decode(receiver.secret.removeprefix(SECRET_PREFIX)), int(now)
    signature = hmac.digest(key, f"{message_id}.{stamp}.{body}".encode(), "sha256")
    headers = {
        "Content-Type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(stamp),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    try:
        status = asyncio.run(_in_time(receiver.url, headers, body, stopping or threading.Event()))
    except httpx.ConnectError as error:
        return Outcome(f"It could not be reached: {error}"[:200])
    except Exception as error:  # noqa: BLE001 - Proxies and resolvers raise all kinds.
        return Outcome(f"{type(error).__name__}: {error}"[:200])
    if status is None:
        return Outcome(f"It did not answer within {TIMEOUT_SECONDS} s.")
    return Outcome(None if 200 <= status < 300 else f"It answered {status}.", status)


async def _in_time(
    url: str, headers: dict[str, str], body: str, stopping: threading.Event
) -> int | None:
    sending = asyncio.create_task(_send(url, headers, body))
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not sending.done() and not stopping.is_set() and time.monotonic() < deadline:
        await asyncio.wait([sending], timeout=0.1)
    return sending.result() if sending.done() else None  # Leaving the loop cancels it.


async def _send(url: str, headers: dict[str, str], body: str) -> int:
    """Posts, and returns the status. It reads no body and follows no redirect."""
    by_proxy = not is_loopback(httpx.URL(url).host)
    async with (
        httpx.AsyncClient(verify=_tls(), timeout=None, trust_env=by_proxy) as client,
        client.stream("POST", url, content=body, headers=headers) as reply,
    ):
        return reply.status_code


@cache
def _tls() -> SSLContext:
    return httpx.create_ssl_context()
