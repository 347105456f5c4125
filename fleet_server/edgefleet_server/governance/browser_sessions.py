"""Browsers' sessions, and links that start one. The database holds only their hashes."""

import hmac
import secrets

from sqlmodel import col, delete

from edgefleet_ota.formats import digest_of
from edgefleet_server.fleet import Work
from edgefleet_server.governance import access
from edgefleet_server.governance.access import Caller
from edgefleet_server.store.tables.access import BrowserSession


def begin(
    work: Work, caller: Caller, seconds: float = access.SESSION_SECONDS, *, is_link: bool = False
) -> str:
    work.db.exec(delete(BrowserSession).where(col(BrowserSession.expires) < work.time.trusted))
    secret = secrets.token_urlsafe(32)
    sha256, expires = digest_of(secret.encode()), work.now + seconds
    work.db.add(BrowserSession(sha256=sha256, token=caller.token, is_link=is_link, expires=expires))
    return secret


def identify(work: Work, secret: str, *, is_link: bool = False) -> Caller | None:
    session = work.db.get(BrowserSession, digest_of(secret.encode()))
    if session is None or session.is_link != is_link or session.expires < work.now:
        return None
    return access.holder_of(work, session.token)


def end(work: Work, secret: str) -> None:
    work.db.exec(
        delete(BrowserSession).where(col(BrowserSession.sha256) == digest_of(secret.encode()))
    )


def csrf_token(secret: str) -> str:
    """Derives a session's CSRF token. A page may show it, as it does not reveal the session."""
    return hmac.digest(secret.encode(), b"csrf", "sha256").hex()
