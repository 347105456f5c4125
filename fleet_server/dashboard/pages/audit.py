"""The audit log."""

from fastapi import APIRouter, Response
from sqlmodel import col, select

from fleet_server.api.common import ADMIN, Ctx
from fleet_server.dashboard import paging
from fleet_server.dashboard.rendering import render
from fleet_server.store.tables.access import AuditEntry

router = APIRouter(dependencies=ADMIN)

MAX_SEARCH = 200


@router.get("/audit")
def list_audit(
    ctx: Ctx, who: str = "", action: str = "", q: str = "", page: paging.PageNumber = 1
) -> Response:
    query = select(AuditEntry).order_by(col(AuditEntry.id).desc())
    for column, text in ((AuditEntry.who, who.strip()), (AuditEntry.subject, q.strip())):
        if text:
            query = query.where(col(column).icontains(text[:MAX_SEARCH], autoescape=True))
    with ctx.fleet.read() as work:
        query = query.where(AuditEntry.action == action) if action else query
        actions = work.db.exec(select(AuditEntry.action).distinct().order_by(AuditEntry.action))
        listing = paging.of_query(work, query, page)
        return render(ctx.request, "audit", work, actions=actions.all(), listing=listing)
