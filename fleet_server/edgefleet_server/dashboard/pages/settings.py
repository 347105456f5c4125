"""Users, tokens, groups, webhooks, and when keys and certificates expire."""

from fastapi import APIRouter, Response

from edgefleet_server.alerting import webhooks
from edgefleet_server.api import devices
from edgefleet_server.api.common import Body, Ctx, Word
from edgefleet_server.dashboard.formatting import counted
from edgefleet_server.dashboard.forms import Done, checked
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.devices import join_tokens, labels
from edgefleet_server.devices.labels import typed_pairs
from edgefleet_server.errors import ConflictError
from edgefleet_server.governance import access
from edgefleet_server.queries import counts
from edgefleet_server.trust import certificates, rotation
from edgefleet_server.trust.tls_files import TlsFiles

router = APIRouter()

MAX_JOIN_TOKENS = 50


class GroupForm(Body):
    name: Word
    select: str
    new: bool = False  # Refuse to replace one.


@router.get("/settings")
def settings(ctx: Ctx) -> Response:
    admin = ctx.caller.may_act_as("admin")
    with ctx.fleet.read() as work:
        return render(
            ctx.request,
            "settings",
            work,
            users=access.list_users(work).all() if admin else [],
            tokens=access.list_tokens(work).all() if admin else [],
            webhooks=webhooks.everything(work) if admin else [],
            join_tokens=join_tokens.usable(work).first(MAX_JOIN_TOKENS),
            groups=labels.all_groups(work).all(),
            trust=rotation.describe(work, ctx.settings.endpoints),
            server_expires=certificates.expiry(TlsFiles.of(ctx.fleet.folder).server.read_text()),
            device_expires=counts.first_certificate_expiry(work),
            connected=ctx.gateway.connected.is_set(),
            is_encrypted=ctx.fleet.vault.is_encrypted,
            roles=access.ROLES,
        )


@router.post("/groups")
def save_group(ctx: Ctx, form: GroupForm) -> Done:
    with ctx.fleet.read() as work:
        if form.new and labels.group_exists(work, form.name):
            raise ConflictError(f"There is already a group named {form.name}. Choose another name.")
    ctx.request.scope["path_params"] = {"name": form.name}  # For the audit log.
    body = checked(devices.GroupRequest, select=typed_pairs(form.select))
    saved = devices.save_group(ctx, form.name, body)
    return Done(message=f"Saved {saved.name}, which has {counted(saved.devices, 'device')}.")
