"""Checks a plain file of a slot. A worker imports it, and so needs no cryptography."""

from pathlib import Path

from edgefleet_agent.shortage import is_shortage
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.manifest import File
from edgefleet_ota.release import verify_file


def is_intact(folder: Path, file: File) -> bool:
    """Whether a file matches its hash. A shortage raises, so that it is not taken for damage."""
    try:
        verify_file(folder, file)
    except (TamperedError, OSError) as error:
        if is_shortage(error):
            raise
        return False
    return True
