"""The audit log."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response

from edgefleet_common.dates import parse_range
from edgefleet_server.api import audit
from edgefleet_server.api.common import ADMIN, Ctx
from edgefleet_server.dashboard import paging
from edgefleet_server.dashboard.rendering import render
from edgefleet_server.queries import audit_search
from edgefleet_server.queries.audit_search import AuditFilter
from edgefleet_server.rollouts import windows

router = APIRouter(dependencies=ADMIN)


def _wanted(
    ctx: Ctx,
    who: str = "",
    action: str = "",
    q: str = "",
    since: str = "",
    until: str = "",
    zone: str = "UTC",  # The browser's.
) -> AuditFilter:
    start, end = parse_range(since, until, ctx.fleet.clock(), windows.zone(zone))
    return AuditFilter(who, action, q, start, end, part_of_who=True)


Wanted = Annotated[AuditFilter, Depends(_wanted)]


@router.get("/audit")
def list_audit(ctx: Ctx, wanted: Wanted, page: paging.PageNumber = 1) -> Response:
    with ctx.fleet.read() as work:
        actions = audit_search.recorded_actions(work)
        options = [(it, it.replace("_", " ").capitalize()) for it in actions]
        listing = paging.of_results(audit_search.matching(work, wanted), page)
        entries = audit_search.views(work, listing.items)
        return render(ctx.request, "audit", work, actions=options, listing=listing, entries=entries)


@router.get("/audit.csv")
def export_audit(ctx: Ctx, wanted: Wanted) -> Response:
    return audit.export_audit(ctx, wanted)
