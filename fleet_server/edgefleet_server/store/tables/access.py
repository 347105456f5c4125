"""Who may do what, and the log of what they did."""

from sqlmodel import Field

from edgefleet_server.store.columns import Table


class User(Table, table=True):
    name: str = Field(primary_key=True)
    role: str
    password: str  # Its hash.
    created: float
    samples: bool = False  # The permission to see them, whatever the role.


class ApiToken(Table, table=True):
    sha256: str = Field(primary_key=True)
    name: str
    role: str
    user: str | None = Field(
        default=None, foreign_key="user.name"
    )  # For a login, whose role rules.
    created: float
    expires: float | None = None
    samples: bool = False


class BrowserSession(Table, table=True):
    """A browser's session, or a link that starts one. It acts as its token, and ends with it."""

    __tablename__ = "visit"

    sha256: str = Field(primary_key=True)
    token: str  # Its hash.
    is_link: bool
    expires: float


class AuditEntry(Table, table=True):
    """A line of the audit log. Triggers refuse any change or deletion."""

    id: int = Field(default=None, primary_key=True)
    at: float
    who: str = Field(index=True)
    action: str = Field(index=True)
    subject: str


class AuditedDevice(Table, table=True):
    """A device that an entry is about. The entry has its name, which may change or be reused."""

    entry: int = Field(primary_key=True)
    device: str = Field(primary_key=True, index=True)
