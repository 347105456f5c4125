"""What the server knows of the time."""

from typing import ClassVar

from sqlmodel import Field

from edgefleet_server.domain.timeline import Timeline
from edgefleet_server.store.columns import Table, document


class SavedTimeline(Table, table=True):
    ONLY: ClassVar[int] = 1

    id: int = Field(primary_key=True)
    timeline: Timeline = document(Timeline)
