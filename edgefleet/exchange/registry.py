"""Connects to an OCI registry with ORAS, using the credentials that `docker login` saved."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import requests
from oras.auth import AuthenticationException, TokenAuth, get_auth_backend
from oras.container import Container
from oras.provider import Registry

from edgefleet_common.errors import EdgefleetError, InputError

TIMEOUT_SECONDS = (15, 300)  # To connect, and between bytes.
# Docker Hub has one name in references, another for its API, and a third in `docker login`'s file.
HUB_NAMES, HUB_HOST = ("docker.io", "index.docker.io"), "registry-1.docker.io"
HUB_LOGIN = "https://index.docker.io/v1/"
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:oci://)?(?P<place>(?:localhost|[\w-]+(?:\.[\w-]+)+|[\w-]+(?=:))(?::\d+)?(?:/{_PART})+)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


def parse_reference(reference: str) -> tuple[str, str | None, str | None]:
    """Splits a reference into the repository with its host, the tag and the digest."""
    if not (parts := _REFERENCE.fullmatch(reference)):
        raise InputError(
            f"{reference!r} should be like registry.example.org/models/birds:1.0.0, "
            "with its path in lower case."
        )
    return parts["place"], parts["tag"], parts["digest"]


class Repository(Registry):  # type: ignore[misc]
    # Without ORAS's retries, which go on for two minutes even after a wrong password.
    do_request = Registry.do_request.__wrapped__

    def __init__(self, place: str, plain_http: bool) -> None:
        super().__init__(insecure=plain_http)
        host, _, path = place.partition("/")
        if is_hub := host in (*HUB_NAMES, HUB_HOST):
            host, path = HUB_HOST, path if "/" in path else f"library/{path}"
        self.container = (
            Container(path, host) if host == "localhost" else Container(f"{host}/{path}")
        )
        self.session.request = partial(self.session.request, timeout=TIMEOUT_SECONDS)
        challenge = self.session.get(f"{self.prefix}://{host}/v2/").headers.get(
            "WWW-Authenticate", ""
        )
        kind = "basic" if challenge.lower().startswith("basic") else "token"
        self.auth = get_auth_backend(kind, self.session, plain_http)
        if isinstance(self.auth, TokenAuth):
            # A token that has expired, or is only for pulling, gets 401. ORAS would show it again.
            renew = partial(self.auth.authenticate_request, refresh=True)
            self.auth.authenticate_request = renew
        self.auth.load_configs(self.container)
        if is_hub:
            self.auth._load_auth(HUB_LOGIN)
        if user := os.environ.get("EDGEFLEET_REGISTRY_USER"):
            self.auth.set_basic_auth(user, os.environ.get("EDGEFLEET_REGISTRY_PASSWORD", ""))
        if kind == "basic" and not getattr(self.auth, "_basic_auth", None):
            raise AuthenticationException

    def manifest(self, name: str, method: str, **options: Any) -> Any:
        url = f"{self.prefix}://{self.container.manifest_url(name)}"
        return self.do_request(url, method, stream=True, **options)


@contextmanager
def open_repository(place: str, plain_http: bool) -> Iterator[Repository]:
    login = "Run `docker login`, or set EDGEFLEET_REGISTRY_USER and EDGEFLEET_REGISTRY_PASSWORD."
    try:
        yield Repository(place, plain_http)
    except EdgefleetError:
        raise
    except requests.HTTPError as error:
        status, reason = error.response.status_code, error.response.reason
        advice = {401: login, 403: login, 404: "Check the name and the tag."}.get(status, "")
        raise EdgefleetError(f"{place} answered {status} {reason}. {advice}".strip()) from error
    except requests.exceptions.SSLError as error:
        advice = "Name its CA in REQUESTS_CA_BUNDLE or, if it has no TLS, add --plain-http."
        raise EdgefleetError(f"TLS with {place} failed. {advice}") from error
    except requests.RequestException as error:
        raise EdgefleetError(f"Cannot reach {place}: {error}") from error
    except (AuthenticationException, ValueError) as error:  # The second is how ORAS says so.
        raise EdgefleetError(f"{place} refused the request. {login}") from error
