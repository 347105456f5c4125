"""Fetches from the server that made a join token."""

from __future__ import annotations

import base64
import hashlib
import json
import shutil
import ssl
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

from edgefleet_server.installer.board.system import (
    InstallError,
)

NO_CHECK_TIME = 0x200000  # OpenSSL's flag. A new board has no clock.


class Server:
    """The server that made a token, known by the CA that the token pins."""

    def __init__(self, token: str) -> None:
        try:
            packed = base64.urlsafe_b64decode(token.partition(".")[2] + "==")
            self.url, self._secret, pinned, *_ = json.loads(packed)
        except (ValueError, TypeError):
            raise InstallError("That is not a whole join token. Copy the line again.") from None
        unchecked = ssl._create_unverified_context()
        with urlopen(
            f"{self.url}/install/v1/authorities/{pinned}", None, 60, context=unchecked
        ) as reply:
            authority = reply.read(2**16)
        if hashlib.sha256(authority).hexdigest() != pinned:
            raise InstallError(f"The server at {self.url} is not the one that made this token.")
        self._tls = ssl.create_default_context(cadata=authority)
        self._tls.verify_flags |= NO_CHECK_TIME

    def open(self, path: str) -> Any:
        request = Request(f"{self.url}/install/v1/{path}")
        request.add_unredirected_header("Authorization", f"Bearer {self._secret}")
        try:
            return urlopen(request, None, 60, context=self._tls)
        except HTTPError as error:
            raise InstallError(json.load(error)["error"]["message"]) from None

    def download(self, wheel: dict[str, Any], folder: Path) -> Path:
        path = folder / Path(wheel["file"]).name
        with self.open(f"wheels/{quote(wheel['file'])}") as reply, path.open("wb") as file:
            shutil.copyfileobj(reply, file)
        if path.stat().st_size != wheel["bytes"]:
            raise InstallError(f"The download of {path.name} was cut short. Run the line again.")
        return path
