"""Which of a fleet's replicas this server is, and whether it leads them.

Each replica holds a number, which gives it a name at the broker. One also leads: it judges
rollouts, tidies and posts webhooks. Both are locks of a PostgreSQL session, so they end with their
holder. Leading only saves work. What must happen once does so because writers take turns.
"""

from sqlalchemy import Connection, func, select
from sqlalchemy.exc import DBAPIError

from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.topics import SERVER_ID, uplink
from edgefleet_server.errors import StoreError
from edgefleet_server.settings import MAX_REPLICAS, REPLICA_NAMES, Settings
from edgefleet_server.store.database import Database
from edgefleet_server.store.postgres import FIRST_REPLICA_LOCK, LEADER_LOCK


class Replica:
    """A server that runs alone, and so always leads."""

    name = SERVER_ID
    subscription = uplink()
    leads = True

    def keep_locks(self) -> None:
        """Takes or keeps this replica's locks. Call it often. A lone server has none."""

    def close(self) -> None:
        """Releases this replica's locks. A lone server has none."""


class NumberedReplica(Replica):
    """One of several servers that share a PostgreSQL database."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._session: Connection | None = None
        self._number = 0
        self.leads = False
        self.subscription = f"$share/{settings.share_name}/{uplink()}"

    def keep_locks(self) -> None:
        """Takes a number, the same as before if it can, and the lead if no other replica has it."""
        try:
            if self._session is None:
                self._take_number()
            self.leads = self._lock(LEADER_LOCK)
        except DBAPIError as error:
            self.close()
            raise StoreError(f"Cannot register as a replica in {self._database.name}.") from error

    def close(self) -> None:
        self.leads, session, self._session = False, self._session, None
        if session:
            session.invalidate()  # In the pool it would keep its locks.
            session.close()

    def _take_number(self) -> None:
        self._session = self._database.engine.connect()
        for number in (self._number, *range(MAX_REPLICAS)):
            if self._lock(FIRST_REPLICA_LOCK + number):
                self._number, self.name = number, REPLICA_NAMES[number]
                return
        self.close()
        raise EdgefleetError(f"The fleet has {MAX_REPLICAS} replicas already, which is the limit.")

    def _lock(self, key: int) -> bool:
        assert self._session is not None
        with self._session.begin():
            return bool(self._session.scalar(select(func.pg_try_advisory_lock(key))))
