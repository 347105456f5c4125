"""Keeps the state folder from other users, even one that existed before the agent did."""

from contextlib import suppress
from pathlib import Path

from edgefleet_common.private import close_to_others

SET_ASIDE = "unreadable"  # How the folders begin that hold what an earlier key sealed.
_RECORDS = ("state.*", "identity.*", "trust.*", "roster.*", "doctor.*", "sealing.*", ".*.draft")
_STORES = ("models", "telemetry.db*", "events.*", "samples.*")
_OWN = (*_RECORDS, *_STORES, "control.sock", "rehearsal", "before-trial", f"{SET_ASIDE}-*")


def make_private(folder: Path) -> None:
    """Close the folder to others or, if it holds other things too, the agent's own entries."""
    with suppress(OSError):
        (folder / "models").mkdir(0o700, exist_ok=True)
        (folder / "telemetry.db").touch(0o600)
    close_to_others(folder, _OWN)
