"""Users, API tokens and roles. The database holds only hashes of passwords and tokens."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from sqlmodel import col, delete, select
from sqlmodel.sql.expression import SelectOfScalar

from edgefleet_common.durable import write_durably
from edgefleet_ota.formats import digest_of
from edgefleet_server.errors import ConflictError, UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.governance import audit
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.access import ApiToken, User

Role = Literal["viewer", "operator", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)  # Each may do all that those before it may.
ADMIN_FILE = "admin-token"
SESSION_SECONDS = 14 * 86_400


@dataclass(frozen=True)
class Caller:
    name: str
    role: str
    token: str = ""  # Its hash.
    samples: bool = False  # May see inputs from the field. No role implies it.

    @property
    def is_user(self) -> bool:
        return not self.name.startswith("token:")

    def may_act_as(self, role: Role) -> bool:
        return self.role in ROLES[ROLES.index(role) :]


def identify(work: Work, token: str) -> Caller | None:
    return holder_of(work, digest_of(token.encode()))


def holder_of(work: Work, sha256: str) -> Caller | None:
    row = work.db.get(ApiToken, sha256)
    if row is None or (row.expires is not None and row.expires < work.now):
        return None
    if row.user:
        user = work.db.get_one(User, row.user)
        return Caller(row.user, user.role, sha256, user.samples)
    return Caller(f"token:{row.name}", row.role, sha256, row.samples)


def issue_token(
    work: Work,
    name: str,
    role: str,
    seconds: float | None,
    user: str | None = None,
    *,
    samples: bool = False,
) -> tuple[ApiToken, str]:
    work.db.exec(delete(ApiToken).where(col(ApiToken.expires) < work.time.trusted))
    if not user and (old := work.db.exec(_named_tokens().where(ApiToken.name == name)).first()):
        if old.expires is None or old.expires >= work.now:
            raise ConflictError(
                f"An API token is already named {name}. Revoke it, or choose another name."
            )
        work.db.delete(old)
    token, expires = (
        f"eft_{secrets.token_urlsafe(32)}",
        None if seconds is None else work.now + seconds,
    )
    row = ApiToken(
        sha256=digest_of(token.encode()),
        name=name,
        role=role,
        user=user,
        created=work.now,
        expires=expires,
        samples=samples,
    )
    work.db.add(row)
    return row, token


def list_tokens(work: Work) -> Results[ApiToken]:
    return Results(work.db, _named_tokens())


def revoke_token(work: Work, name: str) -> None:
    if (row := work.db.exec(_named_tokens().where(ApiToken.name == name)).first()) is None:
        raise UnknownError(f"There is no API token {name!r}. See `edgefleet api-token list`.")
    work.db.delete(row)


def require_an_admin(work: Work) -> None:
    """Raises an error, which undoes the transaction, if no admin is left."""
    unexpired = col(ApiToken.expires).is_(None) | (col(ApiToken.expires) >= work.now)
    token = _named_tokens().where(ApiToken.role == "admin", unexpired)
    user = select(User).where(User.role == "admin")
    if not (work.db.exec(token).first() or work.db.exec(user).first()):
        raise ConflictError(
            "That is the last admin, so nobody could manage access afterwards. "
            "First make another user or API token an admin."
        )


def end_session(work: Work, token: str) -> None:
    own = col(ApiToken.sha256) == digest_of(token.encode())
    work.db.exec(delete(ApiToken).where(own, col(ApiToken.user).is_not(None)))


def ensure_admin_token(work: Work, folder: Path) -> None:
    """Writes a new admin token if its file is missing or wrong.

    Deleting the file and restarting is how an operator replaces a lost or leaked token.
    """
    path = folder / ADMIN_FILE
    if not path.exists() or not identify(work, path.read_text(errors="replace").strip()):
        work.db.exec(
            delete(ApiToken).where(col(ApiToken.name) == "admin", col(ApiToken.user).is_(None))
        )
        _, token = issue_token(work, "admin", "admin", None, samples=True)
        write_durably(path, f"{token}\n".encode(), private=True)


def add_user(
    work: Work, name: str, role: Role, password_hash: str, *, samples: bool = False
) -> User:
    if name.lower() == audit.SERVER:
        raise ConflictError("That name is the server's own in the audit log. Choose another.")
    if user_named(work, name):
        raise ConflictError(f"There is already a user named {name}.")
    work.db.add(
        user := User(
            name=name.lower(), role=role, password=password_hash, created=work.now, samples=samples
        )
    )
    return user


def list_users(work: Work) -> Results[User]:
    return Results(work.db, select(User).order_by(User.name))


def user_named(work: Work, name: str) -> User | None:
    return work.db.get(User, name.lower())


def find_user(work: Work, name: str) -> User:
    if (user := user_named(work, name)) is None:
        raise UnknownError(f"There is no user {name!r}. See `edgefleet user list`.")
    return user


def remove_user(work: Work, name: str) -> None:
    log_out_everywhere(work, user := find_user(work, name))
    work.db.delete(user)
    require_an_admin(work)


def log_out_everywhere(work: Work, user: User) -> None:
    work.db.exec(delete(ApiToken).where(col(ApiToken.user) == user.name))


def _named_tokens() -> SelectOfScalar[ApiToken]:
    """Selects the API tokens that are not a user's login."""
    return select(ApiToken).where(col(ApiToken.user).is_(None)).order_by(ApiToken.name)
