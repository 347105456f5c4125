"""Calls to the API, with its refusals raised as the errors that the CLI shows."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import httpx

from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.listen import is_loopback

Document = dict[str, Any]
Self = TypeVar("Self", bound="Api")

PAGE_ITEMS = 1000
POLL_SECONDS = 0.25
_WRONG_INPUT = (400, 404, 413, 422)


class UnreachableError(EdgefleetError):
    code = "unreachable"


class TimedOutError(EdgefleetError):
    code = "timed_out"


class Api:
    def __init__(self, url: str, token: str, *, ca: AnyPath | None = None) -> None:
        self.url, self.token = url.strip().rstrip("/"), (token := token.strip())
        if not token or not token.isascii() or not token.isprintable():
            raise InputError("That is not an API token. The server's is in its admin-token file.")
        try:
            address = urlsplit(self.url)
            local = is_loopback(address.hostname or "")
            schemes = ("http", "https") if local else ("https",)
            if not address.hostname or address.scheme not in schemes:
                raise ValueError("use http://127.0.0.1:PORT, or https:// for another machine")
            self._http = httpx.Client(
                base_url=f"{self.url}/api/v1",
                headers={"Authorization": f"Bearer {token}"},
                timeout=httpx.Timeout(600, connect=10),  # The server hashes what is uploaded.
                verify=ssl.create_default_context(cafile=ca)
                if address.scheme == "https"
                else False,
                trust_env=not local,  # A proxy cannot reach this machine's loopback.
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise InputError(f"{url!r} is not a server's address: {error}.") from error

    @classmethod
    def log_in(
        cls: type[Self], url: str, name: str, password: str, *, ca: AnyPath | None = None
    ) -> Self:
        """Log in with a user's password. The token that it gets is in `token`."""
        with cls(url, "none", ca=ca) as anonymous:
            granted = anonymous._call("POST", "login", json={"name": name, "password": password})
        return cls(url, granted["token"], ca=ca)

    def log_out(self) -> None:
        """Ends a user's login. An API token stays valid."""
        self._call("POST", "logout")

    def login_link(self, *, expires_in_seconds: float | None = None) -> str:
        """Make a link that logs in to the dashboard as this client, until it expires."""
        made = self._call("POST", "login-links", json=given(expires_in_seconds=expires_in_seconds))
        return f"{self.url}{made['path']}"

    def who_am_i(self) -> Document:
        return dict(self._call("GET", "me"))

    def close(self) -> None:
        self._http.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, *path: object, **options: Any) -> Any:
        with self._stream(method, *path, **options) as response:
            response.read()
        try:
            return response.json() if response.content else None
        except ValueError as error:
            raise self._stranger(response) from error

    def _list(self, *path: object, most: int | None = None, **query: Any) -> list[Document]:
        """Fetches a whole list, page after page."""
        items: list[Document] = []
        while most is None or len(items) < most:
            page = self._call(
                "GET", *path, params=query | {"offset": len(items), "limit": PAGE_ITEMS}
            )
            items += page
            if len(page) < PAGE_ITEMS:
                break
        return items[:most]

    @contextmanager
    def _stream(self, method: str, *path: object, **options: Any) -> Iterator[httpx.Response]:
        # Dots too, or a name such as ".." would become a step in the path.
        route = "/".join(quote(str(part), safe="").replace(".", "%2E") for part in path)
        try:
            with self._http.stream(method, route, **options) as response:
                if not response.is_success and method != "HEAD":
                    raise self._refusal(response)
                yield response
        except httpx.TransportError as error:
            message = f"Cannot reach the server at {self.url}: {error}. Is it running?"
            raise UnreachableError(message) from error

    def _refusal(self, response: httpx.Response) -> EdgefleetError:
        response.read()
        try:
            told = response.json()["error"]
            kind = InputError if response.status_code in _WRONG_INPUT else EdgefleetError
            error = kind(told["message"])
            error.code = told["code"]
        except (ValueError, KeyError, TypeError):
            return self._stranger(response)
        return error

    def _stranger(self, response: httpx.Response) -> EdgefleetError:
        answer = f"{response.status_code} {response.reason_phrase}"
        return EdgefleetError(f"{self.url} answered {answer}. Check the address, and its log.")


def split_release(release: str) -> tuple[str, str]:
    name, _, version = release.strip().partition(":")
    if not name or not version:
        raise InputError(f"{release!r} is not a release. Write NAME:VERSION, as in birds:1.0.0.")
    return name, version


def given(**fields: Any) -> Document:
    """Leaves out what is None, so that the server's defaults apply."""
    return {name: value for name, value in fields.items() if value is not None}


def pairs(mapping: Mapping[str, object] | None) -> list[str]:
    return [f"{key}={value}" for key, value in (mapping or {}).items()]
