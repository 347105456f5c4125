"""Makes, lists and revokes the tokens with which devices enrol."""

import secrets

from sqlmodel import col, select
from sqlmodel.sql.expression import SelectOfScalar

from edgefleet_ota.enrolment import JoinToken
from edgefleet_ota.formats import digest_of
from edgefleet_ota.tls import fingerprint
from edgefleet_server.devices import labels
from edgefleet_server.errors import DeniedError, UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.devices import StoredJoinToken
from edgefleet_server.trust import repository


def create(
    work: Work, uses: int, seconds: float, given: dict[str, str], needs_approval: bool
) -> tuple[StoredJoinToken, str]:
    trust, secret = repository.trust(work), secrets.token_urlsafe(24)
    token = StoredJoinToken(
        sha256=digest_of(secret.encode()),
        uses_left=uses,
        expires=work.now + seconds,
        labels=labels.checked(given),
        needs_approval=needs_approval,
        created=work.now,
    )
    work.db.add(token)
    work.db.flush()
    return token, JoinToken(
        trust.fleet.endpoints.enrolment,
        secret,
        fingerprint(trust.fleet.authority),
        trust.root_version,
        digest_of(trust.root.encode()),
    ).encode()


def usable(work: Work) -> Results[StoredJoinToken]:
    """Finds the tokens that can still be used, newest first."""
    return Results(work.db, _usable(work))


def find(work: Work, sha256: str, *, even_if_spent: bool) -> StoredJoinToken | None:
    tokens = select(StoredJoinToken) if even_if_spent else _usable(work)
    return work.db.exec(tokens.where(StoredJoinToken.sha256 == sha256)).first()


def uses_left(work: Work, secret: str) -> int:
    """Checks a token for the installer. A spent one passes, so that its line can be repeated."""
    token = find(work, digest_of(secret.encode()), even_if_spent=True)
    if token is None or token.expires <= work.now:
        raise DeniedError(
            "The join token has expired or was revoked. Make another with `edgefleet token create`."
        )
    return token.uses_left


def revoke(work: Work, token_id: int) -> None:
    if (row := work.db.get(StoredJoinToken, token_id)) is None:
        raise UnknownError(f"There is no join token {token_id}. See `edgefleet token list`.")
    row.uses_left, row.expires = 0, 0  # The second closes the installer to it.


def _usable(work: Work) -> SelectOfScalar[StoredJoinToken]:
    query = select(StoredJoinToken).where(
        StoredJoinToken.uses_left > 0, StoredJoinToken.expires > work.now
    )
    return query.order_by(col(StoredJoinToken.id).desc())
