"""Routes for the audit log."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from fastapi.responses import StreamingResponse

from edgefleet_server.api.common import ADMIN, Ctx, Paged
from edgefleet_server.queries import audit_search
from edgefleet_server.queries.audit_search import AuditFilter, AuditView

router = APIRouter(tags=["admin"], dependencies=ADMIN)

Moment = Annotated[float | None, Query(allow_inf_nan=False, description="Seconds since 1970.")]
_SEARCH = "Part of a release, of a device's present or former name, or of a subject."


def _wanted(
    who: str | None = None,
    action: str | None = None,
    search: Annotated[str | None, Query(description=_SEARCH)] = None,
    since: Moment = None,
    until: Moment = None,
) -> AuditFilter:
    return AuditFilter(who, action, search, since, until)


Wanted = Annotated[AuditFilter, Depends(_wanted)]


@router.get("/audit")
def list_audit(ctx: Ctx, page: Paged, wanted: Wanted) -> list[AuditView]:
    """Lists the audit log, newest first."""
    with ctx.fleet.read() as work:
        return audit_search.views(work, page.rows(audit_search.matching(work, wanted)))


@router.get("/audit.csv", response_class=StreamingResponse)
def export_audit(ctx: Ctx, wanted: Wanted) -> StreamingResponse:
    """Exports every entry that matches as CSV, newest first."""
    return StreamingResponse(
        audit_search.as_csv(ctx.fleet, wanted),
        media_type="text/csv",
        headers={"Content-Disposition": 'attachment; filename="audit.csv"'},
    )
