"""Routes for keys and signed metadata."""

from fastapi import APIRouter

from edgefleet_ota.trust.signing import Role
from edgefleet_server.api.common import ADMIN, Ctx
from edgefleet_server.devices import inventory
from edgefleet_server.trust import renewal, repository, rotation

router = APIRouter(prefix="/trust", tags=["trust"])


@router.get("")
def show_trust(ctx: Ctx) -> rotation.TrustView:
    with ctx.fleet.read() as work:
        return rotation.describe(work, ctx.settings.endpoints)


@router.post("/keys/{role}", dependencies=ADMIN)
def make_key(ctx: Ctx, role: Role) -> rotation.NewKey:
    """Makes a key on the server, for the next root to name."""
    with ctx.write() as work:
        return rotation.make_key(work, role)


@router.put("", dependencies=ADMIN)
def update_trust(ctx: Ctx, body: rotation.Drafts) -> rotation.TrustView:
    """Stores the next root or targets. The server adds the signatures that it can."""
    with ctx.write(" and ".join(body.model_dump(exclude_none=True))) as work:
        rotation.accept_drafts(work, body)
        renewal.watch_keys(work, ctx.settings.endpoints)
    with ctx.fleet.read() as work:
        everyone = inventory.select_ids(work, {})
    ctx.fleet.notify(everyone)
    with ctx.fleet.write() as work:
        repository.forget_old_keys(work)
    ctx.apply_trust()
    return show_trust(ctx)
