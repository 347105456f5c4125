"""Routes for logging in, and the admin's routes for users and API tokens."""

from typing import Annotated

from fastapi import APIRouter, Header
from pydantic import BaseModel, Field

from edgefleet_server.api.common import ADMIN, YEAR_SECONDS, Body, Ctx, Paged, Word
from edgefleet_server.api.validation import USER_PATTERN
from edgefleet_server.errors import DeniedError
from edgefleet_server.governance import access, audit, browser_sessions, passwords
from edgefleet_server.governance.access import Role

sessions = APIRouter(tags=["access"])
router = APIRouter(tags=["admin"], dependencies=ADMIN)

Password = Annotated[str, Field(min_length=10, max_length=1024)]
Samples = Annotated[
    bool | None, Field(description="May see samples from the field. By default, a new admin may.")
]


class Login(Body):
    name: str = Field(max_length=254)
    password: str = Field(max_length=1024)


class NewUser(Body):
    name: str = Field(pattern=USER_PATTERN, description="A word, or an email address.")
    role: Role
    password: Password
    samples: Samples = None


class UserChange(Body):
    role: Role | None = None
    password: Password | None = None
    samples: bool | None = None


class UserView(BaseModel):
    name: str
    role: str
    samples: bool


class NewToken(Body):
    name: Word
    role: Role
    samples: Samples = None
    expires_in_seconds: float = Field(default=90 * 86_400, gt=0, le=10 * YEAR_SECONDS)


class TokenView(UserView):
    expires: float | None
    token: str | None = None  # Shown once, when it is made.


class NewLink(Body):
    expires_in_seconds: float = Field(default=300, gt=0, le=86_400)


class LinkView(BaseModel):
    path: str
    expires: float


@sessions.post("/login")
def log_in(ctx: Ctx, body: Login) -> TokenView:
    """Trades a user's password for a token that lasts two weeks. It needs no token itself."""
    name, peer, throttle = body.name.lower(), ctx.request.client, ctx.request.app.state.throttle
    throttle.begin(name, address := peer.host if peer else "", ctx.fleet.clock())
    with ctx.fleet.read() as work:
        user = access.user_named(work, name)
    stored = user.password if user else None
    matches = passwords.matches(body.password, stored)
    failures = ctx.request.app.state.failed_logins
    if stored and matches:
        failures.write()
        renewed = passwords.hash_password(body.password) if passwords.is_outdated(stored) else None
        with ctx.fleet.write() as work:
            user = access.find_user(work, name)
            if renewed and user.password == stored:  # An admin may have changed it meanwhile.
                user.password = renewed
            audit.record(work, name, "log_in", address)
            row, token = access.issue_token(
                work, name, user.role, access.SESSION_SECONDS, name, samples=user.samples
            )
        throttle.succeed(name)
        return TokenView(**row.model_dump(), token=token)
    if user:  # Another name may be a password that was typed in the wrong place.
        failures.note(name, address)
    raise DeniedError("The name or the password is wrong.")


@sessions.post("/logout", status_code=204)
def log_out(ctx: Ctx, authorization: Annotated[str, Header(include_in_schema=False)] = "") -> None:
    token = authorization.partition(" ")[2].strip()
    with ctx.fleet.read() as work:
        caller = access.identify(work, token)
    if caller and caller.is_user:
        with ctx.fleet.write() as work:
            access.end_session(work, token)


@sessions.post("/login-links")
def create_login_link(ctx: Ctx, body: NewLink) -> LinkView:
    """Makes a link that logs in to the dashboard as the caller, until it expires."""
    with ctx.write(body) as work:
        secret = browser_sessions.begin(work, ctx.caller, body.expires_in_seconds, is_link=True)
        return LinkView(path=f"/login?link={secret}", expires=work.now + body.expires_in_seconds)


@sessions.get("/me")
def who_am_i(ctx: Ctx) -> UserView:
    return UserView(name=ctx.caller.name, role=ctx.caller.role, samples=ctx.caller.samples)


@router.get("/users")
def list_users(ctx: Ctx, page: Paged) -> list[UserView]:
    with ctx.fleet.read() as work:
        return [UserView(**it.model_dump()) for it in page.rows(access.list_users(work))]


@router.post("/users")
def add_user(ctx: Ctx, body: NewUser) -> UserView:
    hashed = passwords.hash_password(body.password)
    samples = _sees_samples(body)
    with ctx.write(f"{body.name} as {body.role}{' samples' * samples}") as work:
        user = access.add_user(work, body.name, body.role, hashed, samples=samples)
        return UserView(**user.model_dump())


@router.patch("/users/{name}")
def change_user(ctx: Ctx, name: str, body: UserChange) -> UserView:
    """Changes a user's role, permission or password. A new password ends the user's logins."""
    hashed = passwords.hash_password(body.password) if body.password else None
    samples = None if body.samples is None else "samples" if body.samples else "no-samples"
    with ctx.write(" ".join(filter(None, [body.role, hashed and "password", samples]))) as work:
        user = access.find_user(work, name)
        user.samples = user.samples if body.samples is None else body.samples
        user.role, user.password = body.role or user.role, hashed or user.password
        if hashed:
            access.log_out_everywhere(work, user)
        access.require_an_admin(work)
        return UserView(**user.model_dump())


@router.delete("/users/{name}", status_code=204)
def remove_user(ctx: Ctx, name: str) -> None:
    with ctx.write() as work:
        access.remove_user(work, name)


@router.get("/api-tokens")
def list_api_tokens(ctx: Ctx, page: Paged) -> list[TokenView]:
    with ctx.fleet.read() as work:
        return [TokenView(**it.model_dump()) for it in page.rows(access.list_tokens(work))]


@router.post("/api-tokens")
def create_api_token(ctx: Ctx, body: NewToken) -> TokenView:
    samples = _sees_samples(body)
    with ctx.write(body.model_copy(update={"samples": samples or None})) as work:
        row, token = access.issue_token(
            work, body.name, body.role, body.expires_in_seconds, samples=samples
        )
        return TokenView(**row.model_dump(), token=token)


@router.delete("/api-tokens/{name}", status_code=204)
def revoke_api_token(ctx: Ctx, name: str) -> None:
    with ctx.write() as work:
        access.revoke_token(work, name)
        access.require_an_admin(work)


def _sees_samples(new: NewUser | NewToken) -> bool:
    return new.role == "admin" if new.samples is None else new.samples
