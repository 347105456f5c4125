"""Users, tokens, groups, webhooks, and when keys and certificates expire."""

from fastapi import APIRouter, Response
from sqlmodel import col, func, select

from edgefleet_server.alerting import webhooks
from edgefleet_server.api import devices
from edgefleet_server.api.common import Body, Ctx, Word
from edgefleet_server.dashboard.figures import counted
from edgefleet_server.dashboard.forms import Done, checked, typed_pairs
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.errors import ConflictError
from edgefleet_server.governance import access
from edgefleet_server.intake import enrolment
from edgefleet_server.store.tables.access import User
from edgefleet_server.store.tables.devices import Device, Group
from edgefleet_server.trust import certificates, rotation
from edgefleet_server.trust.tls_files import TlsFiles

router = APIRouter()

MOST_JOIN_TOKENS = 50


class GroupForm(Body):
    name: Word
    select: str
    new: bool = False  # Refuse to replace one.


@router.get("/settings")
def settings(ctx: Ctx) -> Response:
    admin = ctx.caller.may_act_as("admin")
    with ctx.fleet.read() as work:
        soonest = select(func.min(Device.certificate_expires)).where(col(Device.revoked).is_(None))
        return render(
            ctx.request,
            "settings",
            work,
            users=work.db.exec(select(User).order_by(User.name)).all() if admin else [],
            tokens=work.db.exec(access.named_tokens()).all() if admin else [],
            webhooks=webhooks.everything(work) if admin else [],
            invitations=work.db.exec(enrolment.usable(work).limit(MOST_JOIN_TOKENS)).all(),
            groups=work.db.exec(select(Group).order_by(Group.name)).all(),
            trust=rotation.describe(work, ctx.settings.endpoints),
            server_expires=certificates.expiry(TlsFiles.of(ctx.fleet.folder).server.read_text()),
            device_expires=work.db.exec(soonest).one(),
            connected=ctx.gateway.connected.is_set(),
            roles=access.ROLES,
        )


@router.post("/groups")
def save_group(ctx: Ctx, form: GroupForm) -> Done:
    with ctx.fleet.read() as work:
        taken = work.db.get(Group, form.name)
        if taken and form.new:
            raise ConflictError(f"There is already a group named {form.name}. Choose another name.")
    ctx.request.scope["path_params"] = {"name": form.name}  # For the audit log.
    body = checked(devices.GroupRequest, select=typed_pairs(form.select))
    saved = devices.save_group(ctx, form.name, body)
    return Done(message=f"Saved {saved.name}, which has {counted(saved.devices, 'device')}.")
