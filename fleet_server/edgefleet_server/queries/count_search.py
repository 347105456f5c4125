"""The cameras' counts, as the API and the pages show them."""

import csv
import io
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from pydantic import BaseModel, Field
from sqlalchemy import case, func, or_, select

from edgefleet_common.errors import InputError
from edgefleet_common.units import as_cell
from edgefleet_server.devices import inventory
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring.rollups import DAY
from edgefleet_server.monitoring.rule_counts import KEPT_FOR, oldest_kept
from edgefleet_server.store.bulk import slices, table_of
from edgefleet_server.store.tables.cameras import RuleCount

MAX_ROWS = 100_000

_COUNT = table_of(RuleCount).c


class CountFilter(NamedTuple):
    since: float
    until: float
    step: int | None = None  # By default, the finest that is kept for the whole period.
    camera: str | None = None
    rule: str | None = None


class CountView(BaseModel):
    time: int = Field(description="When its period began, in seconds since 1970.")
    seconds: int = Field(description="The length of its period.")
    device: str
    camera: str
    rule: str
    kind: str = Field(description="A line's direction, or the type of a zone's or state's event.")
    count: int
    watched_seconds: float = Field(description="For how much of the period it had results.")
    model: str
    version: str


def matching(work: Work, devices: Sequence[str], wanted: CountFilter) -> list[CountView]:
    """Returns the counts of each step, oldest first. A step in which nothing was watched has none.

    The period is rounded out to whole steps, and what is kept only more coarsely comes as it is.
    """
    kept = (span for span, oldest in oldest_kept(work).items() if wanted.since >= oldest)
    step = wanted.step or next(kept, DAY)
    since, until = int(wanted.since // step * step), -int(-wanted.until // step * step)
    length = case((_COUNT.span > step, _COUNT.span), else_=step)
    names = _COUNT["device", "camera", "rule", "kind", "model", "version"]
    within = [
        (_COUNT.span == it) & _COUNT.start.between(since - it + 1, until - 1) for it in KEPT_FOR
    ]
    chosen = {"camera": wanted.camera, "rule": wanted.rule}
    views: list[CountView] = []
    for some in slices(devices):
        steps = (
            select((_COUNT.start - _COUNT.start % length).label("time"), length.label("seconds"))
            .add_columns(*names, _COUNT.events, _COUNT.watched)
            .where(_COUNT.device.in_(some), or_(*within))
            .where(*(_COUNT[key] == it for key, it in chosen.items() if it))
            .subquery()
        )
        *keys, events, watched = steps.c
        sums = func.sum(events).label("count"), func.sum(watched).label("watched")
        query = select(*keys, *sums).group_by(*keys)
        rows = work.db.connection().execute(query.limit(MAX_ROWS + 1 - len(views))).all()
        if len(views) + len(rows) > MAX_ROWS:
            raise InputError(
                f"That is over {MAX_ROWS:,} rows. Choose a longer step, a shorter period or fewer "
                "devices."
            )
        named = inventory.names_of(work, some)
        for row in rows:
            fields = row._asdict() | {"device": named[row.device]}
            fields["watched_seconds"] = round(min(row.watched, row.seconds), 1)
            views.append(CountView.model_validate(fields))
    return sorted(
        views, key=lambda it: (it.time, it.device, it.camera, it.rule, it.kind, it.version)
    )


def as_csv(views: Iterable[CountView]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(CountView.model_fields)
    for it in views:
        began = f"{datetime.fromtimestamp(it.time, timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
        writer.writerow(map(as_cell, (it.model_dump() | {"time": began}).values()))
    return text.getvalue()
