"""API tokens. The database holds only their hashes."""

import secrets
from pathlib import Path

from sqlmodel import col, delete

from fleet_server.fleet import Work
from fleet_server.store.tables import ApiToken
from ota.durable import write_durably
from ota.formats import digest_of

ADMIN_FILE = "admin-token"
_ADMIN = "admin"


def ensure_admin_token(work: Work, folder: Path) -> None:
    """Deleting the file and restarting is how an operator replaces a lost or leaked token."""
    path = folder / ADMIN_FILE
    if not path.exists() or not is_valid(work, path.read_text().strip()):
        token = f"eft_{secrets.token_urlsafe(32)}"
        work.db.exec(delete(ApiToken).where(col(ApiToken.name) == _ADMIN))
        work.db.add(ApiToken(sha256=digest_of(token.encode()), name=_ADMIN, created=work.now))
        write_durably(path, f"{token}\n".encode(), private=True)


def is_valid(work: Work, token: str) -> bool:
    return work.db.get(ApiToken, digest_of(token.encode())) is not None
