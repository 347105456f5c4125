import shutil
from pathlib import Path

from tests.support.processes import call

PROJECT = Path(__file__).parents[2]
DEVICE_PACKAGES = [
    PROJECT / "agent/edgefleet_agent",
    PROJECT / "common/edgefleet_common",
    PROJECT / "device_targets/edgefleet_targets",
    PROJECT / "ota/edgefleet_ota",
]


def copy_checkout(folder):
    """The checkout as it is now, without what git ignores."""
    listing = ["git", "-C", PROJECT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in call(listing).stdout.split("\0"):
        if (PROJECT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, folder / name)
    return folder
